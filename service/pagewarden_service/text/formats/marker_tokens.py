"""The markers of a model's formats, as a grammar names them and as a parser reads them."""

import json
from collections.abc import Mapping

_FIRST_SIGN = 0xD801  # halves of surrogate pairs, which decoded text never holds

Phrase = tuple[str, ...]  # markers and plain text, in turn


class MarkerTokens:
    """A marker is its token, and text that spells it is text. One that has no token is text too."""

    def __init__(self, ids: Mapping[str, int], hidden: Mapping[int, str]) -> None:
        """`hidden` has the control tokens, which text leaves out."""
        self.ids = ids
        self.signs = {token: chr(_FIRST_SIGN + rank) for rank, token in enumerate(ids.values())}
        self._shown = {
            ord(self.signs[token]): "" if token in hidden else spelling
            for spelling, token in ids.items()
        }

    def lark(self, *phrase: str) -> str:
        return " ".join(
            f"<[{self.ids[part]}]>" if part in self.ids else json.dumps(part) for part in phrase
        )

    def read(self, *phrase: str) -> str:
        """What a parser sees of it, in which each token of a marker is one character."""
        return "".join(self.signs[self.ids[part]] if part in self.ids else part for part in phrase)

    def reveal(self, text: str) -> str:
        """Makes a marker that marks nothing where it stands into what it would be in any text."""
        return text if text.isascii() else text.translate(self._shown)
