"""Decodes one token at a time, to the same text as the tokenizer's one-shot decode.

The library's DecodeStream decodes all of its pending tokens again at each step. The two common
kinds of decoder need only a table and a few bytes of state.
"""

import json
import re
from codecs import utf_8_decode
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, Protocol

from tokenizers import Tokenizer

from pagewarden_engine.errors import StartupError

# What each id adds: text, bytes that need their neighbours, or "" if decoding skips it.
_Pieces = list[str | bytes]

_REPLACEMENT = "\ufffd"
_MAX_INCOMPLETE_BYTES = 3
_PROMPT_LOOKBACK = 64  # tokens
_BYTE_TOKEN = re.compile("<0x([0-9A-Fa-f]{2})>")

_SENTENCEPIECE_STEPS = [
    {"type": "Replace", "pattern": {"String": "▁"}, "content": " "},
    {"type": "ByteFallback"},
    {"type": "Fuse"},
]
_STRIP_FIRST_SPACE = {"type": "Strip", "content": " ", "start": 1, "stop": 0}


class Detokenizer(Protocol):
    # Text that the last push completed, but that a later token could still turn into U+FFFD.
    # It is returned again once it is final.
    provisional: str

    def push(self, token_id: int) -> str:
        """Returns the text that this token makes final."""

    def flush(self) -> str:
        """Returns the rest, when no token follows."""


def detokenizer_factory(
    tokenizer: Tokenizer, vocab_size: int, origin: str
) -> Callable[[Sequence[int]], Detokenizer]:
    """Returns a function from a prompt's ids to a detokenizer for what follows them."""
    tokens = [tokenizer.id_to_token(token_id) or "" for token_id in range(vocab_size)]
    for token_id, token in tokenizer.get_added_tokens_decoder().items():
        if token.special:
            tokens[token_id] = ""

    decoder = tokenizer.decoder
    steps = _flatten(json.loads(decoder.__getstate__())) if decoder is not None else []
    kinds = [step["type"] for step in steps]
    if kinds == ["ByteLevel"]:
        return partial(_ByteLevel, _byte_level_pieces(tokens))
    if steps in (_SENTENCEPIECE_STEPS, [*_SENTENCEPIECE_STEPS, _STRIP_FIRST_SPACE]):
        return partial(_ByteFallback, _byte_fallback_pieces(tokens), "Strip" in kinds)
    if "ByteLevel" in kinds or "ByteFallback" in kinds:
        raise StartupError(
            f"{origin}: the decoder {' + '.join(kinds)} is not supported; "
            "ByteLevel and SentencePiece's Replace + ByteFallback + Fuse are"
        )
    return partial(_WholeCharacters, tokenizer, tokens)


def _flatten(decoder: dict[str, Any]) -> list[dict[str, Any]]:
    if decoder["type"] != "Sequence":
        return [decoder]
    return [step for inner in decoder["decoders"] for step in _flatten(inner)]


def _byte_level_pieces(tokens: list[str]) -> _Pieces:
    # A visible Latin-1 character stands for its own byte. The other bytes count up from U+0100.
    visible = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
    hidden = sorted(set(range(256)).difference(visible))
    byte_of = {chr(byte): byte for byte in visible}
    byte_of |= {chr(0x100 + rank): byte for rank, byte in enumerate(hidden)}

    def piece(token: str) -> str | bytes:
        try:
            data = bytes([byte_of[char] for char in token])
        except KeyError:  # An added token, written as plain text.
            return token
        try:
            return data.decode()
        except UnicodeDecodeError:
            return data

    return [piece(token) for token in tokens]


def _byte_fallback_pieces(tokens: list[str]) -> _Pieces:
    return [
        bytes.fromhex(byte[1])
        if (byte := _BYTE_TOKEN.fullmatch(token))
        else token.replace("▁", " ")
        for token in tokens
    ]


def _last_bytes(pieces: _Pieces, prompt_ids: Sequence[int]) -> bytes:
    """Enough of the prompt's end to hold an incomplete character."""
    data = b""
    for token_id in reversed(prompt_ids[-_PROMPT_LOOKBACK:]):
        piece = pieces[token_id]
        data = (piece.encode() if isinstance(piece, str) else piece) + data
        if len(data) >= _MAX_INCOMPLETE_BYTES:
            break
    return data


