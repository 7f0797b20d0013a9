"""How many bytes a served model takes, and how many of them a token reads."""

import math
from argparse import ArgumentParser
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

from benchmarks.harness.errors import BenchmarkError
from benchmarks.harness.workloads import Workload
from pagewarden_engine.checkpoint.config import ModelConfig
from pagewarden_engine.checkpoint.source import open_checkpoint
from pagewarden_engine.checkpoint.stored import EMBEDDING, HEAD, StoredTensor
from pagewarden_engine.checkpoint.weight import FLOAT_TYPES
from pagewarden_engine.errors import StartupError
from pagewarden_engine.model.decoder import parameter_shapes
from pagewarden_engine.protocol.cache import CacheSpec

_QUANTIZED_BITS = {"int8": 8.5, "int4": 4.5}  # for a weight, with its share of a scale


@dataclass(frozen=True, slots=True)
class Sizes:
    """In bytes. Weights count as their file stores them, unless --quantize shrinks them."""

    files: int
    weights_read: float  # for each token
    layer_cache: int  # a token's keys and values, in one layer
    windows: tuple[int | None, ...]  # of each layer

    @classmethod
    def of(cls, model: str, flags: Sequence[str] = ()) -> Self:
        """For `pagewarden serve` with these flags."""
        parser = ArgumentParser(add_help=False, allow_abbrev=False)
        for flag in ("--model", "--revision", "--quantize", "--cache-dtype"):
            parser.add_argument(flag)
        given, _ = parser.parse_known_args(["--model", model, *flags])
        try:
            checkpoint = open_checkpoint(given.model, given.revision, lambda *_: None)
            config, tensors = checkpoint.config, checkpoint.tensors()
        except StartupError as error:
            raise BenchmarkError(str(error)) from None
        cache_type = "int8" if given.cache_dtype == "int8" else "float16"
        return cls(
            files=sum(path.stat().st_size for path in {each.path for each in tensors.values()}),
            weights_read=sum(
                _size(name, tensors.get(name) or tensors[HEAD], given.quantize)
                * _share_read(name, config)
                for name in parameter_shapes(config)
            ),
            layer_cache=CacheSpec(1, 1, config.kv_heads, config.head_dim, cache_type).page_bytes,
            windows=tuple(layer.window for layer in config.design.layers),
        )

    def cache(self, tokens: int) -> int:
        return tokens * self.layer_cache * len(self.windows)

    def read_in_decoding(self, workload: Workload) -> float:
        """The mean for a token of one stream: the weights, and what it attends to."""
        lengths = range(workload.prefix + workload.prompt + 1, workload.stream_length)
        seen = sum(min(length, window or length) for length in lengths for window in self.windows)
        return self.weights_read + self.layer_cache * seen / len(lengths)


def _size(name: str, tensor: StoredTensor, quantize: str | None) -> float:
    if quantize in _QUANTIZED_BITS and tensor.format in FLOAT_TYPES and len(tensor.shape) > 1:
        bits = _QUANTIZED_BITS["int8" if name in (EMBEDDING, HEAD) else quantize]
        return math.prod(tensor.shape) * bits / 8
    return tensor.size


def _share_read(name: str, config: ModelConfig) -> float:
    if name == EMBEDDING and not config.tied_head:
        return 1 / config.vocab_size
    if ".experts." in name and (experts := config.design.layers[int(name.split(".")[2])].experts):
        return experts.per_token / experts.count
    return 1
