"""What the sync and the async client share about where calls go, and what they carry."""

import copy
import random
import threading
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Generic, Literal, Self, TypeAlias, TypeVar

import grpc

from pagewarden import _affinity
from pagewarden._access import Tls, authorization, borrowed_key, channel_credentials
from pagewarden._target import Route, Target
from pagewarden._transport import DEFAULT_ADDRESS, CallOptions, channel_options, trace_headers
from pagewarden.errors import PagewardenError, TransportError
from pagewarden.v1.inference_pb2 import Chat

LOOKUP_INTERVAL = 5.0  # seconds

Retries: TypeAlias = bool | Literal["until_deadline"] | None

_Channel = TypeVar("_Channel")
_Stub = TypeVar("_Stub")


@dataclass(frozen=True, eq=False)
class Link(Generic[_Channel, _Stub]):
    """The channel of one route. It closes once neither its client nor a call holds it."""

    route: Route
    channel: _Channel
    inference: _Stub


class BaseClient(Generic[_Channel, _Stub]):
    def __init__(
        self,
        address: str | Sequence[str] = DEFAULT_ADDRESS,
        *,
        api_key: str | None = None,
        tls: Tls | None = None,
        retries: Retries = None,
    ) -> None:
        """`address` is one server, a name that has several, or a list of replicas.

        `retries` says whether a refusal that may pass is retried. By default it is with replicas,
        and is not with one server. With "until_deadline", it is for as long as the call's timeout
        allows. A bad argument or an unusable TLS file raises ValueError.
        """
        if isinstance(retries, str) and retries != "until_deadline":
            raise ValueError(f'retries is True, False or "until_deadline", not {retries!r}.')
        target = Target(address)
        self._headers = () if api_key is None else (authorization(api_key),)
        self._server_name = None if tls is None else tls.server_name or target.server_name()
        self._credentials = None if tls is None else channel_credentials(tls)
        self._aim_at(target, retries)

    def _aim_at(self, target: Target, retries: Retries) -> None:
        self._target = target
        self._retries = retries
        self._route = target.look_up()
        self._current: dict[bool, Link[_Channel, _Stub]] = {}  # by whether it follows affinity
        self._links: weakref.WeakSet[Link[_Channel, _Stub]] = weakref.WeakSet()
        self._replicas: dict[str, Self] = {}
        self._closed = threading.Event()
        self._lock = threading.Lock()
        if target.has_names:
            arguments = (weakref.WeakMethod(self._look_up), self._closed)
            threading.Thread(target=_follow_names, args=arguments, daemon=True).start()

    def _open(self, route: Route, options: list[tuple[str, int | str]]) -> Link[_Channel, _Stub]:
        raise NotImplementedError

    def _link(self, *, by_affinity: bool = False) -> Link[_Channel, _Stub]:
        """The link for a call that starts now. It never waits for a lookup."""
        with self._lock:
            by_affinity &= not self._closed.is_set()  # a closed client opens no second channel
            route, link = self._route, self._current.get(by_affinity)
            if link is None or (link.route != route and not self._closed.is_set()):
                authority = self._server_name or self._target.authority
                options = channel_options(route, authority, by_affinity=by_affinity)
                link = self._current[by_affinity] = self._open(route, options)
                self._links.add(link)
            return link

    def _affinity_of(self, given: str | None, chat: Chat) -> str:
        # With no way to move on, chats that open alike would all depend on one replica.
        return _affinity.digest(given, Chat() if self._retries is False else chat)

    def _call_options(self, timeout: float | None, affinity: str = "") -> CallOptions:
        headers = (key,) if (key := borrowed_key.get()) else self._headers
        return CallOptions(timeout, (*headers, *trace_headers()), affinity)

    def _look_up(self) -> Route:
        route = self._route = self._target.look_up(self._route)
        return route

    def _each_replica(self, route: Route) -> dict[str, Self]:
        if not route.replicas:
            message = f"The name in {route.uri!r} does not resolve."
            raise TransportError(message, code=grpc.StatusCode.UNAVAILABLE)
        if not route.is_fleet:
            return dict.fromkeys(route.replicas, self)
        # The client of an address that has gone is dropped, not closed: a stream may still use it.
        known = self._replicas
        self._replicas = current = {
            address: known.get(address) or self._client_of(address) for address in route.replicas
        }
        return dict(current)

    def _client_of(self, address: str) -> Self:
        client = copy.copy(self)  # for its key and its credentials
        client._aim_at(self._target.replica(address), retries=False)
        return client

    def _some_replicas(self, most: int) -> list[Self]:
        """A random few of those last found. Blocks for a lookup of a name that is new."""
        replicas = list(self._each_replica(self._route).values())
        return random.sample(replicas, min(most, len(replicas)))

    def _others_to_ask(self, tried: Route) -> list[Self]:
        """The replicas that may take a call after its balanced attempts. Blocks for a lookup."""
        route = self._look_up()
        if self._retries is False or not route.replicas or (route == tried and not route.is_fleet):
            return []
        replicas = list(self._each_replica(route).values())
        for replica in replicas:
            if replica is not self and replica._target.has_names:
                replica._look_up()
        random.shuffle(replicas)
        return replicas

    def _note_refusal(self, refusal: PagewardenError) -> None:
        """A channel that failed to connect fails at once for a while, even if the server is up."""
        with self._lock:
            if isinstance(refusal, TransportError) and not self._closed.is_set():
                self._current.clear()

    def _channels_to_close(self) -> list[_Channel]:
        self._link()  # so that a later call finds a closed channel, and opens none
        with self._lock:
            self._closed.set()
            channels = [link.channel for link in self._links]
        return channels + [
            channel for each in self._replicas.values() for channel in each._channels_to_close()
        ]


def _follow_names(method: weakref.WeakMethod[Callable[[], Route]], closed: threading.Event) -> None:
    """Ends when its client is closed or dropped."""
    while not closed.wait(LOOKUP_INTERVAL) and (look_up := method()):
        look_up()
        del look_up
