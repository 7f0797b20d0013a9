"""What pyproject.toml promises, tried in new environments. uv makes them from its cache."""

import json
import os
import shutil
import sys
import tomllib
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple

import pytest
from openai import BadRequestError, OpenAI
from packaging.requirements import Requirement

from pagewarden_service.rpc.outbox import _CALL_HOLDER
from tests.interop.dockerfile import write_context
from tests.interop.harness import daemon, fetch, free_address, run, succeeds
from tests.support.checkpoints import REAL_MODEL
from tests.support.collector import Collector
from tests.support.server import REPOSITORY, wait_until

PYPROJECT = tomllib.loads((REPOSITORY / "pyproject.toml").read_text())
CAPITAL = {
    "type": "object",
    "properties": {"capital": {"type": "string", "maxLength": 20}},
    "required": ["capital"],
    "additionalProperties": False,
}


def requirements(extra):
    for each in map(Requirement, PYPROJECT["project"]["optional-dependencies"][extra]):
        if each.name == "pagewarden":
            yield from (inner for name in each.extras for inner in requirements(name))
        else:
            yield each


def floors(*extra):
    """Pins each requirement to its lowest version. An extra's own floor comes last, and wins."""
    shared = PYPROJECT["build-system"]["requires"] + PYPROJECT["project"]["dependencies"]
    pins = {}
    for each in [*map(Requirement, shared), *extra]:
        [pins[each.name]] = [bound.version for bound in each.specifier if bound.operator == ">="]
    return [f"{name}=={version}" for name, version in pins.items()]


class Install(NamedTuple):
    source: Path
    python: Path
    pagewarden: Path


@pytest.fixture
def install(tmp_path, monkeypatch):
    """Installs a copy of the project, and lends it the kernels that are already built."""
    monkeypatch.setenv("SKBUILD_WHEEL_CMAKE", "false")
    monkeypatch.setenv("SKBUILD_WHEEL_PY_API", "py3")
    monkeypatch.delenv("PYTHONPATH", raising=False)
    monkeypatch.delenv("PYTHONDONTWRITEBYTECODE", raising=False)
    source, venv, pins = tmp_path / "source", tmp_path / "venv", tmp_path / "pins.txt"

    def install(*what, pinned=()):
        write_context(source)
        pins.write_text("\n".join(pinned))
        uv = [sys.executable, "-m", "uv"]
        run(*uv, "venv", f"--python={sys.executable}", venv)
        flags = [f"--python={venv}", f"--constraints={pins}", f"--build-constraints={pins}"]
        run(*uv, "pip", "install", *flags, *what, cwd=source)
        for folder in venv.glob("lib/*/site-packages/pagewarden_engine/backends/cpu"):
            shutil.copy(find_spec("pagewarden_engine.backends.cpu._kernels").origin, folder)
        return Install(source, venv / "bin/python", venv / "bin/pagewarden")

    return install


def assert_answers_over_http(address):
    with OpenAI(base_url=f"http://{address}/v1", api_key="none") as client:
        parts = [{"type": "text", "text": "Hello"}]
        request = {
            "model": "any",
            "messages": [{"role": "user", "content": parts}],
            "max_tokens": 2,
        }
        chunks = list(client.chat.completions.create(**request, stream=True))
        assert chunks[-1].choices[0].finish_reason
        parts.append({"type": "image_url"})
        with pytest.raises(BadRequestError, match=r"messages\[0\].content\[1\].type"):
            client.chat.completions.create(**request)


@pytest.mark.parametrize("pinned", [floors(*requirements("cpu")), []], ids=["floors", "newest"])
def test_the_cpu_extra_serves_a_constrained_request(install, pinned, tmp_path):
    _, python, pagewarden = install(".[cpu]", pinned=pinned)
    assert not succeeds(python, "-c", "import torch")
    run(python, "-c", f"from grpc._cython.cygrpc import {_CALL_HOLDER}")  # private, and relied on
    address, metrics, http = free_address(), free_address(), free_address()
    flags = [f"--model={REAL_MODEL}", f"--listen={address}", f"--metrics-listen={metrics}"]
    with Collector() as collector:
        variables = os.environ | {
            "PAGEWARDEN_SERVER": address,
            "PAGEWARDEN_LOG_FORMAT": "text",  # as on a terminal
            "PAGEWARDEN_THREADS": "1",
            "OTEL_EXPORTER_OTLP_ENDPOINT": collector.endpoint,
            "OTEL_BSP_SCHEDULE_DELAY": "20",
        }
        flags.append(f"--http-listen={http}")
        if pinned:  # the hub's library downloads only into an empty cache
            variables["HF_HUB_CACHE"] = str(tmp_path / "hub")
        options = {"cwd": tmp_path, "env": variables}
        with daemon(pagewarden, "serve", *flags, says="] ready", **options):
            question = ["What is the capital of France?", f"--json-schema={json.dumps(CAPITAL)}"]
            answer = run(pagewarden, "generate", *question, "--temperature=0", **options)
            assert json.loads(answer) == {"capital": "Paris"}
            assert run(pagewarden, "health", **options) == "SERVING\n"
            assert "pagewarden.v1.InferenceService" in run("grpcurl", "-plaintext", address, "list")
            assert_answers_over_http(http)
            assert "pagewarden_tokens_total" in fetch(f"http://{metrics}/metrics")
            wait_until(lambda: "decode" in {span.name for span in collector.spans()})


def test_with_no_extra_the_client_works_and_serve_names_the_extra(install, server):
    pagewarden = install(".", pinned=floors()).pagewarden
    assert run(pagewarden, "health", f"--server={server.address}") == "SERVING\n"
    assert 'pip install ".[cpu]"' in run("sh", "-c", f"! {pagewarden} serve 2>&1")
    assert 'pip install ".[gateway]"' in run("sh", "-c", f"! {pagewarden} gateway 2>&1")


def test_the_gateway_extra_fronts_a_server_with_none_of_its_packages(install, server):
    _, python, pagewarden = install(".[gateway]", pinned=floors(*requirements("gateway")))
    assert not succeeds(python, "-c", "import tokenizers")
    flags = [f"--server={server.address}", f"--listen={(address := free_address())}"]
    with daemon(pagewarden, "gateway", *flags, says="gateway_ready"):
        assert_answers_over_http(address)


def test_an_editable_install_follows_files_that_move(install):
    source, python, _ = install("--no-deps", "--editable", ".")
    module, package = (
        source / "service/pagewarden_service" / name for name in ("limits.py", "rpc")
    )
    module.with_suffix("").mkdir()
    module.rename(module.with_suffix("") / "__init__.py")
    shutil.rmtree(package)
    package.with_suffix(".py").touch()
    run(python, "-c", "import pagewarden_service.limits, pagewarden_service.rpc")


def test_flash_brings_ninja_and_a_torch_that_it_can_build_on():
    for extra in ("flash-build", "flash"):
        needs = list(requirements(extra))
        torch = [each.specifier for each in needs if each.name == "torch"]
        allowed = [v for v in ("2.13.0", "2.14.0") if all(v in bounds for bounds in torch)]
        assert allowed == ["2.13.0"]
        assert "ninja" in {each.name for each in needs}
