"""The tenants and their keys, from both files, and who is calling now."""

from contextvars import ContextVar
from pathlib import Path
from typing import NamedTuple

import structlog

from pagewarden_engine.errors import StartupError
from pagewarden_service.access.keys import Keys
from pagewarden_service.access.keys_file import read_keys_file
from pagewarden_service.access.tenants_file import Tenant, read_tenants_file

log = structlog.get_logger()


class Caller(NamedTuple):
    tenant: str
    is_operator: bool = False


ANYONE = Caller("")  # of a server with no keys
# Of the RPC that this task serves.
current_caller: ContextVar[Caller] = ContextVar("caller", default=ANYONE)


class Directory:
    def __init__(self, keys_file: Path | None, tenants_file: Path | None) -> None:
        """Raises StartupError."""
        self._keys, self._is_open = Keys(), not (keys_file or tenants_file)
        if keys_file:
            read_keys_file(keys_file, self._keys)
        listed = read_tenants_file(tenants_file, self._keys) if tenants_file else {}
        if not (self._is_open or self._keys.tenants):
            file = (
                f"--tenants-file {tenants_file}" if tenants_file else f"--api-keys-file {keys_file}"
            )
            raise StartupError(f"{file} has no keys.")
        with_keys = dict.fromkeys(self._keys.tenants.values(), Tenant())
        if keyless := sorted(listed.keys() - with_keys.keys()):  # perhaps misspelt
            log.warning("tenants_without_keys", tenants=keyless[:16])
        self._tenants = with_keys | listed
        self.terms = {name: self._tenants[name].terms for name in sorted(self._tenants)}

    def caller(self, authorization: str) -> Caller | None:
        if self._is_open:
            return ANYONE
        tenant = self._keys.tenant(authorization)
        return None if tenant is None else Caller(tenant, self._tenants[tenant].is_operator)
