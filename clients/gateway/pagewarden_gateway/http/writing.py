"""Whole replies."""

from collections.abc import Mapping

from pydantic_core import to_json
from starlette.responses import Response

from pagewarden_gateway.errors import HttpError


def json_response(
    body: object, headers: Mapping[str, str] | None = None, status: int = 200
) -> Response:
    return Response(to_json(body), status, headers, "application/json")


def error_response(error: HttpError, headers: Mapping[str, str] | None = None) -> Response:
    return json_response(error.body, {**error.headers, **(headers or {})}, error.status)
