"""Who may call: API keys and their tenants."""

import hashlib
import hmac
import re
from contextvars import ContextVar
from pathlib import Path

import structlog

from pagewarden_engine.errors import StartupError

log = structlog.get_logger()

# The tenant of the RPC that this task serves. Without keys, everyone is the tenant "".
current_tenant: ContextVar[str] = ContextVar("tenant", default="")

_MAX_FILE_BYTES = 2**20
_KEY_LINE = re.compile(r"([!-~]{1,128})\s+([!-~]{1,1024})")
_QUOTED = re.compile(r"""(["'`])(.+)\1""")
_KEY_HEADING = re.compile(r"(api[_-]?)?(key|token|secret)s?", re.IGNORECASE)
# These could be someone's weak key, so they make a heading only after a word for the tenant.
_TENANT_WORD = (
    r"(tenant|name|user|customer|client|account|team|login|id|api|key)s?([_-]?(name|id))?"
)
_HEADING = re.compile(
    rf"{_TENANT_WORD}[:,]? (list|file|table|values?|credentials|passwords?):?", re.IGNORECASE
)
_WORDS_OR_DATE = re.compile(
    r"[^A-Za-z0-9]*([A-Za-z][a-z]*([^A-Za-z0-9]+|$))+|\d{4}-\d\d-\d\d[T_].*"
)
_LEAST_KEY_LENGTH, _LEAST_DISTINCT = 16, 6


class ApiKeys:
    def __init__(self, path: Path) -> None:
        """Reads `tenant key` lines. No error or warning quotes a line, which would log a key."""
        self._tenants: dict[bytes, str] = {}  # by the key's digest
        lines = enumerate(map(str.strip, read_file("--api-keys-file", path).splitlines()), start=1)
        entries = [(number, line) for number, line in lines if line and not line.startswith("#")]
        if not entries:
            raise StartupError(f"--api-keys-file {path} has no keys.")
        for number, line in entries:
            may_be_title = len(entries) > 1 and number == entries[0][0]
            self._add(line, f"--api-keys-file {path}, line {number}", may_be_title=may_be_title)

    def _add(self, line: str, where: str, *, may_be_title: bool) -> None:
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
        for spelling in {key, match[2]}:  # some callers have been given it with its quotes
            if self._tenants.setdefault(_digest(spelling), tenant) != tenant:
                raise StartupError(f"{where}: this key already belongs to another tenant.")
        if doubt := _doubt(key, match[2]):
            log.warning("doubtful_key", detail=f"{where}: {doubt}", always=True)

    def tenant(self, authorization: str) -> str | None:
        """Takes the same time whichever key matches, and however nearly."""
        scheme, _, key = authorization.partition(" ")
        given, found = _digest(key.strip()), None
        for digest, tenant in self._tenants.items():
            if hmac.compare_digest(digest, given):
                found = tenant
        return found if scheme.lower() == "bearer" else None


def _unquote(word: str) -> str:
    return match[2] if (match := _QUOTED.fullmatch(word)) else word


def _doubt(key: str, as_written: str) -> str | None:
    """Why this may not be the key that was meant. It works all the same."""
    is_plain = len(set(key)) < _LEAST_DISTINCT or _WORDS_OR_DATE.fullmatch(key)
    if len(key) < _LEAST_KEY_LENGTH or is_plain:
        return (
            "its second word is a working key, and easy to guess. If the line is a title, begin "
            f"it with #. If not, use {_LEAST_KEY_LENGTH} or more random letters and digits."
        )
    if key != as_written:
        return "its key works both with and without the quotes around it. Remove them."
    if key[0] in "\"'`<([" or key[-1] in "\"'`>)],;":
        return "the punctuation at its key's edge is part of the key."
    return None


def read_file(flag: str, path: Path) -> str:
    try:
        with path.open("rb") as file:
            data = file.read(_MAX_FILE_BYTES + 1)
    except OSError as error:
        raise StartupError(f"{flag} {path}: {error.strerror}.") from None
    if len(data) > _MAX_FILE_BYTES:
        raise StartupError(f"{flag} {path} is larger than 1 MiB.")
    # Windows PowerShell's ">" writes UTF-16.
    encoding = "utf-16" if data[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig"
    return data.decode(encoding, "replace")


def _digest(key: str) -> bytes:
    return hashlib.sha256(key.encode(errors="replace")).digest()
