"""Who may call: API keys and their tenants, and TLS."""

import hashlib
import hmac
import re
import ssl
from contextvars import ContextVar
from pathlib import Path

import grpc

from pagewarden_engine.errors import StartupError
from pagewarden_service.settings import Settings

# The tenant of the RPC that this task serves. Without keys, everyone is the tenant "".
current_tenant: ContextVar[str] = ContextVar("tenant", default="")

_MAX_FILE_BYTES = 2**20
_KEY_LINE = re.compile(r"([!-~]{1,128})\s+([!-~]{1,1024})")
_HEADING = re.compile(r"(api[_-]?)?(key|token|secret)s?", re.IGNORECASE)  # must never become a key


class ApiKeys:
    def __init__(self, path: Path) -> None:
        """Reads `tenant key` lines. No error quotes a line, which would log a key."""
        self._tenants: dict[bytes, str] = {}  # by the key's digest
        data = _read("--api-keys-file", path)
        # Windows PowerShell's ">" writes UTF-16.
        encoding = "utf-16" if data[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig"
        for number, line in enumerate(data.decode(encoding, "replace").splitlines(), start=1):
            if not (line := line.strip()) or line.startswith("#"):
                continue
            where = f"--api-keys-file {path}, line {number}"
            if not (match := _KEY_LINE.fullmatch(line)):
                raise StartupError(
                    f"{where}: expected a tenant of up to 128 characters and a key of up to "
                    "1,024, in printable ASCII, with spaces only between them."
                )
            if _HEADING.fullmatch(match[2]):
                raise StartupError(f"{where} looks like a heading. Begin it with #, or remove it.")
            if self._tenants.setdefault(_digest(match[2]), match[1]) != match[1]:
                raise StartupError(f"{where}: this key already belongs to another tenant.")
        if not self._tenants:
            raise StartupError(f"--api-keys-file {path} has no keys.")

    def tenant(self, authorization: str) -> str | None:
        """Takes the same time whichever key matches, and however nearly."""
        scheme, _, key = authorization.partition(" ")
        given, found = _digest(key.strip()), None
        for digest, tenant in self._tenants.items():
            if hmac.compare_digest(digest, given):
                found = tenant
        return found if scheme.lower() == "bearer" else None


def tls_credentials(settings: Settings) -> grpc.ServerCredentials | None:
    """Has the ssl module try the files first, because gRPC would not say which is wrong."""
    if settings.tls_cert is None or settings.tls_key is None:
        return None
    chain = _read_certificates("--tls-cert", settings.tls_cert)
    key = _read("--tls-key", settings.tls_key)
    try:
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        context.load_cert_chain(settings.tls_cert, settings.tls_key, password="")
    except ssl.SSLError:
        raise StartupError(
            f"--tls-key {settings.tls_key} is not the unencrypted PEM key of --tls-cert."
        ) from None
    client_ca = settings.tls_client_ca
    authorities = _read_certificates("--tls-client-ca", client_ca) if client_ca else None
    return grpc.ssl_server_credentials([(key, chain)], authorities, authorities is not None)


def _read_certificates(flag: str, path: Path) -> bytes:
    data = _read(flag, path)
    try:
        ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT).load_verify_locations(path)
    except ssl.SSLError:
        raise StartupError(f"{flag} {path} holds no PEM certificate.") from None
    return data


def _read(flag: str, path: Path) -> bytes:
    try:
        with path.open("rb") as file:
            data = file.read(_MAX_FILE_BYTES + 1)
    except OSError as error:
        raise StartupError(f"{flag} {path}: {error.strerror}.") from None
    if len(data) > _MAX_FILE_BYTES:
        raise StartupError(f"{flag} {path} is larger than 1 MiB.")
    return data


def _digest(key: str) -> bytes:
    return hashlib.sha256(key.encode(errors="replace")).digest()
