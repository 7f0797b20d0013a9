"""Reads the Dockerfile and .dockerignore, but only the syntax that they use."""

import re
import shlex
import shutil

from tests.support.server import REPOSITORY


def _lines(name):
    lines = (REPOSITORY / name).read_text().replace("\\\n", "").splitlines()
    return [line for line in lines if line and not line.startswith("#")]


def bases():
    """What each stage starts from, in the file's order."""
    starts = [line.split() for line in _lines("Dockerfile") if line.startswith("FROM ")]
    return {name: base for _, base, _, name in starts}


def instructions(target):
    """(keyword, arguments) for a stage, after those of the stages that it extends."""
    stages = {}
    for line in _lines("Dockerfile"):
        keyword, arguments = line.split(maxsplit=1)
        if keyword == "FROM":
            parent, name = arguments.split(" AS ")
            stage = stages[name] = list(stages.get(parent, []))
        else:
            stage.append((keyword, arguments))
    return stages[target]


def environment(steps, inherited=None):
    variables = dict(inherited or {})
    for keyword, arguments in steps:
        if keyword == "ENV":
            for pair in shlex.split(arguments):
                name, value = pair.split("=", 1)
                variables[name] = re.sub(r"\$(\w+)", lambda m: variables.get(m[1], ""), value)
    return variables


def write_context(folder):
    """Copies the files that a build would be sent. Of the patterns that match, the last decides."""
    kept = set()
    first, *rest = _lines(".dockerignore")
    assert first == "*", "this reader expects a list of what is allowed"
    for line in rest:
        if line.startswith("!"):
            for path in REPOSITORY.glob(line[1:]):
                kept |= {file for file in [path, *path.rglob("*")] if file.is_file()}
        else:
            assert line.startswith("**/"), f"this reader does not know the pattern {line}"
            kept = {f for f in kept if not any(part.match(line[3:]) for part in [f, *f.parents])}
    for file in kept:
        copy = folder / file.relative_to(REPOSITORY)
        copy.parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(file, copy)
