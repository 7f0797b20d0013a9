"""Guesses a sequence's next tokens from where its last few tokens stood before."""

from array import array

# Matches to look for, longest first. A short one is often chance, so it earns only a short draft.
_MATCH_LENGTHS = (8, 5, 3)


def draft(tokens: "array[int]", most: int) -> "array[int]":
    """Up to `most` tokens. Scanning for them costs far less than one token's attention."""
    text, width = tokens.tobytes(), tokens.itemsize
    for length in _MATCH_LENGTHS:
        tail = text[-length * width :]
        found = text.rfind(tail, 0, len(text) - width)
        while found > 0 and found % width:  # bytes that straddle tokens
            found = text.rfind(tail, 0, found + len(tail) - 1)
        if found >= 0:
            start = found // width + length
            count = most if length == _MATCH_LENGTHS[0] else min(most, length - 1)
            # A match close behind means a cycle, which goes on past the sequence's end.
            return (tokens[start : start + count] * count)[:count]
    return tokens[:0]
