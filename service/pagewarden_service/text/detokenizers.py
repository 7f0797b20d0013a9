"""Turns ids into text, all at once or a token at a time.

The library's DecodeStream does not serve. While its text ends in U+FFFD it sends nothing and
decodes all that waits again at each step, it cannot be flushed, and it raises when a bad byte
follows a character that was written in byte tokens.
"""

import functools
import json
import re
from codecs import utf_8_decode
from collections.abc import Callable, Sequence
from typing import Any, Protocol

from pagewarden_engine.errors import StartupError
from pagewarden_service.text.loading import LoadedTokenizer

_PROMPT_LOOKBACK = 64  # tokens
_BYTE_TOKEN = re.compile("<0x([0-9A-Fa-f]{2})>")

_SENTENCEPIECE_STEPS = [
    {"type": "Replace", "pattern": {"String": "▁"}, "content": " "},
    {"type": "ByteFallback"},
    {"type": "Fuse"},
]
_STRIP_FIRST_SPACE = {"type": "Strip", "content": " ", "start": 1, "stop": 0}

# In a byte-level vocabulary, a visible Latin-1 character stands for its own byte. The other bytes
# count up from U+0100.
_VISIBLE = {*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)}
_BYTE_OF = {chr(byte): byte for byte in _VISIBLE} | {
    chr(0x100 + rank): byte for rank, byte in enumerate(sorted({*range(256)} - _VISIBLE))
}


class Detokenizer(Protocol):
    def push(self, token_id: int) -> str:
        """Returns the characters that this token completes."""

    def flush(self) -> str:
        """Returns the rest, when no token follows."""


class Decoder(Protocol):
    """Leaves control tokens out."""

    def decode(self, ids: Sequence[int]) -> str: ...

    def spell(self, token_id: int) -> bytes: ...

    def start(self, prompt_ids: Sequence[int] | None) -> Detokenizer: ...


def decoder_for(loaded: LoadedTokenizer) -> Decoder:
    decoder = loaded.tokenizer.decoder
    steps = _flatten(json.loads(decoder.__getstate__())) if decoder is not None else []
    kinds = [step["type"] for step in steps]
    if kinds == ["ByteLevel"]:
        return _ByteDecoder(loaded, byte_level=True, dropped=b"")
    if steps in (_SENTENCEPIECE_STEPS, [*_SENTENCEPIECE_STEPS, _STRIP_FIRST_SPACE]):
        return _ByteDecoder(loaded, byte_level=False, dropped=b" " if "Strip" in kinds else b"")
    if "ByteLevel" in kinds or "ByteFallback" in kinds:
        raise StartupError(
            f"{loaded.origin}: the decoder {' + '.join(kinds)} is not supported; "
            "ByteLevel and SentencePiece's Replace + ByteFallback + Fuse are"
        )
    return _CharacterDecoder(loaded)


def _flatten(decoder: dict[str, Any]) -> list[dict[str, Any]]:
    if decoder["type"] != "Sequence":
        return [decoder]
    return [step for inner in decoder["decoders"] for step in _flatten(inner)]


