"""A checkpoint as transformers saves it."""

from pathlib import Path
from typing import TYPE_CHECKING

from pagewarden_engine.checkpoint.config import read_generation_config, read_model_config
from pagewarden_engine.checkpoint.interface import TokenizerSource
from pagewarden_engine.checkpoint.quantized.settings import find_quantization
from pagewarden_engine.checkpoint.shards import local_shards
from pagewarden_engine.checkpoint.tokenizer_files import read_tokenizer_files

if TYPE_CHECKING:
    from pagewarden_engine.checkpoint.stored import StoredTensor


class FolderCheckpoint:
    def __init__(self, folder: Path, name: str | None = None) -> None:
        """Raises StartupError unless the model is supported and its weight files are all there."""
        self.folder = folder
        self.name = name or folder.resolve().name
        self.config = read_model_config(folder)
        self.defaults = read_generation_config(folder)
        self.quantization = find_quantization(folder)
        local_shards(folder)

    def tokenizer(self) -> TokenizerSource:
        return read_tokenizer_files(self.folder)

    def tensors(self) -> "dict[str, StoredTensor]":
        from pagewarden_engine.checkpoint.folder_tensors import list_tensors

        return list_tensors(self.folder, self.quantization, self.config.design)
