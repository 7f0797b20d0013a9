"""A process that compiles callers' constraints, so that the worst of them can only end it.

It reads pickles from standard input: a Vocabulary, then one Constraint or Reply after another. It
answers each with its grammar or a Refusal, as a pickle that follows its own length.
"""

import json
import pickle
import re
import resource
import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import psutil
from llguidance import regex_to_lark

from pagewarden_engine.api import Grammars
from pagewarden_service import limits
from pagewarden_service.constraints.compiler import (
    LENGTH,
    MEMORY_BYTES,
    TOO_COMPLEX,
    Compiled,
    Constraint,
    Refusal,
    Reply,
)
from pagewarden_service.constraints.schemas.arguments import arguments_grammar
from pagewarden_service.constraints.schemas.grammar import schema_grammar
from pagewarden_service.constraints.schemas.terminals import LibraryError, lark_string

# Where only one text can follow, llguidance would allow only the tokenizer's own ids for it. Those
# spell another text if it holds an added token, or if the tokenizer normalizes it.
_NO_FORCING = '%llguidance {"no_forcing": true}'
_WRITING_SECONDS = 1.0  # apart from compiling, since the worker repeats only that
_MOST_GRAMMAR_CHARACTERS = 2**21  # a waiting request holds its grammar
_TEMPERATURE = re.compile(r"^[ \t]*[?!]?\w+[ \t]*\[[^\]\n]*\btemperature[ \t]*=", re.MULTILINE)
_QUOTED_SOURCE = re.compile(r"^ +\d+ \| .*", re.MULTILINE | re.DOTALL)
_PANIC = re.compile(r"\bpanic: |<backtrace>")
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
            with _explaining_schema():
                lark = schema_grammar(source)
        case "regex":
            if (len(source) - len(source.rstrip("\\"))) % 2:
                raise ValueError("ends with a backslash that escapes nothing")
            lark = f"start: /{regex_to_lark(source, use_ascii='')}/"
        case "grammar":
            if _TEMPERATURE.search(source):
                raise ValueError("cannot set a rule's temperature")
            lark = source
        case _:
            lark = f"start: OPTION\nOPTION: {' | '.join(map(lark_string, constraint.sources))}"
    return f"{lark}\n{_NO_FORCING}"


@contextmanager
def _explaining_schema() -> Iterator[None]:
    try:
        yield
    except UnicodeError:
        raise ValueError("has half of a surrogate pair, which is no character") from None
    except RecursionError:
        raise ValueError("has references, patterns or numbers that go too deep") from None
    except LibraryError as error:
        raise ValueError(_explain(str(error), "json_schema")) from None


def _write(constraint: Constraint) -> Compiled | Refusal:
    try:
        return Compiled(to_grammar(constraint))
    except ValueError as error:
        return Refusal(str(error), constraint.path)


def write_reply(reply: Reply) -> Compiled | Refusal:
    lines, json_starts = [reply.outline, _NO_FORCING], []
    for index, tool in enumerate(reply.tools):
        try:
            with _explaining_schema():
                lark, starts = arguments_grammar(
                    tool.schema, f"arguments_{index}", reply.notation, strict=tool.strict
                )
        except ValueError as error:
            return Refusal(str(error), tool.path)
        lines += lark.split("\n")
        json_starts.append(starts)
    # Tools share the terminals that they have in common.
    grammars = [{"name": "reply", "lark_grammar": "\n".join(dict.fromkeys(lines))}]
    if reply.answer:
        if isinstance(answer := _write(reply.answer), Refusal):
            return answer
        grammars.append({"name": "answer", "lark_grammar": answer.grammar})
    return Compiled(json.dumps({"grammars": grammars}, ensure_ascii=False), json_starts)


def _explain(problem: str, kind: str) -> str:
    """The library's complaint, without its insides or what is only in the grammar that we wrote."""
    problem = _QUOTED_SOURCE.sub("", problem)
    if _PANIC.search(problem):
        return "cannot be enforced: the grammar compiler failed on it. Simplify it"
    if kind != "grammar":
        problem = re.sub(r"^at \d+\(\d+\): ", "", problem)
    if kind == "json_schema" and (cause := re.search(r"^error: (.*)", problem, re.MULTILINE)):
        problem = f"a pattern fails: {cause[1]}"
    for theirs, ours in _REWORDINGS.items():
        problem = problem.replace(theirs, ours)
    return f"cannot be enforced: {problem}"


def check(constraint: Constraint | Reply, grammars: Grammars) -> Compiled | Refusal:
    if isinstance(constraint, Reply) and constraint.answer:
        # By itself first, since in a reply its faults would show only once the reasoning is over.
        alone = check(constraint.answer, grammars)
        if isinstance(alone, Refusal):
            return Refusal(alone.rule, constraint.answer.path)
    # Nothing can interrupt the library, but SIGPROF's default action ends the process.
    signal.setitimer(signal.ITIMER_PROF, _WRITING_SECONDS)
    try:
        written = write_reply(constraint) if isinstance(constraint, Reply) else _write(constraint)
    except MemoryError:
        return TOO_COMPLEX
    if isinstance(written, Refusal):
        return written
    if len(grammar := written.grammar) > _MOST_GRAMMAR_CHARACTERS:
        return TOO_COMPLEX
    signal.setitimer(signal.ITIMER_PROF, 0)  # indexing the vocabulary is no constraint's cost
    try:
        new_matcher = grammars.factory_for(grammar)
    except ValueError:
        return Refusal("cannot be enforced with this model's tokenizer")
    signal.setitimer(signal.ITIMER_PROF, limits.MAX_COMPILE_SECONDS)
    matcher = new_matcher(grammar)
    matcher.compute_bitmask()
    # A warning means that some part would be ignored.
    if problems := [matcher.get_error()] if matcher.is_error() else matcher.get_grammar_warnings():
        kind = "json_schema" if isinstance(constraint, Reply) else constraint.kind
        return Refusal(_explain(problems[0], kind))
    return written


def main() -> None:
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    requests, replies = sys.stdin.buffer, sys.stdout.buffer
    grammars = Grammars(pickle.load(requests))
    with suppress(ValueError):
        grammars.factory_for("")  # so that the bound on memory is beyond the usual index
    with suppress(ValueError):  # the operator's own limit is lower
        most = psutil.Process().memory_info().vms + MEMORY_BYTES
        resource.setrlimit(resource.RLIMIT_AS, (most, most))
    while True:
        reply = pickle.dumps(check(pickle.load(requests), grammars))
        signal.setitimer(signal.ITIMER_PROF, 0)
        replies.write(LENGTH.pack(len(reply)) + reply)
        replies.flush()


if __name__ == "__main__":
    with suppress(EOFError, ConnectionError):  # the server is gone
        main()
