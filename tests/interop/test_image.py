"""The cpu image's steps, read from the Dockerfile and replayed under a temporary folder.

The host stands in for the base image, so apt-get, useradd and USER are left out.
"""

import json
import os
import re
import shutil
import sys
from pathlib import Path

import pagewarden
from tests.interop.dockerfile import bases, environment, instructions, write_context
from tests.interop.harness import daemon, fetch, free_address, read_yaml, run, succeeds
from tests.support.programs import require
from tests.support.server import wait_until


def rooted(target, root):
    """A stage's instructions, with the image's own folders moved under root."""
    return [
        (keyword, re.sub(r"(?<![\w/])/(opt/venv|src|cache)\b", rf"{root}/\1", arguments))
        for keyword, arguments in instructions(target)
    ]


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
    # Only the venv is copied to the final stage.
    shutil.rmtree(workdir)
    shutil.rmtree(context)


def test_the_install_steps_give_a_server_that_passes_the_health_check(tmp_path, tiny_model):
    require("curl")
    # pip's own settings stay, so that it finds its index.
    dropped = ("PAGEWARDEN_", "PYTHON", "VIRTUAL_ENV")
    host = {name: value for name, value in os.environ.items() if not name.startswith(dropped)}
    host["PATH"] = f"{sys.base_prefix}/bin:{os.defpath}"
    # Optimizing the kernels and compiling every module would be most of the time.
    replay_build(tmp_path, host | {"SKBUILD_CMAKE_BUILD_TYPE": "None", "PIP_COMPILE": "0"})
    [packages] = tmp_path.glob("opt/venv/lib/*/site-packages")
    assert not (packages / "torch").exists()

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


def test_the_classic_builder_builds_only_what_the_cpu_image_needs():
    needed, pending = set(), ["cpu"]
    while pending:
        if (stage := pending.pop()) in bases():
            needed.add(stage)
            pending += [bases()[stage], *re.findall(r"--from=([\w-]+)", str(instructions(stage)))]
    order = list(bases())
    assert set(order[: order.index("cpu") + 1]) == needed


def test_the_default_image_is_the_cpu_one():
    assert instructions(list(bases())[-1]) == instructions("cpu")


def test_both_images_run_as_the_user_that_the_pod_names():
    pod = read_yaml("kubernetes/deployment.yaml")["spec"]["template"]["spec"]
    user = "{runAsUser}:{runAsGroup}".format(**pod["securityContext"])
    assert {dict(instructions(target))["USER"] for target in ("cpu", "cuda")} == {user}
