"""Markdown tables of figures. Needs only the standard library."""

from collections.abc import Sequence
from statistics import median


def table(rows: Sequence[Sequence[str]]) -> str:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    header, *body = rows
    return "\n".join(
        f"| {' | '.join(map(str.ljust, row, widths))} |"
        for row in [header, ["-" * width for width in widths], *body]
    )


def spread(runs: Sequence[float], form: str) -> str:
    """Median (lowest-highest), each in the given format."""
    return f"{median(runs):{form}} ({min(runs):{form}}-{max(runs):{form}})"
