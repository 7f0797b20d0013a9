"""The cpu image's steps, read from the Dockerfile and replayed under a temporary folder.

The host stands in for the base image, so apt-get, useradd and USER are left out. torch and its
requirements are lent by the test environment, because they take minutes to download.
"""

import json
import os
import re
import shutil
import sys
from importlib.metadata import distribution
from pathlib import Path

from packaging.requirements import Requirement

import pagewarden
from tests.interop.dockerfile import environment, instructions, write_context
from tests.interop.harness import daemon, fetch, free_address, read_yaml, run, succeeds
from tests.support.programs import require
from tests.support.server import wait_until


def rooted(target, root):
    """A stage's instructions, with the image's own folders moved under root."""
    return [
        (keyword, re.sub(r"(?<![\w/])/(opt/venv|src|cache)\b", rf"{root}/\1", arguments))
        for keyword, arguments in instructions(target)
    ]


def lend_torch(venv, folder):
    """Through a .pth file, since pip never changes what lies outside its environment."""
    entries, seen, pending = set(), set(), [Requirement("torch")]
    while pending:
        wanted = pending.pop()
        package = distribution(wanted.name)
        entries |= {Path(package.locate_file(file.parts[0])) for file in package.files}
        for needed in map(Requirement, package.requires or []):
            extras = [{"extra": extra} for extra in ["", *wanted.extras]]
            if needed not in seen and (
                not needed.marker or any(map(needed.marker.evaluate, extras))
            ):
                seen.add(needed)
                pending.append(needed)
    folder.mkdir()
    for entry in entries:
        if entry.name not in ("..", "__pycache__"):
            (folder / entry.name).symlink_to(entry)
    [site_packages] = venv.glob("lib/python*/site-packages")
    (site_packages / "lent.pth").write_text(f"{folder}\n")


def replay_build(root, host):
    steps, context = rooted("build", root), root / "context"
    write_context(context)
    workdir = root
    for index, (keyword, arguments) in enumerate(steps):
        if keyword == "WORKDIR":
            workdir = Path(arguments)
            workdir.mkdir()
        elif keyword == "COPY":
            source, target = arguments.split()
            if (context / source).is_dir():
                shutil.copytree(context / source, workdir / target, dirs_exist_ok=True)
            else:
                shutil.copy(context / source, workdir / target)
        elif keyword == "RUN" and not arguments.startswith("apt-get"):
            run("sh", "-c", arguments, cwd=workdir, env=environment(steps[:index], host))
            if " -m venv " in arguments:
                lend_torch(Path(arguments.split()[-1]), root / "lent")
    # Only the venv is copied to the final stage.
    shutil.rmtree(workdir)
    shutil.rmtree(context)


def test_the_install_steps_give_a_server_that_passes_the_health_check(tmp_path, tiny_model):
    require("curl")
    # pip's own settings stay, so that it finds its index.
    dropped = ("PAGEWARDEN_", "PYTHON", "VIRTUAL_ENV", "TORCH_INDEX_URL")
    host = {name: value for name, value in os.environ.items() if not name.startswith(dropped)}
    host["PATH"] = f"{sys.base_prefix}/bin:{os.defpath}"
    replay_build(tmp_path, host)

    steps = rooted("cpu", tmp_path)
    last = dict(steps)
    address, metrics_address = free_address(), free_address()
    variables = environment(steps, host) | {
        "PAGEWARDEN_MODEL": str(tiny_model),
        "PAGEWARDEN_LISTEN": address,
        "PAGEWARDEN_METRICS_LISTEN": metrics_address,
    }
    program, *arguments = json.loads(last["ENTRYPOINT"]) + json.loads(last["CMD"])
    program = shutil.which(program, path=variables["PATH"])
    assert Path(program).is_relative_to(tmp_path)

    def is_healthy():
        return succeeds("sh", "-c", last["HEALTHCHECK"].split(" CMD ")[1], env=variables)

    with daemon(program, *arguments, cwd=tmp_path, env=variables, says='"listening"'):
        wait_until(is_healthy, 120)
        with pagewarden.Client(address) as client:
            assert client.model_info().attention.startswith("cpu")
            completion = client.complete("Hello", max_tokens=4, ignore_eos=True)
        assert len(completion.choices[0].token_ids) == 4
        assert fetch(f"http://{metrics_address}/livez")
    assert not is_healthy()


def test_both_images_run_as_the_user_that_the_pod_names():
    pod = read_yaml("kubernetes/deployment.yaml")["spec"]["template"]["spec"]
    user = "{runAsUser}:{runAsGroup}".format(**pod["securityContext"])
    assert {dict(instructions(target))["USER"] for target in ("cpu", "cuda")} == {user}
