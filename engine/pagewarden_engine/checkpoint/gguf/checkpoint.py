"""A checkpoint that is one GGUF file, or the parts of one."""

from pathlib import Path
from typing import TYPE_CHECKING

from pagewarden_engine.checkpoint.gguf.architectures import find_architecture
from pagewarden_engine.checkpoint.gguf.config import read_generation_defaults, read_model_config
from pagewarden_engine.checkpoint.gguf.header import read_header
from pagewarden_engine.checkpoint.gguf.parts import model_name, read_parts
from pagewarden_engine.checkpoint.gguf.tokenizer import read_tokenizer
from pagewarden_engine.checkpoint.interface import TokenizerSource

if TYPE_CHECKING:
    from pagewarden_engine.checkpoint.stored import StoredTensor


class GgufCheckpoint:
    def __init__(self, path: Path, name: str | None = None) -> None:
        """Raises StartupError unless the model is supported and its parts are all there."""
        header = read_parts(path)
        self.path = path
        self.name = name or model_name(path.name)
        self.config = read_model_config(header)
        self.defaults = read_generation_defaults(header.metadata)
        # Kept, since a later worker's file is only checked to have the same tensors' bytes.
        self._reordered = find_architecture(header.metadata).reordered

    def tokenizer(self) -> TokenizerSource:
        return read_tokenizer(read_header(self.path).metadata)

    def tensors(self) -> "dict[str, StoredTensor]":
        from pagewarden_engine.checkpoint.gguf.tensors import list_tensors

        return list_tensors(read_parts(self.path), self.config, self._reordered)
