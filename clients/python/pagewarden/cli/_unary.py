"""The commands that make one short call: `stats`, `cancel` and `health`."""

import sys

import click

from pagewarden._client import Client
from pagewarden.cli._options import client_options
from pagewarden.cli._output import one_line, write, write_json
from pagewarden.v1.inference_pb2 import CacheStatsResponse

_TIMEOUT = 10.0  # seconds


@click.command()
@client_options(default_timeout=_TIMEOUT)
def stats(client: Client, as_json: bool, timeout: float) -> None:
    """Show the server's page ledger."""
    ledger = client.cache_stats(timeout=timeout)
    if as_json:
        write_json(ledger)
    else:
        write(_ledger_table(ledger))


@click.command()
@click.argument("request_id")
@client_options(default_timeout=30.0)  # the reply waits for the step in progress
def cancel(client: Client, request_id: str, as_json: bool, timeout: float) -> None:
    """End the request with this id. Fails if there is none."""
    outcome = client.cancel(request_id, timeout=timeout)
    if as_json:
        write_json(outcome)
        sys.exit(0 if outcome.found else 1)
    if not outcome.found:
        raise click.ClickException(f"No live request has the id {request_id!r}.")
    write(f"Cancelled {request_id}. Pages released: {outcome.released_pages}.\n")


@click.command()
@click.option("--liveness", is_flag=True, help="Ask whether it is alive, even if not ready.")
@client_options(default_timeout=_TIMEOUT)
def health(client: Client, liveness: bool, as_json: bool, timeout: float) -> None:
    """Ask whether the server is ready. Fails unless it is."""
    serving = client.health("liveness" if liveness else "", timeout=timeout)
    status = "SERVING" if serving else "NOT_SERVING"
    if as_json:
        write_json({"status": status})
    else:
        write(f"{status}\n")
    sys.exit(0 if serving else 1)


def _ledger_table(ledger: CacheStatsResponse) -> str:
    # Imported here, so that a health probe does not pay for it.
    from rich.console import Console
    from rich.table import Column, Table

    available = ledger.free_pages + ledger.cached_pages - ledger.reserved_pages
    hit_rate = ledger.cached_tokens / ledger.prompt_tokens if ledger.prompt_tokens else 0
    table = Table.grid("label", Column(justify="right"), "note", padding=(0, 2))
    for label, count, note in [
        ("Pages", ledger.total_pages, f"of {ledger.page_size} tokens"),
        ("  free", ledger.free_pages, ""),
        ("  cached", ledger.cached_pages, "reusable, held by no request"),
        ("  used", ledger.used_pages, "held by running requests"),
        ("Reserved pages", ledger.reserved_pages, "promised, not yet drawn"),
        ("Available pages", available, "free + cached - reserved"),
        ("Running requests", ledger.running_requests, ""),
        ("Queued requests", ledger.queued_requests, ""),
        ("Prompt tokens", ledger.prompt_tokens, f"{hit_rate:.0%} from the prefix cache"),
        ("Evicted pages", ledger.evicted_pages, ""),
        ("Worker restarts", ledger.worker_restarts, ""),
    ]:
        table.add_row(label, f"{count:,}", note)
    lines = ["".join(part.text for part in line) for line in Console().render_lines(table)]
    return "".join(
        f"{line.rstrip()}\n" for line in [f"Replica {one_line(ledger.replica_id)}", *lines]
    )
