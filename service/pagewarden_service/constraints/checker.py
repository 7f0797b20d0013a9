"""A process that compiles callers' constraints, so that the worst of them can only end it.

It reads pickles from standard input: a Vocabulary, then one Constraint after another. It answers
each with its grammar, or with a Refusal.
"""

import json
import pickle
import re
import resource
import signal
import sys
from contextlib import suppress

from llguidance import regex_to_lark

from pagewarden_engine.api import Grammars
from pagewarden_service import limits
from pagewarden_service.constraints.compiler import Constraint, Refusal
from pagewarden_service.constraints.schemas import enforceable_schema

# Where only one text can follow, llguidance would allow only the tokenizer's own ids for it. Those
# spell another text if it holds an added token, or if the tokenizer normalizes it.
_NO_FORCING = '%llguidance {"no_forcing": true}'
_TEMPERATURE = re.compile(r"^[ \t]*[?!]?\w+[ \t]*\[[^\]\n]*\btemperature[ \t]*=", re.MULTILINE)
_QUOTED_SOURCE = re.compile(r"^ +\d+ \| .*", re.MULTILINE | re.DOTALL)
_REWORDINGS = {
    "NoExtensionBias": "it matches no text",
    "<non-verbose/>": "",
    "failed to compile JSON schema: ": "",
    "Enable 'coerce_one_of' option to approximate oneOf with anyOf": "Use anyOf",
}


def to_grammar(constraint: Constraint) -> str:
    """Raises ValueError with the end of a sentence about the field."""
    source = constraint.sources[0]
    match constraint.kind:
        case "json_schema":
            lark = f"start: %json {enforceable_schema(source)}"
        case "regex":
            if (len(source) - len(source.rstrip("\\"))) % 2:
                raise ValueError("ends with a backslash that escapes nothing")
            lark = f"start: /{regex_to_lark(source, use_ascii='')}/"
        case "grammar":
            if _TEMPERATURE.search(source):
                raise ValueError("cannot set a rule's temperature")
            lark = source
        case _:
            lark = f"start: OPTION\nOPTION: {' | '.join(map(_literal, constraint.sources))}"
    return f"{lark}\n{_NO_FORCING}"


def _literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False).replace("\x7f", r"\u007f")


def _explain(problem: str, kind: str) -> str:
    """The library's complaint, without what only makes sense in the grammar that we wrote."""
    problem = _QUOTED_SOURCE.sub("", problem)
    if kind != "grammar":
        problem = re.sub(r"^at \d+\(\d+\): ", "", problem)
    for theirs, ours in _REWORDINGS.items():
        problem = problem.replace(theirs, ours)
    return problem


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
        return Refusal(f"cannot be enforced: {_explain(problems[0], constraint.kind)}")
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
