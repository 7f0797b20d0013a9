"""Turns the addresses that a client is given into a gRPC target, and into its replicas."""

import logging
import re
import socket
from collections.abc import Sequence

import grpc

from pagewarden.errors import TransportError

_DNS = "dns:///"
_HOST_PORT = re.compile(r"(?:\[([\w:.%]+)\]|([\w.-]+)):([0-9]{1,5})", re.ASCII)


class Target:
    """One server, a list of replicas, or the replicas behind a `dns:///` name."""

    def __init__(self, address: str | Sequence[str]) -> None:
        self._entries = list(dict.fromkeys([address] if isinstance(address, str) else address))
        if not self._entries:
            raise ValueError("Give at least one address.")
        self._is_name = len(self._entries) == 1 and self._entries[0].startswith(_DNS)
        self.is_fleet = self._is_name or len(self._entries) > 1
        if not self.is_fleet and "," in self._entries[0]:
            raise ValueError("Give several addresses as a list, not as one string with commas.")
        # One server's address goes to gRPC as it is, so it may be a `unix:` path.
        written = [self._entries[0].removeprefix(_DNS)] if self._is_name else self._entries
        self._endpoints = [_split(entry) for entry in written] if self.is_fleet else []

    def server_name(self) -> str | None:
        """The name that every replica's certificate must hold. None leaves it to gRPC."""
        hosts = {host for host, _ in self._endpoints}
        if len(hosts) > 1:
            raise ValueError(
                "gRPC checks every replica's certificate against one name, and these addresses "
                "have several hosts. Give the TLS server name that the certificates share."
            )
        return _bracketed(hosts.pop()) if hosts else None

    def uri(self) -> str:
        """gRPC takes a list only as IP literals of one family, so names are looked up here."""
        if len(self._entries) == 1:
            return self._entries[0]
        found: list[tuple[str, int]] = []
        for host, port in self._endpoints:
            try:
                found += [(ip, port) for ip in _look_up(host)]
            except TransportError as error:
                logging.getLogger("pagewarden").warning("%s It is left out of balancing.", error)
        if not found:
            return self._entries[0]  # calls fail until the names resolve
        if not any(":" in ip for ip, _ in found):
            return "ipv4:" + ",".join(f"{ip}:{port}" for ip, port in found)
        mapped = [(ip if ":" in ip else f"::ffff:{ip}", port) for ip, port in found]
        return "ipv6:" + ",".join(f"[{ip}]:{port}" for ip, port in mapped)

    def replicas(self) -> list[str]:
        """The address of each replica. A `dns:///` name is looked up anew, which blocks."""
        if not self._is_name:
            return self._entries
        ((host, port),) = self._endpoints
        return [f"{_bracketed(ip)}:{port}" for ip in _look_up(host)]


def _split(address: str) -> tuple[str, int]:
    match = _HOST_PORT.fullmatch(address)
    if not match or not 0 < int(match[3]) < 2**16:
        raise ValueError(f"A replica's address must be HOST:PORT, and {address!r} is not.")
    return match[1] or match[2], int(match[3])


def _bracketed(host: str) -> str:
    return f"[{host}]" if ":" in host else host


def _look_up(host: str) -> list[str]:
    try:
        records = socket.getaddrinfo(host, None, type=socket.SOCK_STREAM)
    except (OSError, UnicodeError):
        raise TransportError(
            f"The name {host!r} does not resolve.", code=grpc.StatusCode.UNAVAILABLE
        ) from None
    return sorted({str(record[4][0]) for record in records})
