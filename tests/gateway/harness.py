"""Runs the real gateway, and calls it with the SDK or over a bare socket."""

import json
import os
import socket
from functools import cached_property
from urllib.parse import urlsplit

import httpx2
from openai import OpenAI

from pagewarden.v1 import inference_pb2 as pb
from tests.client.scripted import ScriptedServer
from tests.support.server import Logged

TRIALS = int(os.environ.get("GATEWAY_TRIALS", "1"))  # `make test-gateway` sets 10
HELLO = [{"role": "user", "content": "Hello"}]
CHAT, COMPLETIONS, RESPONSES = "/v1/chat/completions", "/v1/completions", "/v1/responses"
BODIES = {
    CHAT: {"messages": HELLO},
    COMPLETIONS: {"prompt": "Hello"},
    RESPONSES: {"input": "Hello"},
}


class Http:
    """The gateway that `process` is, or runs."""

    def __init__(self, process, *, key="none", **transport):
        self.process = process
        self.url = process.wait_for("gateway_ready")["url"]
        origin = self.url.removesuffix("/v1")
        transport = {"verify": False, **transport}  # spares loading the public authorities
        self.raw = httpx2.Client(base_url=origin, timeout=60, trust_env=False, **transport)
        self._key = key

    @cached_property
    def sdk(self):
        return OpenAI(base_url=self.url, api_key=self._key, max_retries=0, http_client=self.raw)

    @property
    def pid(self):
        return self.process.wait_for("gateway_ready")["pid"]

    def post(self, path, headers=None, **fields):
        return self.raw.post(path, json=BODIES[path] | fields, headers=headers)

    def refusal(self, path, status=400, **fields):
        response = self.post(path, **fields)
        assert response.status_code == status, response.text
        return response.json()["error"]

    def connect(self, sent=b"", *, small_window=False):
        connection, place = socket.socket(), urlsplit(self.url)
        if small_window:
            connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
        connection.settimeout(60)
        connection.connect((place.hostname, place.port))
        connection.sendall(sent)
        return connection


def request_bytes(path, *headers, **fields):
    body = json.dumps(BODIES[path] | fields)
    lines = [f"POST {path} HTTP/1.1", "host: x", f"content-length: {len(body)}", *headers, "", body]
    return "\r\n".join(lines).encode()


def read_to_end(connection):
    with connection, connection.makefile("rb") as file:
        return file.read()


def events(response):
    """The data of each event, which is JSON but for the last of some streams."""
    assert response.headers["content-type"].startswith("text/event-stream"), response.text
    lines = [line[6:] for line in response.text.split("\n") if line.startswith("data: ")]
    return [line if line == "[DONE]" else json.loads(line) for line in lines]


class GatewayProcess(Logged):
    def __init__(self, server, **flags):
        super().__init__(
            ["-m", "pagewarden", "gateway"], {"server": server, "listen": "127.0.0.1:0"} | flags
        )


class ScriptedModel(ScriptedServer):
    def ModelInfo(self, request, context):
        return pb.ModelInfoResponse(model="scripted")
