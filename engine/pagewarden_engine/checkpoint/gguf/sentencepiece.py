"""SentencePiece's BPE, which GGUF calls "llama". Its tokens have scores in place of merges.

"gemma4" is the same, but lists its merges.
"""

from dataclasses import replace
from itertools import islice
from typing import Any

from pagewarden_engine.checkpoint.gguf.header import read_list
from pagewarden_engine.checkpoint.gguf.vocabulary import NORMAL, UNKNOWN, USER_DEFINED, Tokens

_SPACE = "▁"
_LONGEST_MERGED = 64  # characters; the work on a token grows as its square
_MOST_MERGES = 1 << 20
_MARK_SPACES = {"type": "Replace", "pattern": {"String": " "}, "content": _SPACE}
_DECODING = [
    {"type": "Replace", "pattern": {"String": _SPACE}, "content": " "},
    {"type": "ByteFallback"},
    {"type": "Fuse"},
]
_STRIP_FIRST_SPACE = {"type": "Strip", "content": " ", "start": 1, "stop": 0}


def with_marked_spaces(tokens: Tokens) -> Tokens:
    """The converter writes Gemma's runs of spaces plainly. Merges must be able to reach them."""
    spellings = [
        each.replace(" ", _SPACE) if not each.strip(" ") else each for each in tokens.spellings
    ]
    return replace(tokens, spellings=spellings)


def describe_sentencepiece(tokens: Tokens, template: str) -> dict[str, Any]:
    """Its parts of tokenizer.json."""
    fields, vocabulary = tokens.fields, tokens.ids_by_spelling(len(tokens.kinds))
    lists_merges = fields.get("model") == "gemma4"
    if fields.text("pre") not in (None, "default", "gemma4" if lists_merges else None):
        raise fields.refusal("pre", 'a SentencePiece tokenizer takes only "default"')
    if fields.flag("normalizer.nfc"):
        raise fields.refusal("normalizer.nfc", "a SentencePiece tokenizer is served without it")
    unknown = tokens.id_of("unknown_token_id")
    if unknown is None and UNKNOWN in tokens.kinds:
        unknown = tokens.kinds.index(UNKNOWN)
    parts: dict[str, Any] = {
        "model": {
            "type": "BPE",
            "vocab": vocabulary,
            "merges": (_listed_merges if lists_merges else _scored_merges)(tokens, vocabulary),
            "unk_token": None if unknown is None else tokens.spellings[unknown],
            "fuse_unk": True,
            "byte_fallback": True,
        }
    }
    scheme = _prefix_scheme(tokens, vocabulary, template)
    if scheme is None:
        prepend = {"type": "Prepend", "prepend": _SPACE}
        parts["normalizer"] = {"type": "Sequence", "normalizers": [prepend, _MARK_SPACES]}
    elif scheme == "never":
        parts["normalizer"] = _MARK_SPACES
    else:
        metaspace = {"type": "Metaspace", "replacement": _SPACE, "split": False}
        parts["pre_tokenizer"] = metaspace | {"prepend_scheme": scheme}
    steps = _DECODING if scheme == "never" else [*_DECODING, _STRIP_FIRST_SPACE]
    return parts | {"decoder": {"type": "Sequence", "decoders": steps}}


def _prefix_scheme(tokens: Tokens, vocabulary: dict[str, int], template: str) -> str | None:
    """Where a space goes before text. None is SentencePiece's way: before every piece of it."""
    if tokens.fields.flag("add_space_prefix") is False:
        return "never"
    key = "metaspace.prepend_scheme"
    if (scheme := tokens.fields.text(key)) not in (None, "never", "first", "always"):
        raise tokens.fields.refusal(key, "must be never, first or always")
    # Older files lack the key. Mistral's templates write the space after a marker themselves.
    if scheme is None and ("[INST]" in vocabulary or "' [INST]" in template):
        return "first"
    return scheme


def _listed_merges(tokens: Tokens, vocabulary: dict[str, int]) -> list[str]:
    merges, merged = tokens.merges()
    tokens.check_merged(merged, vocabulary)
    return merges


def _scored_merges(tokens: Tokens, vocabulary: dict[str, int]) -> list[tuple[str, str]]:
    """Every way to make each token of two others, the best score first."""
    scores = read_list(tokens.fields, "scores", float, len(tokens.kinds))
    normal = [token for token, kind in enumerate(tokens.kinds) if kind == NORMAL]
    runs = [token for spelling, token in vocabulary.items() if not spelling.strip(_SPACE)]
    ranks = {token: -scores[token] for token in normal}
    if len(set(ranks.values())) == 1:
        # Converted without tokenizer.model. Ids follow the scores, but runs of spaces come last.
        ranks = {token: token for token in normal} | dict.fromkeys(runs, len(scores))
    ranks |= {token: float("-inf") for token in runs if tokens.kinds[token] == USER_DEFINED}

    # Of equal scores SentencePiece takes the leftmost pair, so a token grows while it can.
    found = (
        (rank, -cut, cut - len(spelling), spelling[:cut], spelling[cut:])
        for token, rank in ranks.items()
        if len(spelling := tokens.spellings[token]) <= _LONGEST_MERGED
        for cut in range(1, len(spelling))
        if spelling[:cut] in vocabulary and spelling[cut:] in vocabulary
    )
    if len(merges := list(islice(found, _MOST_MERGES + 1))) > _MOST_MERGES:
        raise tokens.fields.refusal("tokens", f"they merge in more than {_MOST_MERGES} ways")
    merges.sort()
    return [merge[3:] for merge in merges]
