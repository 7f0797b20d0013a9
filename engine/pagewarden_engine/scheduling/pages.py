"""How many pages a request needs."""

import sys
from bisect import bisect_right
from collections.abc import Sequence


def pages_for(tokens: int, page_size: int) -> int:
    return -(-tokens // page_size)


def required_pages(prompt_lengths: Sequence[int], choices: int, budget: int, page_size: int) -> int:
    """The most pages that a request can hold. Its choices share each prompt's full pages."""
    required = 0
    for length in prompt_lengths:
        common = length // page_size
        required += common + choices * (pages_for(length + budget, page_size) - common)
    return required


def largest_budget(
    prompt_lengths: Sequence[int],
    choices: int,
    budget: int,
    page_size: int,
    total_pages: int,
    window: int = sys.maxsize,
) -> int:
    """The largest budget up to `budget` that fits in `total_pages`; 0 if none does.

    Prompts are cut to the window less the budget, so a smaller budget may leave them longer.
    """

    def pages(tokens: int) -> int:
        lengths = [min(length, window - tokens) for length in prompt_lengths]
        return required_pages(lengths, choices, tokens, page_size)

    return bisect_right(range(1, budget + 1), total_pages, key=pages)
