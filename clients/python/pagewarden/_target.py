"""Turns the address that a client is given into its replicas, and into a gRPC target.

Names are looked up here. gRPC would look again only when a connection ends, and a draining replica
keeps its connections.
"""

import ipaddress
import logging
import os
import re
import socket
from collections.abc import Sequence
from dataclasses import dataclass

_DNS = "dns:///"
_HOST_PORT = re.compile(r"(?:\[([\w:.%]+)\]|([\w.-]+)):([0-9]{1,5})", re.ASCII)
_PROXY_VARIABLES = ("grpc_proxy", "https_proxy", "http_proxy")  # those that gRPC reads


@dataclass(frozen=True, slots=True)
class Route:
    """Where a target led when it was looked up."""

    uri: str  # for gRPC
    replicas: tuple[str, ...]
    is_fleet: bool = False
    may_use_proxy: bool = False


class Target:
    """One server, a list of replicas, or the replicas behind a name."""

    def __init__(self, address: str | Sequence[str]) -> None:
        if isinstance(address, str):
            address = [address] if address.startswith("unix:") else re.findall(r"[^,\s]+", address)
        self._entries = tuple(dict.fromkeys(address))
        if not self._entries:
            raise ValueError("Give at least one address.")
        first = self._entries[0]
        self._is_list = len(self._entries) > 1
        self._is_dns = first.startswith(_DNS)
        self._is_replica = False
        # What the client calls its server, since gRPC sees only addresses.
        self.authority: str | None = None
        if self._is_list:
            self._endpoints = [_split(entry) for entry in self._entries]
        elif self._is_dns or _HOST_PORT.fullmatch(first):
            self.authority = first.removeprefix(_DNS)
            self._endpoints = [_split(self.authority)]
        else:  # another of gRPC's forms, such as a `unix:` path
            self._endpoints = []
        self.has_names = not all(_is_ip(host) for host, _ in self._endpoints)

    def replica(self, address: str) -> "Target":
        """One of a route's replicas: never a fleet itself, and reached as the fleet is."""
        target = Target(address)
        target._is_replica = True
        target.authority = self.authority or target.authority
        return target

    def server_name(self) -> str | None:
        """The name that every replica's certificate must hold. None leaves it to gRPC."""
        if not self._is_list:
            return self.authority
        hosts = {host for host, _ in self._endpoints}
        if len(hosts) > 1:
            raise ValueError(
                "gRPC checks every replica's certificate against one name, and these addresses "
                "have several hosts. Give the TLS server name that the certificates share."
            )
        return _bracketed(hosts.pop())

    def look_up(self, previous: Route | None = None) -> Route:
        """Blocks if it has names. While none of them resolves, `previous` holds."""
        first = self._entries[0]
        if not self._endpoints:
            return Route(first, (first,), may_use_proxy=not first.startswith(("ipv4:", "ipv6:")))
        ips = {host: _ips_of(host) for host, _ in self._endpoints}
        found = [(ip, port) for host, port in self._endpoints for ip in ips[host]]
        if previous and not found:
            return previous
        uri = _uri(found) if found else first  # with which calls fail, and gRPC says why
        if self._is_list:
            for host in ips:
                if not (ips[host] or previous):
                    message = "The name %r does not resolve. It gets no calls until it does."
                    logging.getLogger("pagewarden").warning(message, host)
            return Route(uri, self._entries, is_fleet=True)

        ((host, own_ips),) = ips.items()
        may_be_fleet = not self._is_replica
        if may_be_fleet and not self._is_dns and _is_behind_proxy(host, own_ips):
            return Route(first, (first,), may_use_proxy=True)
        # An IPv4 and an IPv6 address, as localhost has, are two ways to one server.
        if self._is_dns or (may_be_fleet and len(own_ips) > len({":" in ip for ip in own_ips})):
            return Route(uri, tuple(f"{_bracketed(ip)}:{port}" for ip, port in found), True)
        return Route(uri, (first,))


def _split(address: str) -> tuple[str, int]:
    match = _HOST_PORT.fullmatch(address)
    if not match or not 0 < int(match[3]) < 2**16:
        raise ValueError(f"An address must be HOST:PORT, and {address!r} is not.")
    return match[1] or match[2], int(match[3])


def _uri(found: list[tuple[str, int]]) -> str:
    """gRPC takes a list only as IP literals of one family."""
    if not any(":" in ip for ip, _ in found):
        return "ipv4:" + ",".join(f"{ip}:{port}" for ip, port in found)
    mapped = [(ip if ":" in ip else f"::ffff:{ip}", port) for ip, port in found]
    return "ipv6:" + ",".join(f"[{ip.replace('%', '%25')}]:{port}" for ip, port in mapped)


def _bracketed(host: str) -> str:
    return f"[{host}]" if ":" in host else host


def _is_ip(host: str) -> bool:
    try:
        ipaddress.ip_address(host)
    except ValueError:
        return False
    return True


def _ips_of(host: str) -> list[str]:
    if _is_ip(host):
        return [host]
    try:
        records = socket.getaddrinfo(host, None, type=socket.SOCK_STREAM)
    except (OSError, UnicodeError):
        return []
    return sorted({str(record[4][0]) for record in records})


def _is_behind_proxy(host: str, ips: list[str]) -> bool:
    """gRPC would send even this machine's own addresses to the proxy."""
    if not any(map(os.environ.get, _PROXY_VARIABLES)):
        return False
    for ip in ips:
        address = ipaddress.ip_address(ip)
        address = getattr(address, "ipv4_mapped", None) or address
        if address.is_loopback or address.is_unspecified:
            return False
    exempt = os.environ.get("no_grpc_proxy") or os.environ.get("no_proxy", "")  # noqa: SIM112
    return not host.lower().endswith(tuple(re.findall(r"[^,\s]+", exempt.lower())))
