"""How much of the JSON Schema Test Suite is accepted, and whether an invalid value can be written.

SUITE is a copy of github.com/json-schema-org/JSON-Schema-Test-Suite. Each schema of draft 2020-12
is compiled as the server compiles it, and each of its values is fed to the grammar byte by byte,
with its keys in every order. No model is needed. Fails if an invalid value gets through.
"""

import itertools
import json
from collections import Counter
from collections.abc import Iterator
from decimal import Decimal
from pathlib import Path
from typing import Any

import click
from llguidance import LLMatcher, LLTokenizer

from benchmarks.harness.command import progress
from benchmarks.harness.table import table
from pagewarden_service.constraints.checker import to_grammar
from pagewarden_service.constraints.compiler import Constraint

_BYTES = LLTokenizer("byte")
_MOST_SPELLINGS = 720


@click.command(help=__doc__)
@click.argument("suite", type=click.Path(exists=True, file_okay=False, path_type=Path))
@click.option("--verbose", is_flag=True, help="List each refusal, and each valid value left out.")
def main(suite: Path, verbose: bool) -> None:
    draft = suite / "tests" / "draft2020-12"
    if not draft.is_dir():
        raise click.ClickException(f"{suite} has no tests/draft2020-12")
    rows = [
        ["Part", "Schemas accepted", "Their invalid values allowed", "Their valid values allowed"]
    ]
    unsound = 0
    for part, files in (("Core", "*.json"), ("Optional", "optional/**/*.json")):
        tally = Counter[str]()
        for path in sorted(draft.glob(files)):
            for group in json.loads(path.read_bytes()):
                tally.update(_judge(group, f"{path.stem}: {group['description']}", verbose))
        pairs = [("accepted", "schema"), ("invalid allowed", "invalid"), ("valid allowed", "valid")]
        rows.append([part, *(f"{tally[some]} of {tally[whole]}" for some, whole in pairs)])
        unsound += tally["invalid allowed"]
    click.echo(table(rows))
    if unsound:
        raise click.ClickException(f"{unsound} invalid values can be written")


def _judge(group: dict[str, Any], name: str, verbose: bool) -> Iterator[str]:
    yield "schema"
    try:
        grammar = to_grammar(Constraint("json_schema", (json.dumps(group["schema"]),)))
        start = LLMatcher(_BYTES, grammar, log_level=0)
        if start.is_error():
            raise ValueError(start.get_error())
    except ValueError as error:
        if verbose:
            progress(f"Refused  {name}: {error}")
        return
    yield "accepted"
    for case in group["tests"]:
        yield (kind := "valid" if case["valid"] else "invalid")
        texts = itertools.islice(_spellings(case["data"]), _MOST_SPELLINGS)
        if allowed := any(_allows(start, text) for text in texts):
            yield f"{kind} allowed"
        if allowed != case["valid"] and (allowed or verbose):
            progress(f"{'ALLOWED ' if allowed else 'Left out'} {name}: {json.dumps(case['data'])}")


def _allows(start: LLMatcher, text: str) -> bool:
    matcher = start.deep_copy()
    tokens = list(text.encode(errors="surrogatepass"))
    return matcher.consume_tokens(tokens) and matcher.is_accepting()


def _spellings(value: Any) -> Iterator[str]:
    if isinstance(value, dict):
        for keys in itertools.permutations(value):
            for members in itertools.product(*(_spellings(value[key]) for key in keys)):
                pairs = zip(map(next, map(_spellings, keys)), members, strict=True)
                yield "{" + ", ".join(f"{key}: {member}" for key, member in pairs) + "}"
    elif isinstance(value, list):
        yield from (f"[{', '.join(items)}]" for items in itertools.product(*map(_spellings, value)))
    else:
        yield json.dumps(value, ensure_ascii=False)
        if isinstance(value, float):
            yield f"{Decimal(repr(value)):f}"
            yield from [str(int(value))] * value.is_integer()


if __name__ == "__main__":
    main(prog_name="python -m benchmarks.quality.schemas")
