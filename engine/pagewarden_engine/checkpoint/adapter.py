"""A LoRA adapter as PEFT saves it."""

from pathlib import Path
from typing import TYPE_CHECKING

from pagewarden_engine.checkpoint.adapter_settings import read_scaling
from pagewarden_engine.checkpoint.interface import Checkpoint
from pagewarden_engine.checkpoint.shards import adapter_file, files_in

if TYPE_CHECKING:
    from pagewarden_engine.checkpoint.adapter_tensors import Factors


class Adapter:
    """Small, and sent to the worker. Its methods need numpy, and raise StartupError."""

    def __init__(self, name: str, folder: Path, base: Checkpoint) -> None:
        """Raises StartupError unless its settings are supported and its weights are there."""
        self.name = name
        self._scaling = read_scaling(folder)
        self._path = folder / adapter_file(files_in(folder), str(folder))
        self._base = base
        self._digest: str | None = None

    def shapes(self) -> dict[str, tuple[int, int, int]]:
        """The outputs, rank and inputs of what `read` gives, from the file's header alone."""
        from pagewarden_engine.checkpoint.adapter_tensors import AdapterTensors

        return AdapterTensors(self._path, self._scaling).shapes()

    @property
    def loaded_size(self) -> int:
        """Bytes, as float32."""
        return sum(
            4 * rank * (outputs + inputs) for outputs, rank, inputs in self.shapes().values()
        )

    def read(self) -> "dict[str, Factors]":
        """By the base tensor's name: down [rank, inputs], and up [outputs, rank], scaled."""
        from pagewarden_engine.checkpoint.adapter_tensors import AdapterTensors

        factors, self._digest = AdapterTensors(self._path, self._scaling).read(self._base)
        return factors

    def digest(self) -> str:
        """Of what `read` last gave, or else of what it would give."""
        if self._digest is None:
            self.read()
        assert self._digest
        return self._digest
