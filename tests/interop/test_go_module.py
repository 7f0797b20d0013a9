"""The steps of docs/go-client.md, run as written on a copy of the repository.

Go gets its modules only from folders here, so no host is asked about the example's address.
"""

import os
import re
import secrets
import shutil
import subprocess
from pathlib import Path

import pytest

from tests.interop.harness import run
from tests.support.programs import require
from tests.support.server import REPOSITORY

PAGE = "docs/go-client.md"


def block(checkout, heading, language):
    """The first block of code in that language under a heading of the page."""
    section = (checkout / PAGE).read_text().partition(f"\n## {heading}\n")[2]
    return re.search(rf"```{language}\n(.*?)```", section, re.DOTALL)[1]


@pytest.fixture(scope="module")
def module_cache():
    """Go's own, which spares compiling gRPC again. It holds all that `go mod tidy` will want."""
    run("go", "mod", "tidy", "-diff", cwd=REPOSITORY / "clients/go")
    return Path(run("go", "env", "GOMODCACHE").strip())


@pytest.fixture
def variables(module_cache, tmp_path):
    (tmp_path / "gitconfig").write_text("[user]\nname = Test\nemail = test@example.com\n")
    inherited = {name: value for name, value in os.environ.items() if not name.startswith("MAKE")}
    return inherited | {
        "GIT_CONFIG_GLOBAL": str(tmp_path / "gitconfig"),
        "GOFLAGS": "-buildvcs=false -modcacherw",
        "GONOPROXY": "none",
        "GOPROXY": (module_cache / "cache/download").as_uri(),
        "GOSUMDB": "off",
    }


@pytest.fixture
def checkout(tmp_path):
    """What the steps read and write, in the folder that the page expects."""
    folder = tmp_path / "pagewarden"
    shutil.copytree(REPOSITORY / "clients/go", folder / "clients/go")
    (folder / "docs").mkdir()
    for name in ("Makefile", PAGE):
        shutil.copy(REPOSITORY / name, folder / name)
    return folder


@pytest.fixture
def host(module_cache):
    """A reserved name that is new, since Go's cache takes a version never to change."""
    name = f"code-{secrets.token_hex(4)}.example"
    yield name
    for folder in (module_cache, module_cache / "cache/download"):
        shutil.rmtree(folder / name, ignore_errors=True)


def add_to_a_program(checkout, server, variables):
    """Builds and runs the page's program, and returns its go.mod."""
    app = checkout.with_name("app")
    app.mkdir()
    program = block(checkout, "Add it to a program", "go")
    program, addresses = re.subn(r"127\.0\.0\.1:50051", server.address, program)
    assert addresses == 1
    (app / "main.go").write_text(program)
    before = server.client.cache_stats().completion_tokens
    run("sh", "-ec", block(checkout, "Add it to a program", "sh"), cwd=app, env=variables)
    assert server.client.cache_stats().completion_tokens > before
    return (app / "go.mod").read_text()


def test_the_steps_for_a_checkout(checkout, server, variables):
    if "-replace" not in block(checkout, "Add it to a program", "sh"):
        pytest.skip("the repository has an address")
    assert "replace " in add_to_a_program(checkout, server, variables)


def test_with_an_address_it_installs_with_no_replace(checkout, server, variables, host, tmp_path):
    address, origin = f"{host}/acme/pagewarden.git", tmp_path / "hosted/acme/pagewarden.git"
    module = f"{address}/clients/go"
    run("git", "init", "--bare", origin, env=variables)
    prepare = f"git init; git add .; git commit --message Copy; git remote add origin '{origin}'"
    run("sh", "-ec", prepare, cwd=checkout, env=variables)

    steps = block(checkout, "Give the repository an address", "sh")
    steps = re.sub(r"ADDRESS=\S+", f"ADDRESS={address}", steps)
    # Recording a release would install the whole project in the copy.
    steps, recordings = re.subn(r"make record-release\ngit commit .*\n", "", steps)
    assert recordings == 1
    run("sh", "-ec", steps, cwd=checkout, env=variables)
    run("make", "lint-go", cwd=checkout, env=variables)
    assert f"module={module}," in run(
        "make", "--dry-run", "--old-file=.venv-protos/installed", "protos", cwd=checkout
    )

    # What a proxy does. `go get` would also ask the host about every shorter path.
    hosted = f"{(tmp_path / 'hosted').as_uri()}/"
    run("git", "config", "--global", f"url.{hosted}.insteadOf", f"https://{host}/", env=variables)
    fetching = {
        "GIT_ALLOW_PROTOCOL": "https:file",
        "GOMODCACHE": str(tmp_path / "proxy"),
        "GOPROXY": "direct",
    }
    run("go", "mod", "download", f"{module}@v0.1.0", cwd=tmp_path, env=variables | fetching)

    variables["GOPROXY"] += f",{(tmp_path / 'proxy/cache/download').as_uri()}"
    requirements = add_to_a_program(checkout, server, variables)
    assert f"{module} v0.1.0" in requirements
    assert "replace" not in requirements


@pytest.mark.parametrize(
    "address",
    [
        "",
        "example.com",
        "example.com/acme/",
        "https://example.com/acme/pagewarden",
        "git@example.com:acme/pagewarden.git",
        "github.com/acme/pagewarden.git",
        "example.com/acme/page warden",
    ],
)
def test_a_bad_address_changes_nothing(checkout, address):
    command = [require("make"), "go-module", f"ADDRESS={address}"]
    done = subprocess.run(command, cwd=checkout, capture_output=True, text=True)
    assert done.returncode != 0
    assert "ADDRESS must be HOST/PATH" in done.stderr
    for name in ("clients/go/go.mod", PAGE):
        assert (checkout / name).read_text() == (REPOSITORY / name).read_text()
