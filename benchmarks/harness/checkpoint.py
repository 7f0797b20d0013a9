"""The files of a safetensors model."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from huggingface_hub import try_to_load_from_cache
from tokenizers import Tokenizer

from benchmarks.harness.errors import BenchmarkError


@dataclass(frozen=True, slots=True)
class Checkpoint:
    folder: Path
    config: dict[str, Any]

    @classmethod
    def find(cls, model: str) -> Self:
        """Finds a folder, or a hub model that the server has already downloaded."""
        folder = Path(model)
        if not folder.is_dir():
            cached = try_to_load_from_cache(model, "config.json")
            if not isinstance(cached, str):
                raise BenchmarkError(f"{model} is neither a folder nor in the hub's cache.")
            folder = Path(cached).parent
        return cls(folder, json.loads((folder / "config.json").read_bytes()))

    @property
    def shards(self) -> list[Path]:
        index = self.folder / "model.safetensors.index.json"
        if not index.exists():
            return [self.folder / "model.safetensors"]
        names = json.loads(index.read_bytes())["weight_map"].values()
        return [self.folder / name for name in sorted(set(names))]

    @property
    def layers(self) -> int:
        return int(self.config["num_hidden_layers"])

    @property
    def heads(self) -> int:
        return int(self.config["num_attention_heads"])

    @property
    def kv_heads(self) -> int:
        return int(self.config.get("num_key_value_heads") or self.heads)

    @property
    def head_size(self) -> int:
        return int(self.config.get("head_dim") or self.config["hidden_size"] // self.heads)

    def encode(self, text: str) -> list[int]:
        return list(Tokenizer.from_file(str(self.folder / "tokenizer.json")).encode(text).ids)
