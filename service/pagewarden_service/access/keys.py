"""API keys, held only as digests. No error or warning here quotes one."""

import hashlib
import re

import structlog

from pagewarden_engine.errors import StartupError
from pagewarden_service import limits

log = structlog.get_logger()

TENANT = re.compile(rf"[!-~]{{1,{limits.MAX_TENANT_BYTES}}}")
KEY = re.compile(r"[!-~]{1,1024}")
HASH_PREFIX = "sha256:"
_HASH = re.compile(rf"{HASH_PREFIX}([0-9a-fA-F]{{64}})")
_WORDS_OR_DATE = re.compile(
    r"[^A-Za-z0-9]*([A-Za-z][a-z]*([^A-Za-z0-9]+|$))+|\d{4}-\d\d-\d\d[T_].*"
)
LEAST_KEY_LENGTH, _LEAST_DISTINCT = 16, 6


class Keys:
    def __init__(self) -> None:
        self.tenants: dict[bytes, str] = {}  # by the key's digest

    def add(self, tenant: str, key: str, where: str) -> None:
        """`key` may be a hash, which is then no key itself."""
        digest = bytes.fromhex(match[1]) if (match := _HASH.fullmatch(key)) else _digest(key)
        if digest == _digest(""):  # as a script writes when its variable is unset
            raise StartupError(f"{where}: this is the hash of an empty key.")
        if self.tenants.setdefault(digest, tenant) != tenant:
            raise StartupError(f"{where}: this key already belongs to another tenant.")

    def tenant(self, authorization: str) -> str | None:
        """Only digests are compared, so the time taken says nothing of how near a guess was."""
        scheme, _, key = authorization.partition(" ")
        return self.tenants.get(_digest(key.strip())) if scheme.lower() == "bearer" else None


def is_hash(key: str) -> bool:
    return _HASH.fullmatch(key) is not None


def is_easy_to_guess(key: str) -> bool:
    is_plain = len(set(key)) < _LEAST_DISTINCT or _WORDS_OR_DATE.fullmatch(key)
    return not is_hash(key) and (len(key) < LEAST_KEY_LENGTH or bool(is_plain))


def warn_of_doubt(where: str, doubt: str) -> None:
    log.warning("doubtful_key", detail=f"{where}: {doubt}", always=True)


def _digest(key: str) -> bytes:
    return hashlib.sha256(key.encode(errors="replace")).digest()
