"""The `requests` command."""

import sys

import click

from pagewarden._client import Client
from pagewarden.cli._options import client_options
from pagewarden.cli._output import as_dict, report_error, table, write, write_json
from pagewarden.errors import PagewardenError
from pagewarden.v1.inference_pb2 import LiveRequest, RequestState

_STATES = {code: name.removeprefix("REQUEST_STATE_").lower() for name, code in RequestState.items()}


@click.command()
@click.option("--tenant", metavar="NAME", help="For operators: only this tenant's.")
@client_options(default_timeout=10.0)
def requests(client: Client, tenant: str | None, as_json: bool, timeout: float) -> None:
    """List the live requests of every replica, oldest first.

    A tenant sees its own, and an operator everyone's.
    """
    replicas = client.replicas()
    is_fleet = len(replicas) > 1
    found: list[tuple[str, LiveRequest]] = []
    failed = False
    # One by one, since the client's own listing names no replica, and passes over one that is down.
    for address, replica in replicas.items():
        try:
            listed = replica.list_requests(tenant=tenant, timeout=timeout)
        except PagewardenError as error:
            report_error(error, as_json=as_json, address=address if is_fleet else None)
            failed = True
        else:
            found += [(address, request) for request in listed]
    found.sort(key=lambda entry: -entry[1].age.ToNanoseconds())
    if as_json:
        for address, request in found:
            write_json(as_dict(request) | {"address": address})
    elif found:
        write(_table(found, is_fleet))
    elif not failed:
        write("No live requests.\n")
    sys.exit(1 if failed else 0)


def _table(found: list[tuple[str, LiveRequest]], is_fleet: bool) -> str:
    entries = [request for _, request in found]
    texts = {"Request": [each.request_id for each in entries]}
    if any(each.tenant for each in entries):
        texts["Tenant"] = [each.tenant for each in entries]
    if is_fleet:
        texts["Replica"] = [address for address, _ in found]
    texts["State"] = [_STATES.get(each.state, str(each.state)) for each in entries]
    columns = texts | {
        "Used": [f"{each.used_pages:,}" for each in entries],
        "Reserved": [f"{each.reserved_pages:,}" for each in entries],
        "Prompt": [f"{each.prompt_tokens:,}" for each in entries],
        "Output": [f"{each.completion_tokens:,}" for each in entries],
        "Age": [f"{each.age.ToNanoseconds() / 1e9:,.1f} s" for each in entries],
    }
    rows = [list(columns), *zip(*columns.values(), strict=True)]
    return "".join(f"{line}\n" for line in table(rows, text_columns=len(texts)))
