"""What the sync and the async client share about where calls go, and what they carry."""

import dataclasses
from collections.abc import Sequence
from typing import Self

from pagewarden._access import Tls, authorization, channel_credentials
from pagewarden._target import Target
from pagewarden._transport import DEFAULT_ADDRESS, CallOptions, channel_options, trace_headers


class BaseClient:
    def __init__(
        self,
        address: str | Sequence[str] = DEFAULT_ADDRESS,
        *,
        api_key: str | None = None,
        tls: Tls | None = None,
        retries: bool | None = None,
    ) -> None:
        """`address` is one server, a list of replicas, or `dns:///NAME:PORT` for those behind it.

        `retries` says whether a refusal that may pass is retried. By default it is with replicas,
        and is not with one server. A bad argument or an unusable TLS file raises ValueError.
        """
        self._target = Target(address)
        self._api_key = api_key
        self._headers = () if api_key is None else (authorization(api_key),)
        if tls is not None and tls.server_name is None:
            tls = dataclasses.replace(tls, server_name=self._target.server_name())
        self._tls = tls
        self._credentials = None if tls is None else channel_credentials(tls)
        retries = self._target.is_fleet if retries is None else retries
        self._offers_to_each = retries and self._target.is_fleet
        self._options = channel_options(
            balance=self._target.is_fleet,
            retries=retries,
            server_name=None if tls is None else tls.server_name,
        )
        self._uri = self._target.uri()
        self._replicas: dict[str, Self] = {}
        self._open()

    def _open(self) -> None:
        """Makes whatever need not wait for the first call."""

    def _call_options(self, timeout: float | None) -> CallOptions:
        return CallOptions(timeout, (*self._headers, *trace_headers()))

    def _clients_at(self, addresses: list[str]) -> dict[str, Self]:
        if not self._target.is_fleet:
            return dict.fromkeys(addresses, self)
        # The client of an address that has gone is dropped, not closed: a stream may still use it.
        known = self._replicas
        self._replicas = current = {
            address: known.get(address) or type(self)(address, api_key=self._api_key, tls=self._tls)
            for address in addresses
        }
        return dict(current)
