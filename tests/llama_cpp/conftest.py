"""Files as llama.cpp's own programs write them."""

import os
import subprocess
from functools import cache
from pathlib import Path

import pytest

from benchmarks.compare.gguf_export import write_gguf
from benchmarks.harness.checkpoint import Checkpoint
from tests.support.checkpoints import REAL_MODEL
from tests.support.programs import require


@pytest.fixture(scope="session")
def source():
    """llama.cpp's source tree, which has its converter and some real vocabularies."""
    if not (folder := os.environ.get("LLAMA_CPP_SOURCE")):
        pytest.skip("LLAMA_CPP_SOURCE is not set")
    return Path(folder)


@pytest.fixture(scope="session")
def quantized(tmp_path_factory):
    """Gives a Llama checkpoint's file of a type."""

    @cache
    def write(model, kind):
        file = tmp_path_factory.mktemp(kind) / f"model-{kind}.gguf"
        if kind == "F16":
            splitter = "smollm" if model == REAL_MODEL else "gpt-2"
            write_gguf(Checkpoint.find(str(model)), file, kind, splitter)
        else:
            command = [require("llama-quantize"), write(model, "F16"), file, kind]
            subprocess.run(command, check=True, capture_output=True)
        return file

    return write
