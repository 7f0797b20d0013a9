"""The `top` command."""

import itertools
import sys
from typing import Any

import click

from pagewarden._client import Client
from pagewarden.cli._options import check_seconds, client_options
from pagewarden.cli._output import as_dict, write_json
from pagewarden.cli._readings import Reading, watch
from pagewarden.errors import PagewardenError

_LONGEST_INTERVAL = 86_400  # seconds


@click.command()
@click.option(
    "--interval",
    metavar="SECONDS",
    type=click.FloatRange(max=_LONGEST_INTERVAL),
    default=1.0,
    show_default=True,
    callback=check_seconds,
    help="The time between refreshes.",
)
@click.option(
    "--count", metavar="N", type=click.IntRange(1, sys.maxsize), help="Stop after N refreshes."
)
@client_options(default_timeout=2.0)
def top(client: Client, interval: float, count: int | None, as_json: bool, timeout: float) -> None:
    """Watch each replica's pages, queue, speed and busiest tenants, until Ctrl-C."""
    # Imported here, so that the other commands do not pay for rich.
    from pagewarden.cli._top_view import screen

    answered = False
    with screen() as draw:
        for readings in itertools.islice(watch(client, interval, timeout), count):
            answered = any(isinstance(reading, Reading) for reading in readings.values())
            if as_json:
                write_json({"replicas": [_entry(*item) for item in readings.items()]})
            else:
                draw(readings)
    sys.exit(0 if answered else 1)


def _entry(address: str, reading: Reading | PagewardenError) -> dict[str, Any]:
    if isinstance(reading, PagewardenError):
        error = {"code": reading.code.name, "reason": reading.reason, "message": reading.message}
        return {"address": address, "error": error}
    tenants = {"tenant_tokens_per_second": reading.tenant_rates} if reading.ledger.tenants else {}
    return {
        "address": address,
        "tokens_per_second": reading.tokens_per_second,
        "hit_rate": reading.hit_rate,
        "stats": as_dict(reading.ledger),
        **tenants,
    }
