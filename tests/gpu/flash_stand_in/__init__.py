"""Runs flash-attn's real Python layer where its compiled extension cannot run."""

import importlib.util
import os
import sys

import pytest
import torch

from tests.gpu.flash_stand_in import extension

_EXTENSION = "flash_attn_2_cuda"


def install():
    """Call this before flash_attn is imported. A real extension with a GPU is left in place."""
    if sys.modules.get(_EXTENSION) is extension:
        return
    if torch.cuda.is_available() and importlib.util.find_spec(_EXTENSION):
        return
    sys.modules[_EXTENSION] = extension
    from flash_attn import flash_attn_interface

    # The package registers this operator for CUDA alone. Give the CPU the same function.
    operator = flash_attn_interface._flash_attn_varlen_forward
    operator.register_kernel("cpu")(operator._init_fn)


def require():
    """Installs the stand-in for a test, or skips that test if the package is missing."""
    if "flash_attn" not in sys.modules and importlib.util.find_spec("flash_attn") is None:
        stop = (
            pytest.fail if os.environ.get("CI") and not torch.cuda.is_available() else pytest.skip
        )
        stop("the flash-attn package is not installed")
    install()
