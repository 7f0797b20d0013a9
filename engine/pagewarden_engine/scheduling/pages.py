"""How many pages a request needs."""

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
    prompt_lengths: Sequence[int], choices: int, budget: int, page_size: int, total_pages: int
) -> int:
    """The largest budget up to `budget` that fits in `total_pages`; 0 if none does."""
    return bisect_right(
        range(1, budget + 1),
        total_pages,
        key=lambda tokens: required_pages(prompt_lengths, choices, tokens, page_size),
    )
