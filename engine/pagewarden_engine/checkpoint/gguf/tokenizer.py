"""Describes a GGUF file's tokenizer as transformers' files would."""

import json
from typing import Any

from pagewarden_engine.checkpoint.fields import Fields
from pagewarden_engine.checkpoint.gguf.byte_level import describe_byte_level
from pagewarden_engine.checkpoint.gguf.sentencepiece import (
    describe_sentencepiece,
    with_marked_spaces,
)
from pagewarden_engine.checkpoint.gguf.vocabulary import (
    PREFIX,
    UNUSED,
    USER_DEFINED,
    Tokens,
    read_tokens,
)
from pagewarden_engine.checkpoint.interface import TemplateSource, TokenizerSource

_MODELS = ("llama", "gemma4", "gpt2")
_NAMED = {"bos": "bos", "eos": "eos", "unk": "unknown", "pad": "padding"}
_UNSUPPORTED = (
    "precompiled_charsmap",
    "remove_extra_whitespaces",
    "normalizer.lowercase",
    "normalizer.strip_accents",
)
_MATCHED_AS_WRITTEN = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
# A file cannot say that Phi-3's added tokens swallow the spaces after them, all but these.
_PHI3_KEEPING_SPACES = ("<unk>", "<s>", "<|endoftext|>")
# Gemma 4's are special, but the converter says otherwise so that llama.cpp will print them.
_ALWAYS_SPECIAL = (
    *("<|channel>", "<channel|>", "<|tool_call>", "<tool_call|>", '<|"|>'),
    *("<|tool_response>", "<tool_response|>"),
)


def read_tokenizer(metadata: Fields) -> TokenizerSource:
    fields = metadata.under(PREFIX)
    if fields.text("model") not in _MODELS:
        raise fields.refusal("model", f"only these are supported: {', '.join(_MODELS)}")
    for name in _UNSUPPORTED:
        if fields.get(name):
            raise fields.refusal(name, "tokenizers that rewrite their text so are not supported")

    template = metadata.text("tokenizer.chat_template") or ""
    for_tools = metadata.text("tokenizer.chat_template.tool_use")
    tokens, architecture = read_tokens(metadata), metadata.text("general.architecture") or ""
    if fields.get("model") == "gpt2":
        spec, adds_bos = describe_byte_level(tokens, architecture)
    else:
        tokens = with_marked_spaces(tokens)
        spec, adds_bos = describe_sentencepiece(tokens, template), True
    spec["added_tokens"] = _added_tokens(tokens, spec["model"]["vocab"])
    if (architecture, fields.get("model")) == ("phi3", "llama"):
        for added in spec["added_tokens"]:
            added["rstrip"] = added["content"] not in _PHI3_KEEPING_SPACES

    ids = {name: tokens.id_of(f"{key}_token_id") for name, key in _NAMED.items()}
    named = {
        name: token
        for name, token in ids.items()
        if token is not None and tokens.kinds[token] != UNUSED
    }
    spec["post_processor"] = _post_processor(tokens, named, adds_bos)
    origin = f"the tokenizer in {metadata.path}"
    return TokenizerSource(
        spec=json.dumps(spec, ensure_ascii=False),
        origin=origin,
        settings={f"{name}_token": tokens.spellings[token] for name, token in named.items()},
        settings_origin=origin,
        token_map={},
        template=TemplateSource(template, str(metadata.path), for_tools) if template else None,
    )


def _added_tokens(tokens: Tokens, vocabulary: dict[str, int]) -> list[dict[str, Any]]:
    added: dict[str, dict[str, Any]] = {}
    for token in tokens.added():
        spelling = tokens.spellings[token]
        if spelling in added or vocabulary.get(spelling, token) != token:
            raise tokens.twice(spelling)
        special = tokens.kinds[token] != USER_DEFINED or spelling in _ALWAYS_SPECIAL
        added[spelling] = {"id": token, "content": spelling, "special": special}
    return [each | _MATCHED_AS_WRITTEN for each in added.values()]


def _post_processor(tokens: Tokens, named: dict[str, int], adds_bos: bool) -> dict[str, Any]:
    fields = tokens.fields.over({"add_bos_token": adds_bos})
    added = [name for name in ("bos", "eos") if fields.flag(f"add_{name}_token") and name in named]
    around = {name: [{"SpecialToken": {"id": name, "type_id": 0}}] for name in added}
    first, second = ({"Sequence": {"id": name, "type_id": 0}} for name in "AB")
    single = [*around.get("bos", ()), first, *around.get("eos", ())]
    return {
        "type": "TemplateProcessing",
        "single": single,
        "pair": [*single, second],
        "special_tokens": {
            name: {"id": name, "ids": [named[name]], "tokens": [tokens.spellings[named[name]]]}
            for name in added
        },
    }
