"""The reply of /v1/responses: items that open, grow and close, one at a time."""

import time
import uuid
from collections.abc import Sequence
from typing import Any

from pydantic_core import to_json

from pagewarden import FinishReason, GenerateResponse
from pagewarden.v1.inference_pb2 import ModelInfoResponse, ToolCall, Usage
from pagewarden_gateway.api.reply import Reply, own_usage
from pagewarden_gateway.api.responses import ResponseBody
from pagewarden_gateway.errors import HttpError
from pagewarden_gateway.field_names import FieldNames

_ID_PREFIXES = {"message": "msg", "reasoning": "rs", "function_call": "fc"}
# What each kind of item is filled with. Its events are named after that.
_FILLINGS = {
    "message": "output_text",
    "reasoning": "reasoning_text",
    "function_call": "function_call_arguments",
}


class ResponseReply(Reply):
    def __init__(self, body: ResponseBody, model: ModelInfoResponse, names: FieldNames) -> None:
        super().__init__(body, model, names)
        self.requests = [body.request(model, names)]
        self._output: list[dict[str, Any]] = []
        self._response = body.settings() | {
            "id": f"resp_{uuid.uuid4().hex}",
            "object": "response",
            "created_at": int(time.time()),
            "model": body.adapter or model.model,
            "status": "in_progress",
            "error": None,
            "incomplete_details": None,
            "output": self._output,
            "usage": None,
        }
        self._open: dict[str, Any] | None = None  # the last item, while it grows
        self._pieces: list[str] = []  # its text or its arguments
        self._logprobs: list[dict[str, Any]] = []  # its own
        self._early_logprobs: list[dict[str, Any]] = []  # of tokens whose text is held back
        self._status = "completed"
        self._events: list[bytes] = []
        self._sequence_number = 0

    def opening(self) -> bytes:
        self._emit("response.created", response=self._response)
        self._emit("response.in_progress", response=self._response)
        return self._take()

    def events(self, message: GenerateResponse) -> bytes:
        # One message may hold the end of a call, then text, and then the start of another.
        for piece in message.tool_calls:
            if not piece.name:
                self._grow(piece.arguments)
        if message.reasoning:
            self._continue("reasoning", summary=[])
            self._grow(message.reasoning)
        self._early_logprobs += self.spellings.as_objects(message.logprobs)
        if message.text:
            self._continue("message", role="assistant")
            self._logprobs += self._early_logprobs
            self._grow(message.text, logprobs=self._early_logprobs)
        if message.text or message.reasoning or message.tool_calls:
            self._early_logprobs = []
        for piece in message.tool_calls:
            if piece.name:
                self._begin_call(piece)
        if message.finish_reason == FinishReason.FINISH_REASON_LENGTH:
            self._status = "incomplete"
            self._response["incomplete_details"] = {"reason": "max_output_tokens"}
        return self._take()

    def closing(self, usage: Usage) -> bytes:
        if not self._output:
            self._continue("message", role="assistant")
        self._close(self._status)
        self._response["status"] = self._status
        self._response["usage"] = {
            "input_tokens": usage.prompt_tokens,
            "input_tokens_details": {"cached_tokens": usage.cached_tokens, "cache_write_tokens": 0},
            "output_tokens": usage.completion_tokens,
            "output_tokens_details": {"reasoning_tokens": usage.reasoning_tokens},
            "total_tokens": usage.prompt_tokens + usage.completion_tokens,
        } | own_usage(usage)
        self._emit(f"response.{self._status}", response=self._response)
        return self._take()

    def failure(self, error: HttpError) -> bytes:
        # The specification has the fields at the top, and the SDKs raise only on an "error" key.
        self._emit("error", code=error.code, message=error.message, param=error.param, **error.body)
        failed = {"status": "failed", "error": {"code": "server_error", "message": error.message}}
        self._emit("response.failed", response=self._response | failed)
        return self._take()

    def whole(self, messages: Sequence[GenerateResponse], usage: Usage) -> dict[str, Any]:
        for message in messages:
            self.events(message)
        self.closing(usage)
        return self._response

    def _begin_call(self, call: ToolCall) -> None:
        self._begin("function_call", call_id=call.id, name=call.name, arguments="")
        self._grow(call.arguments)

    def _continue(self, kind: str, **fields: Any) -> None:
        if not self._open or self._open["type"] != kind:
            self._begin(kind, content=[], **fields)
            self._emit_inside("response.content_part.added", part=self._part(""))

    def _begin(self, kind: str, **fields: Any) -> None:
        self._close("completed")
        item_id = f"{_ID_PREFIXES[kind]}_{uuid.uuid4().hex}"
        self._open = {"id": item_id, "type": kind, "status": "in_progress", **fields}
        self._emit("response.output_item.added", output_index=len(self._output), item=self._open)
        self._output.append(self._open)

    def _grow(self, piece: str, **fields: Any) -> None:
        if piece:
            self._pieces.append(piece)
            self._emit_inside(f"response.{self._filling}.delta", delta=piece, **fields)

    def _close(self, status: str) -> None:
        if not (item := self._open):
            return
        text, done = "".join(self._pieces), f"response.{self._filling}.done"
        if item["type"] == "function_call":
            item["arguments"] = text
            self._emit_inside(done, name=item["name"], arguments=text)
        else:
            item["content"] = [part := self._part(text)]
            self._emit_inside(done, **{k: part[k] for k in ("text", "logprobs") if k in part})
            self._emit_inside("response.content_part.done", part=part)
        item["status"] = status
        self._emit("response.output_item.done", output_index=len(self._output) - 1, item=item)
        self._open, self._pieces, self._logprobs = None, [], []

    @property
    def _filling(self) -> str:
        return _FILLINGS[self._output[-1]["type"]]

    def _part(self, text: str) -> dict[str, Any]:
        part: dict[str, Any] = {"type": self._filling, "text": text}
        is_answer = self._filling == "output_text"
        return part | {"annotations": [], "logprobs": self._logprobs} if is_answer else part

    def _emit_inside(self, kind: str, **fields: Any) -> None:
        item = self._output[-1]
        if "content" in item:
            fields["content_index"] = 0
        self._emit(kind, item_id=item["id"], output_index=len(self._output) - 1, **fields)

    def _emit(self, kind: str, **fields: Any) -> None:
        if self.is_streamed:
            data = to_json({"type": kind, "sequence_number": self._sequence_number, **fields})
            self._events.append(b"event: %b\ndata: %b\n\n" % (kind.encode(), data))
            self._sequence_number += 1

    def _take(self) -> bytes:
        events, self._events = self._events, []
        return b"".join(events)
