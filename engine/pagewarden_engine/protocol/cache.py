"""What a page of the KV cache holds, and how many pages a request needs."""

import sys
from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import dataclass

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

    def required_pages(self, prompt_lengths: Sequence[int], choices: int, budget: int) -> int:
        """The most pages that a request can hold. Its choices share each prompt's full pages."""
        required = 0
        for length in prompt_lengths:
            common = length // self.page_size
            required += common + choices * (self.pages_for(length + budget) - common)
        return required

    def largest_budget(
        self,
        prompt_lengths: Sequence[int],
        choices: int,
        budget: int,
        total_pages: int,
        window: int = sys.maxsize,
    ) -> int:
        """The largest budget up to `budget` that fits in `total_pages`; 0 if none does.

        Prompts are cut to the window less the budget, so a smaller budget may leave them longer.
        """

        def pages(tokens: int) -> int:
            lengths = [min(length, window - tokens) for length in prompt_lengths]
            return self.required_pages(lengths, choices, tokens)

        return bisect_right(range(1, budget + 1), total_pages, key=pages)
