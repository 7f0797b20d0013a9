import os
import subprocess
import sys
import tarfile

import pytest

from tests.compatibility.record import ARCHIVE


@pytest.fixture(scope="session")
def released(tmp_path_factory):
    """The release's proto and clients, laid out as in the repository."""
    folder = tmp_path_factory.mktemp("released")
    with tarfile.open(ARCHIVE) as archive:
        archive.extraction_filter = getattr(tarfile, "data_filter", None)  # new in 3.11.4
        archive.extractall(folder)
    return folder


@pytest.fixture
def python_with(tmp_path):
    """Runs Python with some folders ahead of what is installed, and returns its output."""

    def python_with(folders, *arguments):
        variables = os.environ | {"PYTHONPATH": os.pathsep.join(map(str, [*folders, *sys.path]))}
        # -S, because an editable install's import hook would come before any folder.
        command = [sys.executable, "-S", *arguments]
        done = subprocess.run(command, cwd=tmp_path, env=variables, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        return done.stdout

    return python_with
