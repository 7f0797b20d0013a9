"""Everything that the release made public is still there, and the checks notice if it is not."""

import json
import shutil
import subprocess

import pytest

from tests.compatibility.record import released_facts
from tests.compatibility.surface import breaks, metric_facts, source_facts
from tests.support.programs import require
from tests.support.server import REPOSITORY


def copy(folder, tmp_path):
    unwanted = shutil.ignore_patterns("__pycache__")
    return shutil.copytree(REPOSITORY / folder, tmp_path / folder, ignore=unwanted)


def rewrite(folder, pattern, old, new):
    holders = [path for path in folder.rglob(pattern) if old in path.read_text()]
    assert holders, f"nothing in {folder} spells {old}"
    for path in holders:
        path.write_text(path.read_text().replace(old, new))


def test_names_flags_reasons_metrics_extras_and_targets(tiny_model):
    assert breaks(released_facts(), source_facts() | metric_facts(tiny_model)) == []


def test_changes_to_the_python_source_are_noticed(python_with, tmp_path):
    client, service = copy("clients/python", tmp_path), copy("service", tmp_path)
    rewrite(service, "settings.py", "    max_queue: ", "    queue_size: ")
    rewrite(service, "settings.py", '"127.0.0.1:50051"', '"127.0.0.1:50052"')
    rewrite(service, "*.py", '"SLOW_CONSUMER"', '"SLOW_READER"')
    rewrite(client, "*.py", "retries", "retry")
    rewrite(client, "*.py", "    top_k: ", "    topk: ")
    rewrite(client, "*.py", "def model_info(self, ", "def model_info(self, name, ")

    today = json.loads(python_with([client, service], "-m", "tests.compatibility.surface"))

    assert set(breaks(released_facts(), set(today))) >= {
        "lost: flag pagewarden serve --max-queue takes a value",
        "lost: flag pagewarden serve --max-queue reads PAGEWARDEN_MAX_QUEUE",
        "lost: flag pagewarden serve --listen defaults to 127.0.0.1:50051",
        "lost: reason SLOW_CONSUMER has code ABORTED",
        "lost: python pagewarden.Client takes retries",
        "lost: python pagewarden.GenerateOptions.top_k",
        "new: python pagewarden.Client.model_info requires name",
    }


@pytest.fixture
def buf_breaking(released):
    def buf_breaking(protos):
        command = [require("buf"), "breaking", protos, f"--against={released}/protos"]
        done = subprocess.run(command, capture_output=True, text=True)
        return done.returncode, done.stdout + done.stderr

    return buf_breaking


def test_the_proto(buf_breaking):
    assert buf_breaking(REPOSITORY / "protos") == (0, "")


def test_a_renamed_field_is_noticed(buf_breaking, tmp_path):
    rewrite(copy("protos", tmp_path), "*.proto", "bool ignore_eos ", "bool skip_eos ")
    status, report = buf_breaking(tmp_path / "protos")
    assert status != 0
    assert 'changed name from "ignore_eos" to "skip_eos"' in report


@pytest.fixture(scope="module")
def apidiff(released):
    """Compares the module's own package. Its generated one follows from the proto."""

    def run(module, *arguments):
        return subprocess.check_output([require("apidiff"), *arguments, "."], cwd=module, text=True)

    run(released / "clients/go", "-w", released / "go-api")
    return lambda module: run(module, "-incompatible", released / "go-api")


def test_the_go_module(apidiff):
    assert apidiff(REPOSITORY / "clients/go") == ""


def test_a_renamed_go_function_is_noticed(apidiff, tmp_path):
    rewrite(copy("clients/go", tmp_path), "*.go", "WithAPIKey", "WithKey")
    assert apidiff(tmp_path / "clients/go") == "- WithAPIKey: removed\n"
