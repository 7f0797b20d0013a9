"""Tokens and their log-probabilities, in OpenAI's two forms."""

from collections.abc import Iterable, Sequence
from typing import Any

from pagewarden import AsyncClient, GenerateResponse
from pagewarden.v1.inference_pb2 import TokenLogprobs, TopLogprob

_IMPOSSIBLE = -9999.0  # OpenAI's word for it, since JSON has no infinity
_IDS_A_CALL = 2**14


class Spellings(dict[int, bytes]):
    """The bytes of the tokens that one request has met. The server sends only their ids."""

    async def learn(self, client: AsyncClient, messages: Iterable[GenerateResponse]) -> None:
        entries = (e for message in messages for e in (*message.prompt_logprobs, *message.logprobs))
        ids = {token for e in entries for token in (e.token_id, *(t.token_id for t in e.top))}
        await self.learn_ids(client, ids)

    async def learn_ids(self, client: AsyncClient, ids: Iterable[int]) -> None:
        new = [token for token in ids if token not in self]
        for start in range(0, len(new), _IDS_A_CALL):
            some = new[start : start + _IDS_A_CALL]
            self.update(zip(some, await client.spell(some), strict=True))

    def text(self, token_id: int) -> str:
        try:
            return self[token_id].decode()
        except UnicodeDecodeError:  # part of a character, which OpenAI writes so
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in self[token_id])

    def as_objects(self, entries: Iterable[TokenLogprobs]) -> list[dict[str, Any]]:
        """For chats and responses."""
        return [
            self._object(entry) | {"top_logprobs": [self._object(top) for top in entry.top]}
            for entry in entries
        ]

    def as_columns(self, entries: Sequence[TokenLogprobs]) -> dict[str, list[Any]]:
        """For completions, where the token itself is always among the alternatives."""
        return {
            "tokens": [self.text(entry.token_id) for entry in entries],
            "token_logprobs": [max(entry.logprob, _IMPOSSIBLE) for entry in entries],
            "top_logprobs": [self._alternatives(entry) for entry in entries],
        }

    def _object(self, entry: TokenLogprobs | TopLogprob) -> dict[str, Any]:
        return {
            "token": self.text(entry.token_id),
            "logprob": max(entry.logprob, _IMPOSSIBLE),
            "bytes": list(self[entry.token_id]),
        }

    def _alternatives(self, entry: TokenLogprobs) -> dict[str, float]:
        found: dict[str, float] = {}
        candidates: list[TokenLogprobs | TopLogprob] = [*entry.top, entry]
        for each in candidates:  # of two with one spelling, the likelier stays
            found.setdefault(self.text(each.token_id), max(each.logprob, _IMPOSSIBLE))
        return found
