"""Reads the files that describe a folder's tokenizer and chat template."""

from pathlib import Path
from typing import Any

from pagewarden_engine.checkpoint.interface import TemplateSource, TokenizerSource
from pagewarden_engine.checkpoint.json_files import read_json, read_json_text
from pagewarden_engine.errors import StartupError

TOOL_TEMPLATE_FILE = "additional_chat_templates/tool_use.jinja"


def read_tokenizer_files(folder: Path) -> TokenizerSource:
    path, config_path = folder / "tokenizer.json", folder / "tokenizer_config.json"
    if not path.exists():
        raise StartupError(
            f"{path} is missing. Copy or download the whole checkpoint, or convert another form of "
            "tokenizer, such as tokenizer.model, by saving it with transformers."
        )
    config = _read_if_present(config_path)
    return TokenizerSource(
        spec=read_json_text(path),
        origin=str(path),
        settings=config,
        settings_origin=str(config_path),
        token_map=_read_if_present(folder / "special_tokens_map.json"),
        template=_read_template(config_path, config),
    )


def _read_if_present(path: Path) -> dict[str, Any]:
    return read_json(path) if path.exists() else {}


def _read_template(config_path: Path, config: dict[str, Any]) -> TemplateSource | None:
    path = config_path.with_name("chat_template.jinja")
    if path.exists():
        for_tools = path.parent / TOOL_TEMPLATE_FILE
        return TemplateSource(
            _read_text(path), str(path), _read_text(for_tools) if for_tools.exists() else None
        )

    return _template_in(config_path, config) or _read_legacy_template(config_path.parent)


def _read_text(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8-sig")
    except (OSError, UnicodeDecodeError) as error:
        raise StartupError(f"{path} cannot be read as UTF-8 text") from error


def _read_legacy_template(folder: Path) -> TemplateSource | None:
    path = folder / "chat_template.json"  # as transformers' processors used to save it
    return _template_in(path, _read_if_present(path))


def _template_in(config_path: Path, config: dict[str, Any]) -> TemplateSource | None:
    named = config.get("chat_template")
    if isinstance(named, list) and all(isinstance(entry, dict) for entry in named):
        named = {str(entry.get("name")): entry.get("template") for entry in named}
    elif not isinstance(named, dict):
        named = {"default": named}
    default, for_tools = named.get("default"), named.get("tool_use")
    if not (isinstance(default, str | None) and isinstance(for_tools, str | None)):
        raise StartupError(f"{config_path}: chat_template is neither a string nor a named list")
    return TemplateSource(default, str(config_path), for_tools) if default else None
