"""Reads the `tenant key` lines of --api-keys-file. No message quotes a line, which has a key."""

import re
from pathlib import Path

import structlog

from pagewarden_engine.errors import StartupError
from pagewarden_service.access.files import read_file
from pagewarden_service.access.keys import (
    HASH_PREFIX,
    KEY,
    LEAST_KEY_LENGTH,
    TENANT,
    Keys,
    is_easy_to_guess,
    is_hash,
    warn_of_doubt,
)

log = structlog.get_logger()

_KEY_LINE = re.compile(rf"({TENANT.pattern})\s+({KEY.pattern})")
_QUOTED = re.compile(r"""(["'`])(.+)\1""")
_KEY_HEADING = re.compile(r"(api[_-]?)?(key|token|secret)s?", re.IGNORECASE)
# These could be someone's weak key, so they make a heading only after a word for the tenant.
_TENANT_WORD = (
    r"(tenant|name|user|customer|client|account|team|login|id|api|key)s?([_-]?(name|id))?"
)
_HEADING = re.compile(
    rf"{_TENANT_WORD}[:,]? (list|file|table|values?|credentials|passwords?):?", re.IGNORECASE
)


def read_keys_file(path: Path, keys: Keys) -> None:
    """Adds to `keys`. Raises StartupError."""
    lines = enumerate(map(str.strip, read_file("--api-keys-file", path).splitlines()), start=1)
    entries = [(number, line) for number, line in lines if line and not line.startswith("#")]
    for number, line in entries:
        may_be_title = len(entries) > 1 and number == entries[0][0]
        _add(keys, line, f"--api-keys-file {path}, line {number}", may_be_title=may_be_title)


def _add(keys: Keys, line: str, where: str, *, may_be_title: bool) -> None:
    if not (match := _KEY_LINE.fullmatch(line)):
        raise StartupError(
            f"{where}: expected a tenant of up to 128 characters and a key of up to "
            "1,024, in printable ASCII, with spaces only between them. Begin a title with #."
        )
    tenant, key = (_unquote(word) for word in match.groups())
    if _KEY_HEADING.fullmatch(key):
        raise StartupError(f"{where} looks like a heading. Begin it with #, or remove it.")
    if may_be_title and _HEADING.fullmatch(f"{tenant} {key}"):
        detail = f"{where} looks like a heading, and gives no key. Begin it with #."
        log.warning("doubtful_key", detail=detail)
        return
    keys.add(tenant, key, where)
    if not is_hash(key):
        keys.add(tenant, match[2], where)  # some callers have been given it with its quotes
        if doubt := _doubt(key, match[2]):
            warn_of_doubt(where, doubt)


def _unquote(word: str) -> str:
    return match[2] if (match := _QUOTED.fullmatch(word)) else word


def _doubt(key: str, as_written: str) -> str | None:
    """Why this may not be the key that was meant. It works all the same."""
    if key.lower().startswith(HASH_PREFIX):
        return f"it is taken as a key, since a hash is {HASH_PREFIX} and 64 hex digits."
    if is_easy_to_guess(key):
        return (
            "its second word is a working key, and easy to guess. If the line is a title, begin "
            f"it with #. If not, use {LEAST_KEY_LENGTH} or more random letters and digits."
        )
    if key != as_written:
        return "its key works both with and without the quotes around it. Remove them."
    if key[0] in "\"'`<([" or key[-1] in "\"'`>)],;":
        return "the punctuation at its key's edge is part of the key."
    return None
