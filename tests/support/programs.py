"""Finds the outside programs that some tests run."""

import os
import shutil

import pytest


def require(program):
    """Its path. Without it the test skips, or in CI fails."""
    path = shutil.which(program)
    if path is None:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"{program} is not installed")
    return path
