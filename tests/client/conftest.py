import asyncio
import contextvars
import inspect
import socket

import pytest

import pagewarden
from tests.client.scripted import ScriptedServer, piece


@pytest.fixture
def scripted():
    server = ScriptedServer()
    yield server
    server.stop()


@pytest.fixture
def other():
    """A second scripted server."""
    server = ScriptedServer()
    yield server
    server.stop()


@pytest.fixture
def pair(scripted, other):
    scripted.messages = [piece("a", last=True)]
    other.messages = [piece("b", last=True)]
    return [scripted.address, other.address]


@pytest.fixture
def dead_address():
    """A port that is ours, and on which nothing listens."""
    with socket.socket() as bound:
        bound.bind(("127.0.0.1", 0))
        yield f"127.0.0.1:{bound.getsockname()[1]}"


class Blocking:
    """Gives an AsyncClient or an AsyncStream the blocking interface, so one test covers both."""

    def __init__(self, target, runner):
        self._target = target
        self._runner = runner

    def __getattr__(self, name):
        attribute = getattr(self._target, name)
        if not callable(attribute):
            return attribute

        async def call(*args, **kwargs):
            result = attribute(*args, **kwargs)
            if inspect.isawaitable(result):
                result = await result
            is_stream = isinstance(result, pagewarden.AsyncStream)
            return Blocking(result, self._runner) if is_stream else result

        return lambda *args, **kwargs: self._runner.run(
            call(*args, **kwargs), context=contextvars.copy_context()
        )

    def __iter__(self):
        return self

    def __next__(self):
        try:
            return self.__anext__()
        except StopAsyncIteration:
            raise StopIteration from None

    def __enter__(self):
        return self.__aenter__()

    def __exit__(self, *exception):
        self.__aexit__(*exception)


@pytest.fixture(params=["sync", "async"])
def connect(request):
    """Opens clients of each kind in turn, and closes them after the test."""
    clients = []
    with asyncio.Runner() as runner:

        def open_client(address, **keywords):
            if request.param == "sync":
                clients.append(pagewarden.Client(address, **keywords))
            else:
                clients.append(Blocking(pagewarden.AsyncClient(address, **keywords), runner))
            return clients[-1]

        yield open_client
        for client in clients:
            client.close()
