"""What a device must provide for the model to run on it."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Protocol, TypeVar

import numpy as np
from numpy.typing import NDArray

from pagewarden_engine.checkpoint.design import Activation, Experts
from pagewarden_engine.checkpoint.weight import Weight
from pagewarden_engine.protocol.cache import CacheSpec

Floats = NDArray[np.float32]
Rows = TypeVar("Rows")  # activations, [tokens, width], in a type of the back end's choice
Batch = TypeVar("Batch")  # a StepLayout, in the form that the back end's kernels read


@dataclass(frozen=True, slots=True)
class StepLayout:
    """A ragged batch. Span i computes positions starts[i] up to starts[i] + lengths[i]."""

    tokens: NDArray[np.int32]  # [tokens], span after span
    starts: NDArray[np.int32]  # [spans]
    lengths: NDArray[np.int32]  # [spans], each at least 1
    # [spans, most pages], padded with page 0. Position p is slot p % page_size of a span's page
    # number p // page_size. A slot that no span has written may hold anything, even NaN.
    page_tables: NDArray[np.int32]
    logit_rows: NDArray[np.int32]  # [outputs], the indices into tokens whose logits are wanted


@dataclass(frozen=True, slots=True)
class Rotary:
    """RoPE's angles. Dimension i of a head turns with dimension i + head_dim / 2."""

    cos: Floats  # [positions, head_dim / 2]
    sin: Floats


@dataclass(frozen=True, slots=True)
class AttentionSpec:
    layer: int  # which of the pool's layers it reads and writes
    heads: int
    kv_heads: int
    head_dim: int
    scale: float  # multiplies query . key
    rotary: Rotary  # shared between layers
    window: int | None = None  # a query sees itself and the window - 1 keys before it


class Matrix(Protocol):
    """Weights that come a few outputs at a time, so that none is held twice. A Weight is one."""

    @property
    def shape(self) -> tuple[int, ...]: ...

    @property
    def sample(self) -> Weight:
        """A part. They all have one layout."""

    def parts(self) -> Iterator[Weight]:
        """Top to bottom, and only once."""


class Backend(Protocol[Rows, Batch]):
    """Turns weights into operations, and owns the KV pool.

    It keeps its own copy of what it needs, and no reference to the original.
    """

    @property
    def reproducible(self) -> bool:
        """Whether a row's bits are independent of its batch, its chunk and the thread count."""

    def vocabulary(
        self, embedding: Matrix, head: Matrix | None, scale: float = 1.0
    ) -> tuple[Callable[[Batch], Rows], Callable[[Rows], Rows]]:
        """Returns embed(batch) and logits(rows). With no head, it is the embedding.

        The scale multiplies what embed returns. The logits are float32, [rows, vocabulary].
        """

    def wanted(self, rows: Rows, batch: Batch) -> Rows:
        """Returns the layout's logit_rows, of which there may be none."""

    def add_norm(self, gain: Floats, eps: float) -> Callable[[Rows, Rows | None], Rows]:
        """Returns f(residual, update), which adds in place and returns the sum's RMS norm."""

    def head_norm(self, gains: Floats, eps: float) -> Callable[[Rows], Rows]:
        """Returns f(qkv), which replaces each leading head with its RMS norm, in place.

        The gains are [query and key heads, head_dim].
        """

    def linear(self, matrices: Sequence[Matrix], bias: Floats | None) -> Callable[[Rows], Rows]:
        """Returns f(x): its products with the matrices, side by side. Their formats may differ."""

    def gated_linear(
        self, gate: Matrix, up: Matrix, activation: Activation = "silu"
    ) -> Callable[[Rows], Rows]:
        """Returns f(x) = activation(x @ gate.T) * (x @ up.T)."""

    def mixture(
        self, router: Floats, mlps: Sequence[Callable[[Rows], Rows]], experts: Experts
    ) -> Callable[[Rows], Rows]:
        """Returns f(x): for each row, the sum of its experts' MLPs, each times its share."""

    def attention(self, spec: AttentionSpec) -> Callable[[Rows, Batch], Rows]:
        """Returns f(qkv, batch): RoPE, the write to the pool, then causal attention over the pool.

        A row of qkv is the query, key and value heads in turn. It may be overwritten.
        """

    def allocate_pool(self, cache: CacheSpec, pages: int) -> None:
        """Allocates the KV pool, after the operations are built and before the first step."""

    def prepare(self, layout: StepLayout) -> Batch:
        """Does the work that every layer of a step shares."""
