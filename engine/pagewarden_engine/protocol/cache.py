"""What a page of the KV cache holds, and how many pages a request needs."""

import sys
from bisect import bisect_right
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from pagewarden_engine.protocol.rolling import Rolling

_SCALE_BYTES = 2  # in int8, for the keys of each token and head, and for its values
_ELEMENT_BYTES = {"int8": 1, "bfloat16": 2, "float16": 2, "float32": 4}


@dataclass(frozen=True, slots=True)
class CacheSpec:
    """A page holds the keys and values of `page_size` tokens, for every layer."""

    page_size: int
    layers: int = 1
    kv_heads: int = 1
    head_dim: int = 2
    dtype: str = "float16"

    @property
    def page_bytes(self) -> int:
        head_bytes = self.head_dim * _ELEMENT_BYTES[self.dtype]
        head_bytes += _SCALE_BYTES if self.dtype == "int8" else 0
        return self.page_size * self.layers * 2 * self.kv_heads * head_bytes

    def pages_for(self, tokens: int) -> int:
        return -(-tokens // self.page_size)

    def required_pages(
        self,
        prompt_lengths: Sequence[int],
        choices: int,
        budget: int,
        rolling: Rolling | None = None,
    ) -> int:
        """The most pages that a request can hold. Its choices share each prompt's full pages."""
        if rolling and max(prompt_lengths) + budget > rolling.window:
            # After a roll, they may have nothing left in common.
            longest = (min(length + budget, rolling.window) for length in prompt_lengths)
            return choices * sum(map(self.pages_for, longest))
        required = 0
        for length in prompt_lengths:
            common = length // self.page_size
            required += common + choices * (self.pages_for(length + budget) - common)
        return required

    def scoring_pages(self, context: int, continuation_lengths: Iterable[int]) -> int:
        """Each continuation needs the logits of the context's last token, so that is not shared."""
        common = (context - 1) // self.page_size
        return common + sum(
            self.pages_for(context + length - 1) - common for length in continuation_lengths
        )

    def largest_budget(
        self,
        prompt_lengths: Sequence[int],
        choices: int,
        budget: int,
        total_pages: int,
        window: int = sys.maxsize,
        rolling: Rolling | None = None,
    ) -> int:
        """The largest budget up to `budget` that fits in `total_pages`; 0 if none does.

        Prompts are cut to the window less the budget, so a smaller budget may leave them longer.
        """

        def pages(tokens: int) -> int:
            lengths = [min(length, window - tokens) for length in prompt_lengths]
            return self.required_pages(lengths, choices, tokens, rolling)

        return bisect_right(range(1, budget + 1), total_pages, key=pages)
