"""Byte-level BPE, which GGUF calls "gpt2". A file only names how its text is cut into words."""

from dataclasses import dataclass
from typing import Any

from pagewarden_engine.checkpoint.gguf.vocabulary import ADDED, UNUSED, Tokens

_BYTES = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True, "use_regex": False}
_GPT2_WORDS = _BYTES | {"use_regex": True}
_DIGITS = {"type": "Digits", "individual_digits": True}

_LEAD = r"[^\r\n\p{L}\p{N}]?"
_CONTRACTION = "(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_WORD = rf"{_CONTRACTION}|{_LEAD}\p{{L}}+"
_MARKED_WORD = rf"{_CONTRACTION}|{_LEAD}[\p{{L}}\p{{M}}]+"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_CASED_WORD = f"{_LEAD}{_UPPER}*{_LOWER}+|{_LEAD}{_UPPER}+{_LOWER}*"


def _split(
    word: str, number: str, after_punctuation: str = r"\r\n", letters: str = r"\p{L}"
) -> tuple[object, ...]:
    punctuation = rf" ?[^\s{letters}\p{{N}}]+[{after_punctuation}]*"
    pattern = {"Regex": rf"{word}|{number}|{punctuation}|\s*[\r\n]+|\s+(?!\S)|\s+"}
    return {"type": "Split", "pattern": pattern, "behavior": "Isolated", "invert": False}, _BYTES


@dataclass(frozen=True, slots=True)
class _PreTokenizer:
    steps: tuple[object, ...]
    whole_words: bool = False  # a word that is a token is taken as it is, whatever the merges say
    adds_bos: bool = False  # where the file does not say
    nfc: bool = False


_THREE_DIGITS = _split(_WORD, r"\p{N}{1,3}")
_LLAMA3 = _PreTokenizer(_THREE_DIGITS, whole_words=True, adds_bos=True)
_QWEN2 = _PreTokenizer(_split(_WORD, r"\p{N}"), nfc=True)
_TEKKEN = _PreTokenizer(_split(_CASED_WORD, r"\p{N}", r"\r\n/"), whole_words=True, adds_bos=True)
_QWEN35 = _PreTokenizer(_split(_MARKED_WORD, r"\p{N}", letters=r"\p{L}\p{M}"), nfc=True)
_O200K = _PreTokenizer(
    _split(f"(?:{_CASED_WORD}){_CONTRACTION}?", r"\p{N}{1,3}", r"\r\n/"), whole_words=True
)
_STARCODER = _PreTokenizer((_DIGITS, _GPT2_WORDS))
_GPT2 = _PreTokenizer((_GPT2_WORDS,))
_PRE_TOKENIZERS = {
    "llama-bpe": _LLAMA3,
    "llama3": _LLAMA3,
    "llama-v3": _LLAMA3,
    "smaug-bpe": _PreTokenizer(_THREE_DIGITS, whole_words=True),  # SmolLM3
    "dbrx": _PreTokenizer(_THREE_DIGITS),  # Granite 4, Phi-4
    "qwen2": _QWEN2,
    "deepseek-r1-qwen": _QWEN2,
    "qwen35": _QWEN35,
    "gpt-4o": _O200K,  # gpt-oss, Phi-4-mini
    "tekken": _TEKKEN,
    "smollm": _STARCODER,
    "refact": _STARCODER,
    "gpt-2": _GPT2,
}
# The converter tells tokenizers apart by one sample text, which Granite 3's cuts as Refact's does.
_MISNAMED = {("granite", "refact"): _GPT2}


def describe_byte_level(tokens: Tokens, architecture: str) -> tuple[dict[str, Any], bool]:
    """Its parts of tokenizer.json, and whether it adds BOS by default."""
    fields, name = tokens.fields, tokens.fields.text("pre") or ""
    if (pre := _MISNAMED.get((architecture, name), _PRE_TOKENIZERS.get(name))) is None:
        raise fields.refusal("pre", f"only these are supported: {', '.join(_PRE_TOKENIZERS)}")
    if fields.flag("add_space_prefix"):
        raise fields.refusal("add_space_prefix", "a byte-level tokenizer adds none")
    merges, merged = tokens.merges()

    # As in tokenizer.json, the added tokens at the end are not the model's own, so that they can
    # be plain text. The library numbers those by counting, which a hole would upset.
    spellings, kinds, end = tokens.spellings, tokens.kinds, len(tokens.kinds)
    while end and kinds[end - 1] == UNUSED:
        end -= 1
    if UNUSED not in kinds[:end]:
        while end and kinds[end - 1] in ADDED and spellings[end - 1] not in merged:
            end -= 1
    vocabulary = tokens.ids_by_spelling(end)
    tokens.check_merged(merged, vocabulary)

    model = {"type": "BPE", "vocab": vocabulary, "merges": merges}
    return {
        "normalizer": {"type": "NFC"} if pre.nfc or fields.flag("normalizer.nfc") else None,
        "pre_tokenizer": {"type": "Sequence", "pretokenizers": pre.steps},
        "model": model | {"ignore_merges": pre.whole_words},
        "decoder": _BYTES,
    }, pre.adds_bos
