"""The tensors that stand for one quantized matrix, and the checks that every format makes."""

from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path

from pagewarden_engine.checkpoint.fields import quote
from pagewarden_engine.checkpoint.safetensors_files import FileTensor
from pagewarden_engine.checkpoint.stored import Shape
from pagewarden_engine.errors import StartupError


@dataclass(frozen=True, slots=True)
class Geometry:
    outputs: int
    inputs: int
    bits: int
    group: int  # the inputs that share a scale: at most all of them
    rows: int = 1  # the outputs that do

    @property
    def scales(self) -> tuple[int, int]:
        return -(-self.outputs // self.rows), -(-self.inputs // self.group)


@dataclass(frozen=True, slots=True)
class Module:
    name: str
    folder: Path
    parts: dict[str, FileTensor]  # by the last word of their names. Those taken are removed.

    def take(self, part: str, types: Collection[str], shape: Shape | None = None) -> FileTensor:
        tensor = self.parts.pop(part, None)
        if tensor is None:
            raise StartupError(f"{self.folder} lacks the tensor {quote(f'{self.name}.{part}')}.")
        if tensor.type not in types:
            raise tensor.refusal(f"has type {tensor.type}, but must be {' or '.join(types)}")
        if shape is not None and tensor.shape != shape:
            raise tensor.refusal(f"has shape {quote(tensor.shape)}, but must have {quote(shape)}")
        return tensor

    def take_matrix(self, part: str, types: Collection[str]) -> FileTensor:
        tensor = self.take(part, types)
        if len(tensor.shape) != 2 or 0 in tensor.shape:
            raise tensor.refusal(f"has shape {quote(tensor.shape)}, but must be a matrix")
        return tensor

    def only(self, fitting: Collection[Geometry], *tensors: FileTensor) -> Geometry:
        """The one way to read its tensors that their shapes and the settings leave."""
        if len(fitting) != 1:
            shapes = ", ".join(f"{each.part} {quote(each.shape)}" for each in tensors)
            count = "more than one" if fitting else "none"
            raise StartupError(
                f"{tensors[0].path}: {quote(self.name)} has {shapes}, which fit {count} of the "
                "model's quantization settings."
            )
        [geometry] = fitting
        return geometry
