"""Which path does what."""

from collections.abc import Sequence
from functools import partial
from typing import Any

from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route
from starlette.types import ASGIApp

from pagewarden_gateway import errors
from pagewarden_gateway.api.chat import ChatBody, ChatReply
from pagewarden_gateway.api.completions import CompletionBody, CompletionReply
from pagewarden_gateway.api.fields import parse
from pagewarden_gateway.api.options import Options
from pagewarden_gateway.api.reply import Reply
from pagewarden_gateway.api.response_events import ResponseReply
from pagewarden_gateway.api.responses import ResponseBody
from pagewarden_gateway.errors import HttpError
from pagewarden_gateway.http.exchange import Endpoint, Exchange, Exchanges, Handler
from pagewarden_gateway.http.writing import error_response
from pagewarden_gateway.upstream import TIMEOUT


def build_app(exchanges: Exchanges, cors_origins: Sequence[str]) -> ASGIApp:
    handlers: list[tuple[str, str, Handler]] = [
        ("POST", "/v1/chat/completions", partial(_generate, ChatBody, ChatReply)),
        ("POST", "/v1/completions", partial(_generate, CompletionBody, CompletionReply)),
        ("POST", "/v1/responses", partial(_generate, ResponseBody, ResponseReply)),
        ("GET", "/v1/models", _list_models),
        ("GET", "/v1/models/{model:path}", _get_model),
        ("GET", "/health", _health),
    ]
    routes = [Route(path, Endpoint(exchanges, do), methods=[verb]) for verb, path, do in handlers]
    known = ", ".join(f"{verb} {path}" for verb, path, _ in handlers if "{" not in path)

    async def no_route(request: Request, exception: Exception) -> Response:
        assert isinstance(exception, HTTPException)
        code = "not_found" if exception.status_code == 404 else "method_not_allowed"
        error = HttpError(exception.status_code, code, f"This gateway has only {known}.")
        return error_response(error, exception.headers)

    app = Starlette(routes=routes, exception_handlers={HTTPException: no_route})
    app.router.redirect_slashes = False  # a redirect would give our address
    if not cors_origins:
        return app
    return CORSMiddleware(
        app,
        allow_origins=cors_origins,
        allow_methods=["GET", "POST"],
        allow_headers=["*"],
        expose_headers=["retry-after", "retry-after-ms", "x-request-id"],
    )


async def _generate(body_type: type[Options], reply_type: type[Reply], exchange: Exchange) -> None:
    async with exchange.shared.bodies.read(exchange.request) as data:
        body = parse(body_type, data)
        model = await exchange.shared.upstream.model_info()
        body.select_adapter(model.adapters, exchange.names)
        reply = reply_type(body, model, exchange.names)
        reply.check_size(model, exchange.names)
        await exchange.generate(reply)


async def _describe_models(exchange: Exchange) -> dict[str, dict[str, Any]]:
    """The base model, and then its adapters."""
    info = await exchange.shared.upstream.fresh_model_info()
    base = {"id": info.model, "object": "model", "created": 0, "owned_by": "pagewarden"}
    base["max_model_len"] = info.context_window  # vLLM's name, which routers read, as is parent
    adapters = {name: base | {"id": name, "parent": info.model} for name in info.adapters}
    return {info.model: base} | adapters


async def _list_models(exchange: Exchange) -> None:
    exchange.answer({"object": "list", "data": [*(await _describe_models(exchange)).values()]})


async def _get_model(exchange: Exchange) -> None:
    models = await _describe_models(exchange)
    if not (model := models.get(exchange.request.path_params["model"])):
        known = "The only model is" if len(models) == 1 else "The models are"
        raise HttpError(404, "model_not_found", f"{known} {', '.join(models)}.", "model")
    exchange.answer(model)


async def _health(exchange: Exchange) -> None:
    if not await exchange.shared.upstream.client.health(timeout=TIMEOUT):
        raise errors.unavailable("No server is ready.")
    exchange.answer({"status": "ok"})
