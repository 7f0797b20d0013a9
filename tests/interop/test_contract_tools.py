"""buf on the contract, and grpcurl as the docs spell it."""

import re

import pytest

from tests.interop.harness import run
from tests.support.programs import require
from tests.support.server import REPOSITORY

ADDRESS = "127.0.0.1:50051"
GRPCURL_LINES = [
    pytest.param(line, id=page.name)
    for page in [REPOSITORY / "README.md", *sorted(REPOSITORY.glob("docs/*.md"))]
    for fenced in page.read_text().split("```")[1::2]
    for line in re.findall(r"^(?:\$ )?(grpcurl (?:.*\\\n)*.*)", fenced, re.MULTILINE)
]


def test_buf_lint_is_clean():
    assert run("buf", "lint", "protos", cwd=REPOSITORY) == ""


def test_the_docs_have_grpcurl_lines():
    assert {"README.md", "api.md"} <= {line.id for line in GRPCURL_LINES}


@pytest.mark.parametrize("line", GRPCURL_LINES)
def test_a_grpcurl_line_runs_as_written(line, server, tmp_path):
    require("grpcurl")
    assert ADDRESS in line
    assert run("bash", "-o", "pipefail", "-c", line.replace(ADDRESS, server.address), cwd=tmp_path)
