"""Which of a sequence's tokens the model sees, once the sequence has outgrown its window."""

from collections.abc import Sequence
from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class Rolling:
    """All of it follows from a sequence's length, so a replay rolls where the first run did."""

    window: int
    keep: int  # the first tokens, which always stay; at most window - 2

    @property
    def stride(self) -> int:
        """Tokens that one roll drops."""
        rest = self.window - self.keep
        return rest - rest // 2

    def rolls(self, length: int) -> int:
        """How many come before the draw that follows `length` tokens."""
        return max(1 + (length - self.window) // self.stride, 0)

    def room_after(self, length: int) -> int:
        """Tokens that can be drawn after `length`, until the window is full again."""
        return self.window - length + self.rolls(length) * self.stride

    def kept(self, prompt: Sequence[int], output: Sequence[int], rolled_at: int) -> list[int]:
        """The prompt and the output, less what was dropped up to `rolled_at` tokens of output."""

        def part(start: int, end: int) -> list[int]:  # without joining them: the output may be long
            start_in_output, end_in_output = (max(each - len(prompt), 0) for each in (start, end))
            return [*prompt[start:end], *output[start_in_output:end_in_output]]

        dropped = self.rolls(len(prompt) + rolled_at) * self.stride
        return part(0, self.keep) + part(self.keep + dropped, len(prompt) + len(output))
