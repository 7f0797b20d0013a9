"""A span for each RPC, and for each phase of a Generate or Score call."""

import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import structlog
from grpc import StatusCode
from opentelemetry import trace

from pagewarden_engine.api import Request, RequestSpec
from pagewarden_service.errors import ApiError
from pagewarden_service.streaming.outcome import Outcome

_PAGE_FIGURES = ("required_pages", "available_pages", "total_pages", "cause")

# The codes that make a server's span an error, by the gRPC conventions. The rest are the caller's.
_SERVER_FAULTS = {
    StatusCode.UNKNOWN,
    StatusCode.DEADLINE_EXCEEDED,
    StatusCode.UNIMPLEMENTED,
    StatusCode.INTERNAL,
    StatusCode.UNAVAILABLE,
    StatusCode.DATA_LOSS,
}


@contextmanager
def rpc_span(
    tracer: trace.Tracer, method: str, metadata: Mapping[str, Any], timeout: float | None = None
) -> Iterator[trace.Span]:
    """Joins the caller's trace, and puts its ids on this task's log lines."""
    # It reads OTEL_PROPAGATORS as it is imported, which must wait until Providers has tidied that.
    from opentelemetry import propagate

    started = time.monotonic()
    attributes = {"rpc.system.name": "grpc", "rpc.method": method, "rpc.status_code": "CANCELLED"}
    with tracer.start_as_current_span(
        method,
        propagate.extract(metadata),
        trace.SpanKind.SERVER,
        attributes,
        record_exception=False,
        set_status_on_exception=False,
    ) as span:
        if (ids := span.get_span_context()).is_valid:
            structlog.contextvars.bind_contextvars(
                trace_id=trace.format_trace_id(ids.trace_id),
                span_id=trace.format_span_id(ids.span_id),
            )
        try:
            yield span
        finally:
            if timeout is not None and _ran_out(span, timeout, time.monotonic() - started):
                span.set_attribute("rpc.status_code", "DEADLINE_EXCEEDED")
                span.set_attribute("error.type", "DEADLINE_EXCEEDED")
                span.set_status(trace.StatusCode.ERROR)


def _ran_out(span: trace.Span, timeout: float, elapsed: float) -> bool:
    """A deadline arrives as a cancellation, and early: the client's clock started before ours."""
    was_cancelled = getattr(span, "attributes", {}).get("rpc.status_code") == "CANCELLED"
    return was_cancelled and elapsed > 0.99 * timeout - 0.1  # gRPC also rounds it up by 1%


def set_status(span: trace.Span, error: ApiError | None) -> None:
    """Not called for an RPC that its client abandons, which stays CANCELLED."""
    span.set_attribute("rpc.status_code", error.code.name if error else "OK")
    if error:
        if error.code in _SERVER_FAULTS:
            span.set_status(trace.StatusCode.ERROR, error.reason)
        span.set_attribute("error.type", error.reason)
        for key, value in error.metadata.items():
            group = "pagewarden.admission" if key in _PAGE_FIGURES else "pagewarden"
            span.set_attribute(f"{group}.{key}", value)


def record_generation(tracer: trace.Tracer, outcome: Outcome) -> None:
    """Makes the phases' spans afterwards, from their times, so tracing adds nothing to a step."""
    span = trace.get_current_span()
    if not span.is_recording():
        return
    span.set_attributes(outcome.operation_attributes)
    span.set_attribute("pagewarden.request_id", outcome.request_id)
    span.set_attribute("gen_ai.response.id", outcome.request_id)
    span.set_attribute("pagewarden.admission.decision", _decision(outcome))
    if outcome.adapter:
        span.set_attribute("pagewarden.adapter", outcome.adapter)
    if outcome.finish_reasons:
        span.set_attribute("gen_ai.response.finish_reasons", outcome.finish_reasons)
    if (request := outcome.request) is not None:
        span.set_attributes(_usage(request, outcome))
        span.set_attribute("pagewarden.priority", request.spec.priority)
        if outcome.is_score:
            span.set_attribute("pagewarden.scored_tokens", outcome.scored_tokens)
        else:
            span.set_attributes(_options(request.spec))

    to_epoch = time.time_ns() - time.monotonic_ns()
    for name, start, end in _phases(outcome):
        phase = tracer.start_span(name, start_time=to_epoch + round(start * 1e9))
        if name == "queue" and request is not None:
            phase.set_attributes(_admission(request))
        phase.end(to_epoch + round(end * 1e9))


def _phases(outcome: Outcome) -> Iterator[tuple[str, float, float]]:
    """Each runs until the next begins. The last that began runs to the end."""
    if outcome.call is None:
        return
    if (request := outcome.request) is None:
        yield "tokenize", outcome.started_at, outcome.ended_at
        return
    end = outcome.computed_until
    yield "tokenize", outcome.started_at, request.submitted_at
    yield "queue", request.submitted_at, request.admitted_at or end
    if request.admitted_at is not None:
        yield "prefill", request.admitted_at, request.first_token_at or end
    if request.first_token_at is not None:
        yield "decode", request.first_token_at, end


def _decision(outcome: Outcome) -> str:
    if (request := outcome.request) is None:
        return "refused" if isinstance(outcome.ending, ApiError) else "abandoned"
    return "admitted" if request.admitted_at == request.submitted_at else "queued"


def _admission(request: Request) -> dict[str, Any]:
    figures = request.verdict._asdict() if request.verdict else {}
    return {f"pagewarden.admission.{name}": value for name, value in figures.items()}


def _options(spec: RequestSpec) -> dict[str, Any]:
    return {
        "gen_ai.request.max_tokens": spec.budget,
        "gen_ai.request.choice.count": spec.choices,
        "gen_ai.request.temperature": spec.sampling.temperature,
        "gen_ai.request.top_p": spec.sampling.top_p,
        "gen_ai.request.top_k": spec.sampling.top_k,
        "pagewarden.constrained": spec.sampling.grammar is not None,
    }


def _usage(request: Request, outcome: Outcome) -> dict[str, Any]:
    return _admission(request) | {
        "gen_ai.usage.input_tokens": len(request.spec.prompts[0]),
        "gen_ai.usage.cache_read.input_tokens": request.cached_tokens,
        "gen_ai.usage.output_tokens": outcome.completion_tokens,
        "gen_ai.usage.reasoning.output_tokens": outcome.reasoning_tokens,
        "pagewarden.tool_calls": outcome.tool_calls,
        "pagewarden.rolls": outcome.rolls,
        "pagewarden.pauses": request.pauses,
    }
