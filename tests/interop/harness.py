"""Runs outside programs, and reads the files under docker/ that they are given."""

import socket
import subprocess
import tempfile
import urllib.request
from contextlib import contextmanager
from pathlib import Path

import yaml

from tests.support.programs import require
from tests.support.server import REPOSITORY, wait_until

DOCKER = REPOSITORY / "docker"


def read_yaml(path):
    return yaml.safe_load((DOCKER / path).read_text())


def run(program, *arguments, **options):
    """Returns standard output, and fails the test unless the program succeeds."""
    done = subprocess.run([require(program), *arguments], capture_output=True, text=True, **options)
    assert done.returncode == 0, f"{program} {arguments}:\n{done.stdout}{done.stderr}"
    return done.stdout


def free_address():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return f"127.0.0.1:{listener.getsockname()[1]}"


def fetch(url):
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with direct.open(url, timeout=30) as response:
        return response.read().decode()


def succeeds(*command, **options):
    return subprocess.run(command, capture_output=True, **options).returncode == 0


@contextmanager
def daemon(program, *arguments, says, **options):
    """Runs a server, and enters once its output holds `says`."""
    with tempfile.NamedTemporaryFile() as log:
        command = [require(program), *arguments]
        process = subprocess.Popen(command, stdout=log, stderr=log, **options)

        def has_started():
            assert process.poll() is None, f"{program} ended"
            return says in Path(log.name).read_text()

        try:
            wait_until(has_started, 120)
            yield
        finally:
            process.kill()
            process.wait()
            print(Path(log.name).read_text()[-3000:])  # pytest shows it if the test failed


def kubernetes_objects():
    return list(yaml.safe_load_all(run("kubectl", "kustomize", DOCKER / "kubernetes")))
