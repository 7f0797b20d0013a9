"""Draws the rates that `python -m benchmarks --json` saved, as an SVG for the README.

Each workload of each file gets two bars on a scale of their own: pagewarden's median, and that of
llama-server's better configuration. The files must share a model, a processor and a thread count.
"""

import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from html import escape
from pathlib import Path
from statistics import median

import click

from benchmarks.harness.pagewarden_peer import NAME
from benchmarks.harness.saving import check_folder

_TITLES = {
    "single": ("One stream", "16 tokens in, 128 out"),
    "batch": ("16 streams", "64 tokens in, 64 out each"),
    "prefill": ("Reading a prompt", "2,048 tokens"),
    "shared": ("Shared prefix", "16 streams, 512 tokens in common"),
    "long": ("Long context", "decoding after 4,096 tokens"),
}

# Pixels.
_WIDTH, _MARGIN, _HEADER, _ROW = 760, 24, 104, 54
_BARS_LEFT, _LONGEST_BAR, _BAR = 256, 336, 17

# The chart has a background of its own, so it is readable even if the page's theme differs from
# the one that the browser reports.
_STYLE = """
text { font: 13px system-ui, "Segoe UI", Helvetica, Arial, sans-serif; fill: #1f2328 }
.card { fill: #ffffff; stroke: #d1d9e0 } .ours { fill: #0969da } .theirs { fill: #9aa4af }
.title { font-size: 18px; font-weight: 600 } .name { font-size: 14px; font-weight: 600 }
.note { font-size: 12px; fill: #59636e }
.ratio { font-size: 20px; font-weight: 600; text-anchor: end }
@media (prefers-color-scheme: dark) {
  text { fill: #f0f6fc } .note { fill: #9198a1 }
  .card { fill: #0d1117; stroke: #3d444d } .ours { fill: #4493f8 } .theirs { fill: #656c76 }
}
"""


@dataclass(frozen=True, slots=True)
class Row:
    setup: str
    title: str
    note: str
    ours: float
    theirs: float


@click.command(help=__doc__)
@click.argument(
    "files", nargs=-1, required=True, type=click.Path(exists=True, dir_okay=False, path_type=Path)
)
@click.option(
    "--output",
    required=True,
    type=click.Path(dir_okay=False, writable=True, path_type=Path),
    callback=check_folder,
)
def main(files: Sequence[Path], output: Path) -> None:
    rows: list[Row] = []
    for path in files:
        try:
            rows += _read_rows(path)
        except (ValueError, LookupError, TypeError, AttributeError):
            raise click.ClickException(
                f"{path} is not from `python -m benchmarks --llama-server PATH --json`."
            ) from None
    setups = sorted({row.setup for row in rows})
    if len(setups) != 1:
        raise click.ClickException(f"A chart shows one setup, and these files hold {setups}.")
    output.write_text("\n".join(_draw(rows)) + "\n", encoding="utf-8")


def _read_rows(path: Path) -> Iterator[Row]:
    figures = json.loads(path.read_bytes())
    setup = f"{figures['model']}, {figures['threads']} threads, {figures['cpu']}"
    for workload, by_server in figures["rates"].items():
        title, note = _TITLES[workload]
        if figures["quantize"]:
            title, note = f"{title}, {figures['quantize']}", "against Q8_0"
        medians = {name: median(rates) for name, rates in by_server.items()}
        ours = medians.pop(NAME)
        yield Row(setup, title, note, ours, max(medians.values()))


def _draw(rows: Sequence[Row]) -> Iterator[str]:
    height = _HEADER + len(rows) * _ROW + 8
    summary = "; ".join(f"{row.title}: {row.ours / row.theirs:.2f} times" for row in rows)
    yield (
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{_WIDTH}" height="{height}" '
        f'viewBox="0 0 {_WIDTH} {height}" role="img">'
    )
    yield f"<title>pagewarden's speed over llama-server's. {escape(summary)}</title>"
    yield f"<style>{_STYLE}</style>"
    yield _box("card", 0.5, 0.5, _WIDTH - 1, height - 1, radius=8)
    yield _text("title", _MARGIN, 36, "Tokens a second on the same CPU")
    yield _text("note", _MARGIN, 56, rows[0].setup)
    yield _text("note", _MARGIN, 86, "Each pair has its own scale")
    for kind, left, name in (("ours", 0, NAME), ("theirs", 120, "llama.cpp (llama-server)")):
        yield _box(kind, _BARS_LEFT + left, 75, 12, 12)
        yield _text("label", _BARS_LEFT + left + 18, 86, name)

    for index, row in enumerate(rows):
        top = _HEADER + index * _ROW
        yield _text("name", _MARGIN, top + 14, row.title)
        yield _text("note", _MARGIN, top + 32, row.note)
        for kind, rate, y in (("ours", row.ours, top), ("theirs", row.theirs, top + _BAR + 3)):
            length = _LONGEST_BAR * rate / max(row.ours, row.theirs)
            yield _box(kind, _BARS_LEFT, y, length, _BAR)
            yield _text("label", _BARS_LEFT + length + 6, y + 13, f"{rate:,.0f}")
        ratio = f"{row.ours / row.theirs:.2f}\N{MULTIPLICATION SIGN}"
        yield _text("ratio", _WIDTH - _MARGIN, top + 25, ratio)
    yield "</svg>"


def _box(kind: str, x: float, y: float, width: float, height: float, radius: int = 2) -> str:
    size = f'width="{width:.0f}" height="{height}" rx="{radius}"'
    return f'<rect class="{kind}" x="{x}" y="{y}" {size}/>'


def _text(kind: str, x: float, y: float, words: str) -> str:
    return f'<text class="{kind}" x="{x:.0f}" y="{y}">{escape(words)}</text>'


if __name__ == "__main__":
    main(prog_name="python -m benchmarks.compare.chart")