class _ByteDecoder:
    """All the tokens' bytes form one string, in which each invalid sequence becomes U+FFFD."""

    def __init__(self, loaded: LoadedTokenizer, *, byte_level: bool, dropped: bytes) -> None:
        self._loaded = loaded
        self._byte_level = byte_level
        self._dropped = dropped  # from the start of the whole text
        self._bytes_of = functools.cache(self._look_up)

    def decode(self, ids: Sequence[int]) -> str:
        data = b"".join(map(self._bytes_of, ids))
        return data.removeprefix(self._dropped).decode(errors="replace")

    def spell(self, token_id: int) -> bytes:
        return self._bytes_of(token_id)

    def start(self, prompt_ids: Sequence[int] | None) -> Detokenizer:
        if prompt_ids is None:
            return _ByteStream(self._as_a_grammar_reads, b"", b"")
        end = b"".join(map(self._bytes_of, prompt_ids[-_PROMPT_LOOKBACK:]))
        has_text = end or len(prompt_ids) > _PROMPT_LOOKBACK
        return _ByteStream(self._bytes_of, end, b"" if has_text else self._dropped)

    def _as_a_grammar_reads(self, token_id: int) -> bytes:
        # The tokenizer knows an added token as normalized, which may put a space before it.
        added = self._loaded.added.get(token_id)
        return self._look_up(token_id, added.content) if added else self._bytes_of(token_id)

    def _look_up(self, token_id: int, spelling: str = "") -> bytes:
        if token_id in self._loaded.control_tokens:
            return b""
        tokenizer = self._loaded.tokenizer
        token = spelling or tokenizer.id_to_token(token_id) or ""
        if not self._byte_level:
            byte = _BYTE_TOKEN.fullmatch(token)
            return bytes.fromhex(byte[1]) if byte else token.replace("▁", " ").encode()
        try:
            data = bytes([_BYTE_OF[char] for char in token])
            if tokenizer.model.id_to_token(token_id) is None:
                data.decode()  # Only the model's own tokens hold parts of characters.
        except (KeyError, UnicodeDecodeError):  # An added token, written as plain text.
            return token.encode()
        return data


class _ByteStream:
    __slots__ = ("_bytes_of", "_dropped", "_incomplete", "_prompt_debris")

    def __init__(self, bytes_of: Callable[[int], bytes], prompt_end: bytes, dropped: bytes) -> None:
        self._bytes_of = bytes_of
        self._dropped = dropped
        self._incomplete = prompt_end[utf_8_decode(prompt_end, "replace", False)[1] :]
        # A character that the prompt began is output if it is completed, and the prompt's if not.
        self._prompt_debris = self._incomplete.decode(errors="replace")

    def push(self, token_id: int) -> str:
        data = self._bytes_of(token_id)
        if self._dropped and data:
            data, self._dropped = data.removeprefix(self._dropped), b""
        return self._decode(self._incomplete + data, final=False)

    def flush(self) -> str:
        return self._decode(self._incomplete, final=True)

    def _decode(self, data: bytes, final: bool) -> str:
        text, used = utf_8_decode(data, "replace", final)
        self._incomplete = data[used:]
        if text and self._prompt_debris:
            text, self._prompt_debris = text.removeprefix(self._prompt_debris), ""
        return text


class _CharacterDecoder:
    """For decoders that know no bytes, where a token's text depends on the one before at most."""

    def __init__(self, loaded: LoadedTokenizer) -> None:
        self._tokenizer = loaded.tokenizer
        self.skipped = loaded.control_tokens.keys() | loaded.missing_ids

    def decode(self, ids: Sequence[int]) -> str:
        # Only the batch call releases the GIL.
        text: str = self._tokenizer.decode_batch([list(ids)], skip_special_tokens=True)[0]
        return text

    def spell(self, token_id: int) -> bytes:
        """Read after itself, since a text's first token loses its space."""
        return _CharacterStream(self, [token_id]).push(token_id).encode()

    def start(self, prompt_ids: Sequence[int] | None) -> Detokenizer:
        end = [i for i in (prompt_ids or ())[-_PROMPT_LOOKBACK:] if i not in self.skipped]
        return _CharacterStream(self, end[-1:])


class _CharacterStream:
    __slots__ = ("_decoder", "_previous")

    def __init__(self, decoder: _CharacterDecoder, previous: list[int]) -> None:
        self._decoder = decoder
        self._previous = previous

    def push(self, token_id: int) -> str:
        if token_id in self._decoder.skipped:
            return ""
        previous, self._previous = self._previous, [token_id]
        return self._decoder.decode([*previous, token_id])[len(self._decoder.decode(previous)) :]

    def flush(self) -> str:
        return ""