def _incomplete_end(data: bytes) -> bytes:
    return data[utf_8_decode(data, "replace", False)[1] :]


class _ByteLevel:
    """All the tokens' bytes form one string, in which each invalid sequence becomes U+FFFD."""

    __slots__ = ("_incomplete", "_pieces", "_prompt_debris", "provisional")

    def __init__(self, pieces: _Pieces, prompt_ids: Sequence[int]) -> None:
        self.provisional = ""
        self._pieces = pieces
        self._incomplete = _incomplete_end(_last_bytes(pieces, prompt_ids))
        # A character that the prompt began is output if it is completed, and the prompt's if not.
        self._prompt_debris = self._incomplete.decode(errors="replace")

    def push(self, token_id: int) -> str:
        piece = self._pieces[token_id]
        if isinstance(piece, str):
            if not self._incomplete:
                return piece
            piece = piece.encode()
        return self._decode(self._incomplete + piece, final=False)

    def flush(self) -> str:
        return self._decode(self._incomplete, final=True)

    def _decode(self, data: bytes, final: bool) -> str:
        text, used = utf_8_decode(data, "replace", final)
        self._incomplete = data[used:]
        if text and self._prompt_debris:
            text, self._prompt_debris = text.removeprefix(self._prompt_debris), ""
        return text


class _ByteFallback:
    """A run of byte tokens is decoded as a whole: one bad byte turns every byte into U+FFFD.

    So the characters of a run are provisional until it ends.
    """

    __slots__ = ("_broken", "_incomplete", "_pieces", "_run", "_run_bytes", "_strip", "provisional")

    def __init__(
        self, pieces: _Pieces, strips_first_space: bool, prompt_ids: Sequence[int]
    ) -> None:
        last_bytes = _last_bytes(pieces, prompt_ids)
        self.provisional = ""
        self._pieces = pieces
        self._strip = strips_first_space and not last_bytes and len(prompt_ids) <= _PROMPT_LOOKBACK
        self._incomplete = _incomplete_end(last_bytes)
        self._run: list[str] = []
        self._run_bytes = 0  # Not yet returned, and not counting the prompt's.
        self._broken = False

    def push(self, token_id: int) -> str:
        piece = self._pieces[token_id]
        self.provisional = ""
        if isinstance(piece, bytes):
            return self._push_byte(piece)
        if not piece:  # A skipped token does not end a run.
            return ""
        if self._strip:
            piece = self._first_text(piece)
        if self._run_bytes or self._incomplete or self._broken:
            return self.flush() + piece
        return piece

    def flush(self) -> str:
        text = _REPLACEMENT * self._run_bytes if self._incomplete else "".join(self._run)
        self._run.clear()
        self._run_bytes, self._incomplete, self._broken, self.provisional = 0, b"", False, ""
        return text

    def _push_byte(self, byte: bytes) -> str:
        if self._broken:
            return _REPLACEMENT
        self._run_bytes += 1
        self._incomplete += byte
        try:
            char, used = utf_8_decode(self._incomplete, "strict", False)
        except UnicodeDecodeError:
            text = self.flush()
            self._broken, self._strip = True, False
            return text
        if used:
            self._incomplete = b""
            self.provisional = self._first_text(char) if self._strip else char
            self._run.append(self.provisional)
        return ""

    def _first_text(self, text: str) -> str:
        self._strip = False
        # After a byte that is left incomplete, the text starts with U+FFFD instead.
        return text if self._incomplete else text.removeprefix(" ")


class _WholeCharacters:
    """For decoders that know no bytes, where a token's text depends on the one before at most."""

    __slots__ = ("_previous", "_tokenizer", "_tokens", "provisional")

    def __init__(self, tokenizer: Tokenizer, tokens: list[str], prompt_ids: Sequence[int]) -> None:
        self.provisional = ""
        self._tokenizer = tokenizer
        self._tokens = tokens
        self._previous = [i for i in prompt_ids[-_PROMPT_LOOKBACK:] if tokens[i]][-1:]

    def push(self, token_id: int) -> str:
        if not self._tokens[token_id]:
            return ""
        before: str = self._tokenizer.decode(self._previous)
        after: str = self._tokenizer.decode([*self._previous, token_id])
        self._previous = [token_id]
        return after[len(before) :]

    def flush(self) -> str:
        return ""
