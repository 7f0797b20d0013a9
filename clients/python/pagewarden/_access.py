"""How a client proves who it is, and checks who it is talking to."""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from pathlib import Path

import grpc

_MAX_PEM_MIB = 16  # a bundle of every public authority is under 1 MiB
_MAX_KEY_BYTES = 4096  # gRPC allows 8 KiB for all the headers together

borrowed_key: ContextVar[tuple[str, str] | None] = ContextVar("borrowed_key", default=None)


@dataclass(frozen=True, slots=True)
class Tls:
    """Turns TLS on. `ca`, `cert` and `key` are paths of PEM files.

    `ca` holds the authorities to trust, in place of the public ones. `cert` and `key` identify the
    client to a server that asks for mutual TLS. `server_name` is the name that the server's
    certificate must hold, in place of the host in its address.
    """

    ca: str | os.PathLike[str] | None = None
    cert: str | os.PathLike[str] | None = None
    key: str | os.PathLike[str] | None = None
    server_name: str | None = None


def channel_credentials(tls: Tls) -> grpc.ChannelCredentials:
    if (tls.cert is None) != (tls.key is None):
        raise ValueError("A TLS client certificate and its key go together: give both or neither.")
    if tls.server_name is not None and not re.fullmatch(r"[\w.:\[\]-]+", tls.server_name, re.ASCII):
        raise ValueError(f"The TLS server name {tls.server_name!r} is not a host name.")
    credentials = grpc.ssl_channel_credentials(
        root_certificates=_read("CA", tls.ca),
        private_key=_read("key", tls.key),
        certificate_chain=_read("certificate", tls.cert),
    )
    _check_contents(tls)
    return credentials


def authorization(api_key: str) -> tuple[str, str]:
    """The header that carries a key."""
    if len(api_key) > _MAX_KEY_BYTES or not re.fullmatch(r"[!-~]+", api_key):
        raise ValueError(
            f"The API key must be 1 to {_MAX_KEY_BYTES:,} printable ASCII characters, "
            "with no space or line break."
        )
    return "authorization", f"Bearer {api_key}"


@contextmanager
def using_key(api_key: str) -> Iterator[None]:
    """Calls that this thread or task begins in the block send this key, and not their client's.

    It lets a proxy serve many tenants over one connection.
    """
    token = borrowed_key.set(authorization(api_key))
    try:
        yield
    finally:
        borrowed_key.reset(token)


def _read(role: str, path: str | os.PathLike[str] | None) -> bytes | None:
    if path is None:
        return None
    name = os.fsdecode(path)
    if "-----BEGIN" in name:  # the messages below would show a private key
        raise ValueError(f"Give the path of the TLS {role} file, not its contents.")
    try:
        with Path(name).open("rb") as file:
            pem = file.read((_MAX_PEM_MIB << 20) + 1)
    except OSError as error:
        raise ValueError(f"Cannot read the TLS {role} file {name!r}: {error.strerror}.") from None
    if len(pem) > _MAX_PEM_MIB << 20:
        raise ValueError(f"The TLS {role} file {name!r} is over {_MAX_PEM_MIB} MiB.")
    return pem


def _check_contents(tls: Tls) -> None:
    """gRPC accepts any bytes, and then fails every call without saying why."""
    import ssl  # here, so that only TLS pays for it

    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    if tls.ca is not None:
        try:
            context.load_verify_locations(tls.ca)
        except ssl.SSLError:
            raise ValueError(f"The TLS CA file {str(tls.ca)!r} is not a PEM certificate.") from None
    if tls.cert is not None:
        try:
            context.load_cert_chain(tls.cert, tls.key, password="")  # never prompt for one
        except ssl.SSLError:
            raise ValueError(
                f"The TLS files {str(tls.cert)!r} and {str(tls.key)!r} are not a PEM certificate "
                "and its unencrypted key."
            ) from None
