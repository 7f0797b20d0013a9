"""The `batch` command. docs/batch.md has the formats of its files."""

import os
import sys
from pathlib import Path

import click

from pagewarden._async_client import AsyncClient
from pagewarden.cli._batch.lines import is_text
from pagewarden.cli._options import client_options

_FILE = click.Path(exists=True, dir_okay=False, path_type=Path)


@click.command()
@click.argument("source", metavar="IN.jsonl", type=_FILE)
@click.argument("target", metavar="OUT.jsonl", type=click.Path(dir_okay=False, path_type=Path))
@click.option(
    "--concurrency",
    metavar="N",
    type=click.IntRange(1, 1024),
    default=16,
    show_default=True,
    help="The most requests in flight.",
)
@click.option(
    "--reuse",
    metavar="OLD.jsonl",
    type=_FILE,
    help="Copy the answers of an earlier output, and run only the lines that have none.",
)
@click.option(
    "--priority",
    type=click.IntRange(-(2**31), 2**31 - 1),
    metavar="N",
    help="For lines that set none.",
)
@click.option("--affinity", metavar="TEXT", help='For lines that set none; "" turns it off.')
@client_options(
    default_timeout=60.0, timeout_help="Stop if no server is ready for this long.", kind=AsyncClient
)
def batch(
    client: AsyncClient,
    source: Path,
    target: Path,
    concurrency: int,
    reuse: Path | None,
    priority: int | None,
    affinity: str | None,
    timeout: float,
    as_json: bool,
) -> None:
    """Run each request in IN.jsonl, and write its answer or its error to OUT.jsonl, in order.

    A line is a GenerateRequest in JSON, with an optional id of your own:

    \b
    {"id": 1, "prompt": "Once upon a time", "max_tokens": 20, "sampling": {"seed": 7}}
    {"id": 2, "chat": {"messages": [{"role": "user", "content": "Hello"}]}}

    After any interruption, the same command resumes. The exit status is 0 if every line has an
    answer, and 3 if the run is complete but some lines failed.
    """
    # Imported here, so that the other commands do not pay for rich, or need POSIX's locks.
    from pagewarden.cli._batch.asking import Asker
    from pagewarden.cli._batch.run import run

    _check_files({"IN.jsonl": source, "OUT.jsonl": target, "--reuse": reuse})
    if affinity and not is_text(affinity):
        raise click.UsageError("--affinity is not valid Unicode.")
    asker = Asker(client, patience=timeout, priority=priority, affinity=affinity)
    sys.exit(run(asker, source, target, reuse, concurrency=concurrency, as_json=as_json))


def _check_files(paths: dict[str, Path | None]) -> None:
    seen: dict[str, Path] = {}
    for role, path in paths.items():
        if path is None or not os.path.exists(path):  # noqa: PTH110 (Path's raises for a bad name)
            continue
        if not path.is_file():
            raise click.UsageError(f"{role} must be a regular file, so that a run can resume.")
        for other, other_path in seen.items():
            if path.samefile(other_path):
                raise click.UsageError(f"{other} and {role} are the same file.")
        seen[role] = path
