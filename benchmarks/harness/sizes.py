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
from pagewarden_engine.protocol.cache_layout import Keys
from pagewarden_engine.protocol.layer_caches import layer_caches

_QUANTIZED_BITS = {"int8": 8.5, "int4": 4.5}  # for a weight, with its share of a scale


@dataclass(frozen=True, slots=True)
class Sizes:
    """In bytes. Weights count as their file stores them, unless --quantize shrinks them."""

    files: int
    weights_read: float  # for each token
    layers: tuple[tuple[int, int | None], ...]  # a token's keys and values in each, and its window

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
            layers=tuple(
                (each.token_bytes(cache_type), each.window)
                for each in layer_caches(config, config.context_window)
                if isinstance(each, Keys)
            ),
        )

    def cache(self, tokens: int) -> int:
        return sum(size * min(tokens, window or tokens) for size, window in self.layers)

    def read_in_decoding(self, workload: Workload) -> float:
        """The mean for a token of one stream: the weights, and what it attends to."""
        lengths = range(workload.prefix + workload.prompt + 1, workload.stream_length)
        return self.weights_read + sum(map(self.cache, lengths)) / len(lengths)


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
