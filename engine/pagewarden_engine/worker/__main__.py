"""The worker process: loads the model, then answers each plan until the socket closes."""

import ctypes
import gc
import os
import pickle
import signal
import socket
import sys
import traceback
from functools import cache
from typing import Any

from pagewarden_engine.errors import StartupError
from pagewarden_engine.protocol.messages import HEADER, Loading, StartupFailed, frame
from pagewarden_engine.protocol.step import StepFailure, StepResult

_PR_SET_PDEATHSIG = 1


class Channel:
    def __init__(self, descriptor: int) -> None:
        self._socket = socket.socket(fileno=descriptor)
        self._reader = self._socket.makefile("rb")

    def send(self, message: object) -> None:
        self._socket.sendall(frame(message))

    def receive(self) -> Any:
        (length,) = HEADER.unpack(self._read(HEADER.size))
        return pickle.loads(self._read(length))

    def _read(self, length: int) -> bytes:
        data = self._reader.read(length)
        if len(data) < length:
            raise ConnectionResetError
        return data


def serve(channel: Channel) -> None:
    # Imported here, so that the signals are settled first.
    from pagewarden_engine.worker.assembly import assemble

    config = channel.receive()
    tokens = cache(channel.receive)
    try:
        runner, ready = assemble(config, tokens, lambda *done: channel.send(Loading(*done)))
    except StartupError as error:
        tokens()  # closing a socket with a message unread would lose ours
        channel.send(StartupFailed(str(error)))
        return
    gc.freeze()  # a full collection over all that start-up made would stall a step
    channel.send(ready)

    while True:
        plan = channel.receive()
        reply: StepResult | StepFailure
        try:
            reply = runner.run(plan)
        except Exception:
            reply = StepFailure(traceback.format_exc())
            # After a CUDA fault this raises too, and ends the process: only a new one is a cure.
            runner.wait_for_device()
        channel.send(reply)


def main() -> None:
    if sys.platform == "linux":
        # A closed socket ends an idle worker. This ends one that is stuck in a step.
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    # An init system may signal every process at once, and the server needs us while it drains.
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    try:
        serve(Channel(int(sys.argv[1])))
    except ConnectionError:
        os._exit(0)  # the server is gone, and no grammar's thread is worth waiting for


if __name__ == "__main__":
    main()
