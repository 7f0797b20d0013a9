"""Builds a checkpoint's tokenizer, with its named and added tokens.

tokenizer.json decides how text is split, and tokenizer_class is not read. The classes of
transformers 5 replace steps of that file, and so give ids that many models were not trained on.
"""

from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

from tokenizers import AddedToken, Tokenizer

from pagewarden_engine.api import TokenizerSource
from pagewarden_engine.errors import StartupError

_TOKEN_FLAGS = ("single_word", "lstrip", "rstrip", "normalized", "special")


@dataclass(frozen=True)
class LoadedTokenizer:
    origin: str
    tokenizer: Tokenizer
    named_tokens: dict[str, str]  # such as {"bos_token": "<s>"}
    eos_ids: frozenset[int]
    added: dict[int, AddedToken]
    control_tokens: dict[int, str]  # the added tokens that are special, which text leaves out
    vocab_size: int  # one more than the highest id
    missing_ids: frozenset[int]


def encode(tokenizer: Tokenizer, text: str, *, add_special_tokens: bool) -> list[int]:
    # Only the batch calls release the GIL. The fast one also skips the offsets.
    [encoding] = tokenizer.encode_batch_fast([text], add_special_tokens=add_special_tokens)
    ids: list[int] = encoding.ids
    return ids


def load_tokenizer(source: TokenizerSource) -> LoadedTokenizer:
    tokenizer = _build_tokenizer(source)
    config, token_map = dict(source.settings), dict(source.token_map)

    # The map is the older file: it has the last word only beside a config of its own age.
    declared = token_map | config if "added_tokens_decoder" in config else config | token_map
    named_tokens = _named_tokens(declared)
    try:
        _add_declared_tokens(tokenizer, declared, named_tokens)
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise StartupError(
            f"{source.settings_origin} has a malformed list of added tokens"
        ) from error
    _match_control_tokens_as_written(tokenizer)
    added = tokenizer.get_added_tokens_decoder()
    vocab_size, missing_ids = _measure(tokenizer, added)
    if vocab_size == 0:
        raise StartupError(f"{source.origin} has an empty vocabulary")

    eos_tokens = {_spelling(each.get("eos_token")) for each in (config, token_map)}
    eos_ids = {tokenizer.token_to_id(token) for token in eos_tokens if token}
    return LoadedTokenizer(
        origin=source.origin,
        tokenizer=tokenizer,
        named_tokens=named_tokens,
        eos_ids=frozenset(token_id for token_id in eos_ids if token_id is not None),
        added=added,
        control_tokens={i: token.content for i, token in added.items() if token.special},
        vocab_size=vocab_size,
        missing_ids=missing_ids,
    )


def _build_tokenizer(source: TokenizerSource) -> Tokenizer:
    try:
        tokenizer: Tokenizer = Tokenizer.from_str(source.spec)
    except Exception as error:  # The library raises no narrower class.
        raise StartupError(
            f"{source.origin} is not a valid tokenizer: {str(error)!r:.200}"
        ) from error
    # Settings left over from training would cut, pad or randomize a prompt without a word.
    tokenizer.no_truncation()
    tokenizer.no_padding()
    if getattr(tokenizer.model, "dropout", None):
        tokenizer.model.dropout = None
    return tokenizer


def _match_control_tokens_as_written(tokenizer: Tokenizer) -> None:
    """Early Llama files normalize </s> to ▁</s>, and so would miss one that follows a word."""
    if (normalizer := tokenizer.normalizer) is not None:
        tokenizer.add_special_tokens(
            [
                AddedToken(t.content, lstrip=t.lstrip, rstrip=t.rstrip, normalized=False)
                for t in tokenizer.get_added_tokens_decoder().values()
                if t.special and t.normalized and normalizer.normalize_str(t.content) != t.content
            ]
        )


def _measure(tokenizer: Tokenizer, added_ids: Collection[int]) -> tuple[int, frozenset[int]]:
    """The vocabulary's size and holes. It is copied only if the model's own part has a hole."""
    first_unchecked = tokenizer.get_vocab_size(with_added_tokens=False)
    known = set(added_ids)
    if None in map(tokenizer.model.id_to_token, range(first_unchecked)):
        first_unchecked, known = 0, set(tokenizer.get_vocab().values())
    size = max(first_unchecked, max(known, default=-1) + 1)
    return size, frozenset(range(first_unchecked, size)) - known


def _spelling(token: object) -> str | None:
    """A token is written as a string, or as an object with its flags."""
    content = token.get("content") if isinstance(token, dict) else token
    return content if isinstance(content, str) else None


def _named_tokens(declared: dict[str, Any]) -> dict[str, str]:
    extra = declared.get("extra_special_tokens")
    entries = declared | extra if isinstance(extra, dict) else declared
    return {
        name: spelling
        for name, token in entries.items()
        if name.endswith("_token") and (spelling := _spelling(token))
    }


def _add_declared_tokens(
    tokenizer: Tokenizer, declared: dict[str, Any], named_tokens: dict[str, str]
) -> None:
    """Some checkpoints list tokens, or mark them as special, in the config alone."""
    listed = declared.get("added_tokens_decoder") or {}
    tokens = [
        AddedToken(
            entry["content"], **{flag: entry[flag] for flag in _TOKEN_FLAGS if flag in entry}
        )
        for entry in (listed[token_id] for token_id in sorted(listed, key=int))
    ]
    tokenizer.add_tokens(tokens)

    special: list[str | None] = list(named_tokens.values())
    for key in ("additional_special_tokens", "extra_special_tokens"):
        if isinstance(declared.get(key), list):
            special += map(_spelling, declared[key])
    added = {token.content for token in tokenizer.get_added_tokens_decoder().values()}
    # A name that is not in the vocabulary has no row in the model either.
    tokenizer.add_special_tokens(
        [s for s in special if s and s not in added and tokenizer.token_to_id(s) is not None]
    )
