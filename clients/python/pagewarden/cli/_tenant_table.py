"""The table of a replica's tenants, for `stats` and `top`."""

from collections.abc import Iterable, Mapping

from pagewarden.cli._output import one_line, table
from pagewarden.v1.inference_pb2 import TenantStats

_WIDEST_NAME = 24  # so that a row fits 80 columns


def tenant_table(
    tenants: Iterable[TenantStats], most: int, rates: Mapping[str, float] | None = None
) -> list[str]:
    """A heading, the `most` busiest, and one row that sums up the rest.

    The last column has the tokens generated so far, or with `rates`, those a second.
    """
    ranked = list(tenants)
    output = {each.tenant: each.completion_tokens for each in ranked} if rates is None else rates
    ranked.sort(key=lambda each: (-each.pages, -each.queued_requests, -output.get(each.tenant, 0)))

    def load(group: list[TenantStats]) -> list[str]:
        known = [output[each.tenant] for each in group if each.tenant in output]
        return [
            f"{sum(each.running_requests for each in group):,}",
            f"{sum(each.queued_requests for each in group):,}",
            f"{sum(known):,.0f}" if known else "-",
        ]

    unit = "tokens" if rates is None else "tokens/s"
    rows = [["tenant", "weight", "pages", "running", "queued", unit]]
    for each in ranked[:most]:
        pages = f"{each.pages:,} of {each.max_pages:,}"
        rows.append([_shortened(one_line(each.tenant)), f"{each.weight:g}", pages, *load([each])])
    if rest := ranked[most:]:
        pages = f"{sum(each.pages for each in rest):,}"
        rows.append([f"and {len(rest):,} more", "", pages, *load(rest)])
    return table(rows, text_columns=1)


def _shortened(name: str) -> str:
    """Keeps both ends, since names often differ in only one."""
    if len(name) <= _WIDEST_NAME:
        return name
    half = _WIDEST_NAME // 2 - 1
    return f"{name[:half]}..{name[-half:]}"
