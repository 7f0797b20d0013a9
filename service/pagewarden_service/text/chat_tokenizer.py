"""Tokenizes a rendered chat, in which only an alias gives a marker or a control token."""

import contextlib
import secrets
from collections.abc import Mapping

from tokenizers import AddedToken, Tokenizer

from pagewarden_service.text.loading import LoadedTokenizer, encode

NO_CHARACTER = "\U0010fffe"


def possible_markers(loaded: LoadedTokenizer) -> list[str]:
    """The added tokens, without those that only extend the vocabulary for ordinary text."""

    def is_text(token: AddedToken) -> bool:
        if (
            len(token.content) == 1
            and loaded.tokenizer.model.token_to_id(token.content) is not None
        ):
            return True  # Text has no other way to write that character.
        word = token.content.replace("▁", " ").strip()
        return not token.special and (not word or (word.isalnum() and not word.isupper()))

    return [token.content for token in loaded.added.values() if not is_text(token)]


class ChatTokenizer:
    """Shares the tokenizer's model, which holds the vocabulary, and has its own added tokens."""

    def __init__(self, loaded: LoadedTokenizer, aliases: Mapping[str, str]) -> None:
        source, possible = loaded.tokenizer, set(possible_markers(loaded))
        twin = self._twin = Tokenizer(source.model)
        twin.normalizer, twin.pre_tokenizer = source.normalizer, source.pre_tokenizer
        # New ids start at the model's count of tokens, and must clear those past a hole in it.
        twin.add_tokens([secrets.token_hex() for _ in loaded.missing_ids])

        kept: dict[int, AddedToken] = {}
        self._withheld: dict[int, str] = {}
        for token_id, token in loaded.added.items():
            if token.content in aliases:
                # An alias must match wherever it stands, or the model would read it as text.
                kept[token_id] = AddedToken(
                    aliases[token.content],
                    lstrip=token.lstrip,
                    rstrip=token.rstrip,
                    normalized=False,
                )
            if token.content in aliases or (token.special and token.content in possible):
                if source.model.id_to_token(token_id) is not None:
                    self._withheld[token_id] = token.content
            else:
                kept[token_id] = token
        twin.add_tokens(list(kept.values()))
        self._real_ids = {twin.token_to_id(token.content): i for i, token in kept.items()}

        with contextlib.suppress(Exception):  # A model with no token for the unknown may raise.
            for unknown in source.model.tokenize(NO_CHARACTER):
                self._withheld.pop(unknown.id, None)

    def encode(self, rendered: str) -> list[int]:
        ids = encode(self._twin, rendered, add_special_tokens=False)
        # A marker may be in the model's own vocabulary too, where merges can reach it.
        if reached := self._withheld.keys() & ids:
            pieces = {token_id: self._spell_out(token_id) for token_id in reached}
            ids = [piece for token_id in ids for piece in pieces.get(token_id, (token_id,))]
        return list(map(self._real_ids.get, ids, ids))

    def _spell_out(self, token_id: int) -> list[int]:
        tokenize = self._twin.model.tokenize
        return [piece.id for char in self._withheld[token_id] for piece in tokenize(char)]
