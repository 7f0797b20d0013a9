"""Reads a checkpoint's tokenizer, its named tokens and its chat template."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tokenizers import AddedToken, Tokenizer

from pagewarden_engine.checkpoint.json_files import read_json
from pagewarden_engine.errors import StartupError
from pagewarden_service.text.tokenizer_classes import apply_class

_TOKEN_FLAGS = ("single_word", "lstrip", "rstrip", "normalized", "special")


@dataclass(frozen=True)
class TemplateSource:
    text: str
    path: Path


@dataclass(frozen=True)
class TokenizerFiles:
    path: Path
    tokenizer: Tokenizer
    named_tokens: dict[str, str]  # such as {"bos_token": "<s>"}
    eos_ids: frozenset[int]
    template: TemplateSource | None


def read_tokenizer_files(folder: Path) -> TokenizerFiles:
    path = folder / "tokenizer.json"
    config_path = folder / "tokenizer_config.json"
    tokenizer = _read_tokenizer(path)
    config = _read_if_present(config_path)
    token_map = _read_if_present(folder / "special_tokens_map.json")

    # The map is the older file: it has the last word only beside a config of its own age.
    declared = token_map | config if "added_tokens_decoder" in config else config | token_map
    named_tokens = _named_tokens(declared)
    try:
        _add_declared_tokens(tokenizer, declared, named_tokens)
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise StartupError(f"{config_path} has a malformed list of added tokens") from error
    apply_class(tokenizer, config, str(_read_if_present(folder / "config.json").get("model_type")))

    eos_tokens = {_spelling(source.get("eos_token")) for source in (config, token_map)}
    eos_ids = {tokenizer.token_to_id(token) for token in eos_tokens if token}
    return TokenizerFiles(
        path=path,
        tokenizer=tokenizer,
        named_tokens=named_tokens,
        eos_ids=frozenset(token_id for token_id in eos_ids if token_id is not None),
        template=_read_template(config_path, config),
    )


def _read_if_present(path: Path) -> dict[str, Any]:
    return read_json(path) if path.exists() else {}


def _read_tokenizer(path: Path) -> Tokenizer:
    if not path.exists():
        raise StartupError(
            f"{path} is missing. Copy or download the whole checkpoint, or convert another form of "
            "tokenizer, such as tokenizer.model, by saving it with transformers."
        )
    # Settings left over from training would cut, pad or randomize a prompt without a word.
    spec: dict[str, Any] = read_json(path) | {"truncation": None, "padding": None}
    if isinstance(spec.get("model"), dict) and spec["model"].get("dropout"):
        spec["model"]["dropout"] = None
    try:
        tokenizer: Tokenizer = Tokenizer.from_str(json.dumps(spec))
    except Exception as error:  # The library raises no narrower class.
        raise StartupError(f"{path} is not a valid tokenizer: {str(error)!r:.200}") from error
    if tokenizer.get_vocab_size() == 0:
        raise StartupError(f"{path} has an empty vocabulary")
    return tokenizer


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


def _read_template(config_path: Path, config: dict[str, Any]) -> TemplateSource | None:
    path = config_path.with_name("chat_template.jinja")
    if path.exists():
        try:
            return TemplateSource(path.read_text(encoding="utf-8-sig"), path)
        except (OSError, UnicodeDecodeError) as error:
            raise StartupError(f"{path} cannot be read as UTF-8 text") from error

    template = config.get("chat_template")
    if isinstance(template, list) and all(isinstance(entry, dict) for entry in template):
        template = next((e.get("template") for e in template if e.get("name") == "default"), None)
    elif isinstance(template, dict):
        template = template.get("default")
    if template is not None and not isinstance(template, str):
        raise StartupError(f"{config_path}: chat_template is neither a string nor a named list")
    return TemplateSource(template, config_path) if template else None
