"""A program written against the release, on today's server, with either client."""

import json
from pathlib import Path

import pytest

from tests.compatibility import released_program
from tests.compatibility.released_program import KEY
from tests.support.server import ServerProcess


@pytest.fixture(scope="module")
def address(tiny_model, tmp_path_factory):
    keys = tmp_path_factory.mktemp("keys") / "keys"
    keys.write_text(f"# As the release read them\nsomeone {KEY}\n")
    with ServerProcess(tiny_model, cache_pages=32, api_keys_file=keys) as server:
        yield server.ready().address


def test_the_released_client_and_todays_get_the_same_answers(python_with, released, address):
    old = json.loads(python_with([released / "clients/python"], released_program.__file__, address))
    new = json.loads(python_with([], released_program.__file__, address))
    assert Path(old.pop("client")).is_relative_to(released)
    assert not Path(new.pop("client")).is_relative_to(released)
    assert old == new
    assert len(old["greedy"]) == 6


def test_the_released_command_line_gets_an_answer(python_with, released, address):
    flags = [f"--server={address}", f"--api-key={KEY}", "--regex=Paris"]
    command = ["-m", "pagewarden", "generate", "The capital of France?", *flags]
    assert python_with([released / "clients/python"], *command) == "Paris\n"
