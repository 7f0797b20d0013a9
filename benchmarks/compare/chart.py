"""Draws the rates that `python -m benchmarks.compare --json` saved, as an SVG for the README.

Each file gets a heading, and each of its workloads a group of bars on a scale of their own:
pagewarden's median, and that of each peer's best configuration. The ratio is to the fastest peer.
The files must share a processor and a thread count.
"""

import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from html import escape
from itertools import zip_longest
from pathlib import Path
from statistics import median

import click

from benchmarks.compare import llama_peer, openvino_peer
from benchmarks.harness.command import some_of
from benchmarks.harness.pagewarden_peer import NAME
from benchmarks.harness.saving import check_folder

_TITLES = {
    "single": ("One stream", "16 tokens in, 128 out"),
    "batch": ("16 streams", "64 tokens in, 64 out each"),
    "sampled": ("16 streams, sampled", "top_p 0.9"),
    "prefill": ("Reading a prompt", "2,048 tokens"),
    "shared": ("Shared prefix", "16 streams, 512 tokens in common"),
    "long": ("Long context", "decoding after 4,096 tokens"),
}
_LEGEND = {
    NAME: ("ours", NAME),
    llama_peer.NAME: ("llama", "llama.cpp"),
    openvino_peer.NAME: ("openvino", "OpenVINO GenAI"),
}

# Pixels.
_WIDTH, _MARGIN, _HEADER, _HEADING, _GAP = 760, 24, 100, 32, 14
_BARS_LEFT, _LONGEST_BAR, _BAR, _PITCH = 256, 336, 15, 18

# The chart has a background of its own, so it is readable even if the page's theme differs from
# the one that the browser reports.
_STYLE = """
text { font: 13px system-ui, "Segoe UI", Helvetica, Arial, sans-serif; fill: #1f2328 }
.card { fill: #ffffff; stroke: #d1d9e0 }
.ours { fill: #0969da } .llama { fill: #7d8792 } .openvino { fill: #c2cad3 }
.title { font-size: 18px; font-weight: 600 } .heading { font-size: 15px; font-weight: 600 }
.name { font-size: 14px }
.note { font-size: 12px; fill: #59636e }
.ratio { font-size: 20px; font-weight: 600; text-anchor: end }
@media (prefers-color-scheme: dark) {
  text { fill: #f0f6fc } .note { fill: #9198a1 }
  .card { fill: #0d1117; stroke: #3d444d }
  .ours { fill: #4493f8 } .llama { fill: #858d97 } .openvino { fill: #484f58 }
}
"""


@dataclass(frozen=True, slots=True)
class Section:
    machine: str
    heading: str
    rates: dict[str, dict[str, float]]  # by workload, then pagewarden's and each peer's


@click.command(help=__doc__)
@click.argument(
    "files", nargs=-1, required=True, type=click.Path(exists=True, dir_okay=False, path_type=Path)
)
@click.option("--heading", "headings", multiple=True, help="For each file. Else its model's name.")
@some_of("--workloads", _TITLES, "Those to draw, comma-separated.")
@click.option(
    "--output",
    required=True,
    type=click.Path(dir_okay=False, writable=True, path_type=Path),
    callback=check_folder,
)
def main(
    files: Sequence[Path], headings: Sequence[str], workloads: Sequence[str], output: Path
) -> None:
    if len(headings) > len(files):
        raise click.ClickException("There are more headings than files.")
    sections = []
    for path, heading in zip_longest(files, headings):
        try:
            sections.append(_read(path, heading, workloads))
        except (ValueError, LookupError, TypeError, AttributeError):
            raise click.ClickException(
                f"{path} is not from `python -m benchmarks.compare --json` with --llama-server or "
                "--openvino, on any of these workloads."
            ) from None
    machines = sorted({section.machine for section in sections})
    if len(machines) != 1:
        raise click.ClickException(f"A chart shows one machine, and these files hold {machines}.")
    output.write_text("\n".join(_draw(sections)) + "\n", encoding="utf-8")


def _read(path: Path, heading: str | None, workloads: Sequence[str]) -> Section:
    figures = json.loads(path.read_bytes())
    rates = {
        workload: {
            peer: max(median(figures["rates"][workload][name]) for name in names)
            for peer, names in {NAME: [NAME], **figures["peers"]}.items()
        }
        for workload in workloads
        if workload in figures["rates"]
    }
    if not (rates and figures["peers"]):
        raise ValueError
    heading = heading or f"{figures['model']} {figures['flags']}".strip()
    return Section(f"{figures['threads']} threads, {figures['cpu']}", heading, rates)


def _draw(sections: Sequence[Section]) -> Iterator[str]:
    shapes, summary, top = [], [], _HEADER
    for section in sections:
        shapes.append(_text("heading", _MARGIN, top + 18, section.heading))
        top += _HEADING
        for workload, rates in section.rates.items():
            ratio = rates[NAME] / max(rate for name, rate in rates.items() if name != NAME)
            shapes += _group(workload, rates, ratio, top)
            summary.append(f"{section.heading}, {_TITLES[workload][0]}: {ratio:.2f} times")
            top += len(rates) * _PITCH + _GAP

    height = top + 8
    yield (
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{_WIDTH}" height="{height}" '
        f'viewBox="0 0 {_WIDTH} {height}" role="img">'
    )
    yield f"<title>pagewarden's speed over the fastest peer's. {escape('; '.join(summary))}</title>"
    yield f"<style>{_STYLE}</style>"
    yield _box("card", 0.5, 0.5, _WIDTH - 1, height - 1, radius=8)
    yield _text("title", _MARGIN, 36, "Tokens a second on the same CPU")
    yield _text("note", _MARGIN, 56, f"{sections[0].machine}. Ratios are to the fastest peer.")
    yield _text("note", _MARGIN, 86, "Each group has its own scale")
    drawn = {name for section in sections for rates in section.rates.values() for name in rates}
    for index, (kind, label) in enumerate(_LEGEND[name] for name in _LEGEND if name in drawn):
        yield _box(kind, _BARS_LEFT + 120 * index, 75, 12, 12)
        yield _text("label", _BARS_LEFT + 120 * index + 18, 86, label)
    yield from shapes
    yield "</svg>"


def _group(workload: str, rates: dict[str, float], ratio: float, top: int) -> Iterator[str]:
    title, note = _TITLES[workload]
    yield _text("name", _MARGIN, top + 12, title)
    yield _text("note", _MARGIN, top + 30, note)
    for index, (name, rate) in enumerate(rates.items()):
        y, length = top + index * _PITCH, _LONGEST_BAR * rate / max(rates.values())
        yield _box(_LEGEND[name][0], _BARS_LEFT, y, length, _BAR)
        yield _text("label", _BARS_LEFT + length + 6, y + 12, f"{rate:,.0f}")
    middle = top + len(rates) * _PITCH // 2
    yield _text("ratio", _WIDTH - _MARGIN, middle + 5, f"{ratio:.2f}\N{MULTIPLICATION SIGN}")


def _box(kind: str, x: float, y: float, width: float, height: float, radius: int = 2) -> str:
    size = f'width="{width:.0f}" height="{height}" rx="{radius}"'
    return f'<rect class="{kind}" x="{x}" y="{y}" {size}/>'


def _text(kind: str, x: float, y: float, words: str) -> str:
    return f'<text class="{kind}" x="{x:.0f}" y="{y}">{escape(words)}</text>'


if __name__ == "__main__":
    main(prog_name="python -m benchmarks.compare.chart")
