"""The headers that pass through to the server: the key, the trace, the id and the affinity."""

import re
import uuid
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress

from opentelemetry import context
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator
from starlette.datastructures import Headers

import pagewarden
from pagewarden_gateway import errors

_PROPAGATOR = TraceContextTextMapPropagator()


def request_id(headers: Headers) -> str:
    given = headers.get("x-request-id") or headers.get("x-client-request-id")
    if given and not re.fullmatch(r"[ -~]{1,128}", given):
        raise errors.invalid("X-Request-Id", "must be 1 to 128 printable ASCII characters")
    return given or uuid.uuid4().hex


def affinity(headers: Headers) -> dict[str, str]:
    """The keyword of `generate` that the header asks for, if there is one. It may be empty."""
    if (given := headers.get("pagewarden-affinity")) is None:
        return {}
    return {"affinity": given.encode("latin-1").decode(errors="replace")}  # Starlette's is Latin-1


@contextmanager
def acting_for(headers: Headers) -> Iterator[None]:
    """Calls in the block carry this caller's key and trace."""
    scheme, _, key = headers.get("authorization", "").partition(" ")
    with ExitStack() as stack:
        if scheme.lower() == "bearer":
            with suppress(ValueError):  # no server has such a key, and some need none
                stack.enter_context(pagewarden.using_key(key.strip()))
        if "traceparent" in headers:
            trace = {name: headers[name] for name in _PROPAGATOR.fields if name in headers}
            stack.callback(context.detach, context.attach(_PROPAGATOR.extract(trace)))
        yield
