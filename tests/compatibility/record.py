"""The record of the last release. `make record-release` writes it from the commit at HEAD."""

import subprocess
import sys
import tempfile
from pathlib import Path

from tests.compatibility.surface import metric_facts, source_facts
from tests.support.server import REPOSITORY

FACTS = Path(__file__).with_name("released.txt")
ARCHIVE = Path(__file__).with_name("released.tar.gz")

_ARCHIVED = [
    "protos",
    "clients/python",
    "clients/go",
    ":!clients/go/example",
    ":!*_test.go",
    ":!*.pyi",
]


def released_facts():
    return {line for line in FACTS.read_text().splitlines() if not line.startswith("#")}


def _git(*arguments):
    return subprocess.check_output(["git", *arguments], cwd=REPOSITORY, text=True).strip()


def _record():
    from tests.support.checkpoints import write_tiny_checkpoint

    if _git("status", "--porcelain", "--untracked-files=no"):
        sys.exit("Commit your changes first: the record is of one commit.")
    with tempfile.TemporaryDirectory() as folder:
        facts = source_facts() | metric_facts(write_tiny_checkpoint(folder))
    title = f"# Written by `make record-release` at {_git('rev-parse', 'HEAD')}."
    FACTS.write_text("\n".join([title, *sorted(facts), ""]))
    _git("archive", "-9", f"--output={ARCHIVE}", "HEAD", *_ARCHIVED)


if __name__ == "__main__":
    _record()
