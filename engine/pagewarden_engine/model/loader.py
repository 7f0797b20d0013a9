"""Turns a checkpoint's modules into a back end's operations."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Generic, NamedTuple, Protocol, Self

import numpy as np

from pagewarden_engine.checkpoint.config import ModelConfig
from pagewarden_engine.model.adapters import Adaptations
from pagewarden_engine.model.backend import Backend, Batch, Floats, LowRank, Matrix, Rows

Operation = Callable[[Rows, Batch], Rows]
Norm = Callable[[Rows, Rows | None], Rows]  # it first adds the update to the residual, in place

ALL = (slice(None),)


class Parameters(Protocol):
    """Gives tensors by name. The caller says what shape each must have."""

    def matrix(self, name: str, outputs: int, inputs: int, rows: Sequence[slice] = ALL) -> Matrix:
        """Those runs of its rows, in turn."""

    def floats(self, name: str, *shape: int) -> Floats:
        """For what is small, and so never quantized."""


class Part(NamedTuple):
    """Some outputs of a linear module."""

    module: str
    outputs: int  # of the whole module
    rows: Sequence[slice] = ALL

    @property
    def width(self) -> int:
        return sum(len(range(self.outputs)[run]) for run in self.rows)


def in_each_group(groups: int, *widths: int) -> list[list[slice]]:
    """Where each group of rows has runs of these widths: the first run of each, the second..."""
    starts = range(0, groups * sum(widths), sum(widths))
    return [
        [slice(start + sum(widths[:i]), start + sum(widths[: i + 1])) for start in starts]
        for i in range(len(widths))
    ]


@dataclass(frozen=True, slots=True)
class Loader(Generic[Rows, Batch]):
    config: ModelConfig
    parameters: Parameters
    backend: Backend[Rows, Batch]
    adaptations: Adaptations
    prefix: str = ""  # of the names that it is given
    on_wanted: bool = False  # whether its operations get only the rows whose logits are wanted

    def within(self, module: str) -> Self:
        return replace(self, prefix=f"{self.prefix}{module}.")

    def floats(self, name: str, *shape: int) -> Floats:
        return self.parameters.floats(self.prefix + name, *shape)

    def matrix(self, module: str, outputs: int, inputs: int, rows: Sequence[slice] = ALL) -> Matrix:
        return self.parameters.matrix(f"{self.prefix}{module}.weight", outputs, inputs, rows)

    def gain(self, module: str, width: int) -> Floats:
        return self.floats(f"{module}.weight", width) + self.config.design.gain_offset

    def norm(self, module: str, scale: float = 1.0) -> Norm[Rows]:
        """The residual is kept divided by update_scale, so that updates are added as they are.

        Only norms read it, and with this epsilon they give what they would have.
        """
        eps = self.config.norm_eps / self.config.design.update_scale**2
        return self.backend.add_norm(self.gain(module, self.config.hidden_size) * scale, eps)

    def projection(self, inputs: int, *parts: Part, biased: bool = False) -> Operation[Rows, Batch]:
        """The parts' products, side by side, with what each row's adapter adds to them."""
        matrices = [self.matrix(part.module, part.outputs, inputs, part.rows) for part in parts]
        bias = np.concatenate([self._bias(part) for part in parts]) if biased else None
        return self.adapted(self.backend.linear(matrices, bias), inputs, *parts)

    def adapted(
        self, linear: Callable[[Rows], Rows], inputs: int, *parts: Part
    ) -> Operation[Rows, Batch]:
        if not (updates := self.updates(inputs, *parts)):
            return lambda rows, batch: linear(rows)
        adapt = self.backend.low_rank(updates, on_wanted=self.on_wanted)
        return lambda rows, batch: adapt(rows, linear(rows), batch)

    def updates(self, inputs: int, *parts: Part) -> list[LowRank]:
        updates, column = [], 0
        for part in parts:
            name = f"{self.prefix}{part.module}.weight"
            for adapter, down, up in self.adaptations.take(name, part.outputs, inputs):
                updates.append(LowRank(adapter, column, down, _runs(up, part.rows)))
            column += part.width
        return updates

    def _bias(self, part: Part) -> Floats:
        return _runs(self.floats(f"{part.module}.bias", part.outputs), part.rows)


def _runs(values: Floats, rows: Sequence[slice]) -> Floats:
    return np.concatenate([values[run] for run in rows])
