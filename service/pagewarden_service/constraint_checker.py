"""A process that compiles callers' constraints, so that the worst of them can only end it.

It reads pickles from standard input: a Vocabulary, then one Constraint after another. It answers
each with its grammar, or with a Refusal.
"""

import json
import pickle
import resource
import signal
import sys
from contextlib import suppress
from typing import Any

from llguidance import LLMatcher

from pagewarden_engine.grammar import Grammars
from pagewarden_service import limits
from pagewarden_service.constraints import Constraint, Refusal


def to_grammar(constraint: Constraint) -> str:
    """Raises ValueError with the end of a sentence about the field."""
    match constraint.kind:
        case "json_schema":
            return _from_schema(constraint.sources[0])
        case "regex":
            return LLMatcher.grammar_from_regex(constraint.sources[0])
        case "grammar":
            return LLMatcher.grammar_from_lark(constraint.sources[0])
        case _:
            options = (json.dumps(option, ensure_ascii=False) for option in constraint.sources)
            return LLMatcher.grammar_from_lark(f"start: OPTION\nOPTION: {' | '.join(options)}")


def _from_schema(text: str) -> str:
    too_deep = ValueError(f"is nested more than {limits.MAX_SCHEMA_DEPTH} deep")
    try:
        schema = json.loads(text := text.removeprefix("\ufeff"), parse_int=float)
    except json.JSONDecodeError as error:
        raise ValueError(f"is not JSON at line {error.lineno}, column {error.colno}") from None
    except RecursionError:
        raise too_deep from None
    if not isinstance(schema, dict):
        raise ValueError("must be a JSON object")
    if _depth(schema) > limits.MAX_SCHEMA_DEPTH:
        raise too_deep
    try:
        return LLMatcher.grammar_from_json_schema(
            text,
            # Given free whitespace, a model can spend its whole budget on it.
            defaults={"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "},
            overrides={"lenient": False, "coerce_one_of": False},
        )
    except ValueError as error:
        raise ValueError(f"is not strict JSON: {error}") from None


def _depth(schema: dict[str, Any]) -> int:
    depth, level = 0, list[Any]([schema])
    while level := [each for each in level if isinstance(each, dict | list)]:
        depth += 1
        level = [c for each in level for c in (each.values() if isinstance(each, dict) else each)]
    return depth


def check(constraint: Constraint, grammars: Grammars | None) -> str | Refusal:
    if grammars is None:
        return Refusal("cannot be enforced with this model's tokenizer")
    try:
        grammar = to_grammar(constraint)
    except ValueError as error:
        return Refusal(str(error))
    matcher = grammars.matcher(grammar)
    matcher.compute_bitmask()
    # A warning means that some part would be ignored.
    if problems := [matcher.get_error()] if matcher.is_error() else matcher.get_grammar_warnings():
        return Refusal(f"cannot be enforced: {problems[0]}")
    return grammar


def main() -> None:
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    requests, replies, grammars = sys.stdin.buffer, sys.stdout.buffer, None
    with suppress(ValueError):
        grammars = Grammars(pickle.load(requests))
    while True:
        constraint = pickle.load(requests)
        # Nothing can interrupt the library, but SIGPROF's default action ends the process.
        signal.setitimer(signal.ITIMER_PROF, limits.MAX_COMPILE_SECONDS)
        reply = check(constraint, grammars)
        signal.setitimer(signal.ITIMER_PROF, 0)
        pickle.dump(reply, replies)
        replies.flush()


if __name__ == "__main__":
    with suppress(EOFError, BrokenPipeError):  # the server is gone
        main()
