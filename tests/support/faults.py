"""Switches that tests flip to inject faults. Each is a file that the patched processes look for."""

import os
from contextlib import contextmanager
from pathlib import Path

MARKER = "secret-marker-7f3a /srv/private/model.py"
FOLDER_VARIABLE = "TEST_FAULTS_FOLDER"

# A request with one of these seeds does this to the worker at its third token.
RAISES, GIVES_NAN, SEGFAULTS = 666_001, 666_002, 666_003


class PlantedError(Exception):
    def __init__(self):
        super().__init__(MARKER)


def is_on(name):
    return (Path(os.environ[FOLDER_VARIABLE]) / name).exists()


class Switches:
    def __init__(self, folder):
        self._folder = folder
        self.server_options = {
            "program": ("-m", "tests.support.faulty_server"),
            "env": {FOLDER_VARIABLE: str(folder)},
        }

    @contextmanager
    def on(self, name):
        path = self._folder / name
        path.touch()
        try:
            yield
        finally:
            path.unlink()
