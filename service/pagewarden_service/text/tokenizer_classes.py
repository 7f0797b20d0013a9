"""What transformers' tokenizer classes change in the pipeline that tokenizer.json describes."""

import json
from typing import Any

from tokenizers import Regex, Tokenizer, decoders, normalizers, pre_tokenizers

# For these model types, AutoTokenizer ignores the class that the checkpoint names.
_IMPOSED = {
    "mistral": "TokenizersBackend",
    "mixtral": "TokenizersBackend",
    "qwen2": "Qwen2Tokenizer",
}
# For these, it has a class for a checkpoint that names none.
_USUAL = {
    "qwen3": "Qwen2Tokenizer",
    "qwen3_moe": "Qwen2Tokenizer",
    "gemma3": "GemmaTokenizer",
    "gemma3_text": "GemmaTokenizer",
}
_QWEN_WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*"
    r"|\s*[\r\n]+|\s+(?!\S)|\s+"
)


def apply_class(tokenizer: Tokenizer, config: dict[str, Any], model_type: str) -> None:
    """A class that does not suit the kind of vocabulary is a mistake, and changes nothing."""
    name = _IMPOSED.get(model_type) or config.get("tokenizer_class") or _USUAL.get(model_type)
    has_byte_fallback = getattr(tokenizer.model, "byte_fallback", False)
    match str(name).removesuffix("Fast"):
        case "LlamaTokenizer" if has_byte_fallback:
            _apply_llama(tokenizer, config)
        case "GemmaTokenizer" if has_byte_fallback:
            _apply_gemma(tokenizer)
        case "Qwen2Tokenizer" if isinstance(tokenizer.decoder, decoders.ByteLevel):
            _apply_qwen(tokenizer, config)
        case "GPT2Tokenizer":
            _apply_gpt2(tokenizer)


def _piece_decoders() -> list[decoders.Decoder]:
    return [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]


def _apply_llama(tokenizer: Tokenizer, config: dict[str, Any]) -> None:
    """The config says where a space is prepended.

    Older tokenizer.json files prepend one after every control token, whatever the config says.
    """
    steps = _piece_decoders()
    if config.get("add_prefix_space") is False:
        scheme = "never"
    else:
        scheme = "always" if config.get("legacy") else "first"
        steps.append(decoders.Strip(" ", left=1))
    tokenizer.normalizer = None
    tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme=scheme, split=False)
    tokenizer.decoder = decoders.Sequence(steps)


def _apply_gemma(tokenizer: Tokenizer) -> None:
    tokenizer.normalizer = normalizers.Replace(" ", "▁")
    tokenizer.pre_tokenizer = None
    tokenizer.decoder = decoders.Sequence(_piece_decoders())


def _apply_qwen(tokenizer: Tokenizer, config: dict[str, Any]) -> None:
    spaced = bool(config.get("add_prefix_space"))
    tokenizer.normalizer = normalizers.NFC()
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence(
        [
            pre_tokenizers.Split(Regex(_QWEN_WORDS), behavior="isolated"),
            pre_tokenizers.ByteLevel(add_prefix_space=spaced, use_regex=False),
        ]
    )


def _apply_gpt2(tokenizer: Tokenizer) -> None:
    """transformers 5 leaves out a split at digits, as SmolLM2 has.

    That changes how a run of whitespace before a digit is tokenized.
    """
    if isinstance(tokenizer.pre_tokenizer, pre_tokenizers.Sequence):
        steps = json.loads(tokenizer.pre_tokenizer.__getstate__())["pretokenizers"]
        if [step["type"] for step in steps] == ["Digits", "ByteLevel"]:
            tokenizer.pre_tokenizer = tokenizer.pre_tokenizer[1]
