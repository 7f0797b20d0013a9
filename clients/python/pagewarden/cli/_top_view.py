"""What `top` draws. Each state of a page has its own character, so it reads without colour."""

import itertools
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager

from rich.console import Console
from rich.live import Live
from rich.text import Text

from pagewarden.cli._output import one_line, page_contents
from pagewarden.cli._readings import Reading, Readings
from pagewarden.cli._tenant_table import tenant_table
from pagewarden.errors import PagewardenError
from pagewarden.v1.inference_pb2 import CacheStatsResponse

_STYLES = ("green", "yellow", "cyan", "dim")  # used, reserved, cached, free
_SHADES = "█▓░·"
_ASCII_SHADES = "#=-."
_WIDEST_BAR = 100
_MOST_TENANTS = 10  # of one replica
_OTHER_LINES = 7  # of a replica: its own four, its tenants' heading and remainder, and a gap


@contextmanager
def screen() -> Iterator[Callable[[Readings], None]]:
    """Gives a function that redraws a terminal in place, or adds a frame to anything else."""
    console = Console()
    live = Live(console=console, auto_refresh=False)
    with ExitStack() as stack:

        def draw(readings: Readings) -> None:
            shades = _ASCII_SHADES if console.options.ascii_only else _SHADES
            width = max(1, min(console.width - 2, _WIDEST_BAR))
            tenants = max(1, min(console.height // len(readings) - _OTHER_LINES, _MOST_TENANTS))
            groups = [_group(*item, shades, width, tenants) for item in readings.items()]
            frame = Text("\n\n").join(groups)
            if not console.is_interactive:
                console.print(frame, end="\n\n")
                return
            if not live.is_started:
                stack.enter_context(live)
            live.update(frame, refresh=True)

        yield draw


def bar_cells(ledger: CacheStatsResponse, width: int) -> list[int]:
    """The widths of used, reserved, cached and free, which add up to `width`.

    A reservation is a claim on pages that are still free or cached. It is drawn over the free ones
    first, since those are taken first, so the last two parts are what a new request can count on.
    """
    used, reserved, total = ledger.used_pages, ledger.reserved_pages, ledger.total_pages
    ends = itertools.accumulate([used, reserved, ledger.cached_pages])
    edges = [0, *(min(width, round(width * end / max(total, 1))) for end in ends), width]
    return [right - left for left, right in itertools.pairwise(edges)]


def _group(
    address: str, reading: Reading | PagewardenError, shades: str, width: int, most_tenants: int
) -> Text:
    group = Text.assemble((one_line(address), "bold"))
    if isinstance(reading, PagewardenError):
        problem = f"{reading.reason or reading.code.name}: {one_line(reading.message)}"
        return group.append(f"\n  {problem}", "red")

    ledger = reading.ledger
    group.append(f"  replica {one_line(ledger.replica_id)}", "dim")
    group.append(f"  {ledger.total_pages:,} pages {page_contents(ledger)}\n  ", "dim")
    for shade, style, cells in zip(shades, _STYLES, bar_cells(ledger, width), strict=True):
        group.append(shade * cells, style)
    group.append("\n")
    counts = {
        "used": ledger.used_pages,
        "reserved": ledger.reserved_pages,
        "cached": ledger.cached_pages,
        "free": ledger.free_pages,
    }
    for shade, style, (state, count) in zip(shades, _STYLES, counts.items(), strict=True):
        group.append(f"  {shade}", style).append(f" {state} {count:,} ")
    available = ledger.free_pages + ledger.cached_pages - ledger.reserved_pages
    speed = "-" if reading.tokens_per_second is None else f"{reading.tokens_per_second:,.0f}"
    hit_rate = "-" if reading.hit_rate is None else f"{reading.hit_rate:.0%}"
    group.append(
        f"  available {available:,}\n"
        f"  running {ledger.running_requests:,}   queued {ledger.queued_requests:,}"
        f"   output {speed} tokens/s   prefix hit rate {hit_rate}"
    )
    if ledger.tenants:
        heading, *rows = tenant_table(ledger.tenants, most_tenants, reading.tenant_rates)
        group.append(f"\n  {heading}", "dim").append("".join(f"\n  {row}" for row in rows))
    return group
