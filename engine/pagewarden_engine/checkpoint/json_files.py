"""Reads a checkpoint's JSON files."""

import json
from pathlib import Path
from typing import Any

from pagewarden_engine.errors import StartupError


def read_json_text(path: Path) -> str:
    """Returns a JSON file unparsed. It may have a BOM and be UTF-8, UTF-16 or UTF-32."""
    try:
        data = path.read_bytes()
        return data.decode(json.detect_encoding(data))
    except FileNotFoundError:
        raise StartupError(f"{path} is missing. Copy or download the whole checkpoint.") from None
    except OSError as error:
        raise StartupError(f"{path} cannot be read: {error.strerror}.") from None
    except UnicodeDecodeError as error:
        raise StartupError(
            f"{path} is not UTF-8 at byte {error.start}. Save it as UTF-8."
        ) from None


def read_json(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(read_json_text(path))
    except json.JSONDecodeError as error:
        raise StartupError(f"{path} is not valid JSON: {error}.") from None
    except (ValueError, RecursionError):
        raise StartupError(f"{path} is nested too deeply or holds too long a number.") from None
    if not isinstance(content, dict):
        raise StartupError(f"{path} must hold a JSON object.")
    return content
