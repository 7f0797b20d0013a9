"""Reads --tenants-file. No message quotes a value, which may be a key."""

import re
import tomllib
from pathlib import Path
from typing import Any, NamedTuple

from pagewarden_engine.api import Terms
from pagewarden_engine.errors import StartupError
from pagewarden_service.access.files import read_file
from pagewarden_service.access.keys import (
    HASH_PREFIX,
    KEY,
    TENANT,
    Keys,
    is_easy_to_guess,
    is_hash,
    warn_of_doubt,
)

_WHOLE, _ANY = (int,), (int, float)
_RANGES: dict[str, tuple[tuple[type, ...], float, float]] = {
    "weight": (_ANY, 0.01, 1000),
    "max_share": (_ANY, 0.0001, 1),
    "max_queue": (_WHOLE, 0, 65_536),
    "max_running": (_WHOLE, 1, 65_536),
    "max_priority": (_WHOLE, -(2**31), 2**31 - 1),
}
_SETTINGS = ("keys", *_RANGES, "operator")
_WORD = re.compile(r"[A-Za-z_-]{1,15}")  # too short for a key that is not warned of


class Tenant(NamedTuple):
    terms: Terms = Terms()
    is_operator: bool = False


def read_tenants_file(path: Path, keys: Keys) -> dict[str, Tenant]:
    """Adds to `keys`. Raises StartupError."""
    where = f"--tenants-file {path}"
    try:
        document = tomllib.loads(read_file("--tenants-file", path))
    except (ValueError, RecursionError) as error:
        raise StartupError(f"{where} is not valid TOML: {error}.") from None
    tables = document.pop("tenants", None)
    if document or not tables or not isinstance(tables, dict):
        raise StartupError(f"{where} must hold tables such as [tenants.search], and nothing else.")
    for number, (name, table) in enumerate(tables.items(), start=1):
        if not (TENANT.fullmatch(name) and isinstance(table, dict)):
            raise StartupError(
                f"{where}: entry {number} under tenants must be a table such as [tenants.search], "
                "named in up to 128 printable ASCII characters with no space."
            )
    return {
        name: _read_tenant(name, table, keys, f"{where}, tenant {name}")
        for name, table in tables.items()
    }


def _read_tenant(name: str, table: dict[str, Any], keys: Keys, where: str) -> Tenant:
    for unknown in (each for each in table if each not in _SETTINGS):
        what = unknown if _WORD.fullmatch(unknown) else "one of its settings"
        hint = " A name with a dot needs quotes." if isinstance(table[unknown], dict) else ""
        raise StartupError(f"{where}: {what} is not one of {', '.join(_SETTINGS)}.{hint}")
    given, is_operator = table.pop("keys", []), table.pop("operator", False)
    if not isinstance(is_operator, bool):
        raise StartupError(f"{where}: operator must be true or false, with no quotes.")
    if not isinstance(given, list):
        raise StartupError(f'{where}: keys must be a list, such as ["{HASH_PREFIX}..."].')
    for number, key in enumerate(given, start=1):
        _add_key(keys, name, key, f"{where}, key {number}")
    for setting, value in table.items():
        kinds, low, high = _RANGES[setting]
        if type(value) not in kinds or not low <= value <= high:
            kind = "a whole number" if kinds is _WHOLE else "a number"
            raise StartupError(f"{where}: {setting} must be {kind} from {low} to {high}.")
    return Tenant(Terms(**table), is_operator)


def _add_key(keys: Keys, tenant: str, key: object, where: str) -> None:
    if not (isinstance(key, str) and KEY.fullmatch(key)):
        raise StartupError(
            f"{where} must be a string of up to 1,024 printable ASCII characters with no space."
        )
    if key.lower().startswith(HASH_PREFIX) and not is_hash(key):
        raise StartupError(f"{where}: a hash is {HASH_PREFIX} and 64 hex digits.")
    keys.add(tenant, key, where)
    if is_easy_to_guess(key):
        warn_of_doubt(where, "it works, and is easy to guess. Make one with `pagewarden key`.")
