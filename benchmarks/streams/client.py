"""Just enough HTTP/2 (RFC 9113) to call Generate many times on one connection.

grpcio's client spends as much on a message as the bare server does, even with no parsing. It would
set that server's pace, and flatter ours. This one only collects bytes, for a quarter of that.
"""

import socket
import struct
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from benchmarks.harness.errors import BenchmarkError
from pagewarden.v1 import inference_pb2 as pb

SERVICE = pb.DESCRIPTOR.services_by_name["InferenceService"].full_name

_PREFACE = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n"
_FRAME = struct.Struct(">IBI")  # the length's 24 bits with the type's 8, flags, stream
_MESSAGE = struct.Struct(">?I")  # compressed, length
_DATA, _HEADERS, _RST_STREAM, _SETTINGS, _PING, _WINDOW_UPDATE = 0, 1, 3, 4, 6, 8
_END_STREAM = _ACK = 1
_END_HEADERS = 4
_INITIAL_WINDOW_SIZE = 4
_WINDOW = 2**30  # bytes: more than a run sends, so flow control never holds a server back
_SILENCE_TIMEOUT = 60  # seconds


@dataclass(frozen=True, slots=True)
class Exchange:
    seconds: float  # from the first request to the last stream's end
    cpu_seconds: float  # the client's, in that time
    responses: list[list[pb.GenerateResponse]]  # for each request


def exchange(host: str, port: int, requests: Sequence[pb.GenerateRequest]) -> Exchange:
    """The requests must fit in a new connection's window, which is 64 KiB."""
    opening = [
        _PREFACE,
        _frame(_SETTINGS, 0, 0, struct.pack(">HI", _INITIAL_WINDOW_SIZE, _WINDOW)),
        _frame(_WINDOW_UPDATE, 0, 0, struct.pack(">I", _WINDOW)),
    ]
    bodies = {2 * index + 1: bytearray() for index in range(len(requests))}  # by stream
    for stream, request in zip(bodies, requests, strict=True):
        message = request.SerializeToString()
        opening += [
            _frame(_HEADERS, _END_HEADERS, stream, _headers(f"{host}:{port}")),
            _frame(_DATA, _END_STREAM, stream, _MESSAGE.pack(False, len(message)) + message),
        ]
    try:
        with socket.create_connection((host, port), _SILENCE_TIMEOUT) as connection:
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            start, cpu_start = time.perf_counter(), time.process_time()
            connection.sendall(b"".join(opening))
            _collect(connection, bodies)
            seconds, cpu_seconds = time.perf_counter() - start, time.process_time() - cpu_start
    except OSError as error:
        raise BenchmarkError(f"The connection to the server failed: {error}.") from None
    return Exchange(seconds, cpu_seconds, [list(_parse(bytes(body))) for body in bodies.values()])


def _frame(kind: int, flags: int, stream: int, payload: bytes) -> bytes:
    return _FRAME.pack(len(payload) << 8 | kind, flags, stream) + payload


def _headers(authority: str) -> bytes:
    fields = {
        ":method": "POST",
        ":scheme": "http",
        ":path": f"/{SERVICE}/Generate",
        ":authority": authority,
        "content-type": "application/grpc",
        "te": "trailers",
    }
    # HPACK's plainest form: not indexed, and each string after its length, which is below 127.
    return "".join(
        f"\0{len(name):c}{name}{len(value):c}{value}" for name, value in fields.items()
    ).encode()


def _collect(connection: socket.socket, bodies: dict[int, bytearray]) -> None:
    """Reads until every stream has ended. A failed one shows by the tokens that it lacks."""
    unfinished = set(bodies)
    with connection.makefile("rb", buffering=2**16) as reader:
        while unfinished:
            header = reader.read(_FRAME.size)
            if len(header) < _FRAME.size:
                raise ConnectionResetError("it was closed early")
            length_and_kind, flags, stream = _FRAME.unpack(header)
            kind, payload = length_and_kind & 0xFF, reader.read(length_and_kind >> 8)
            if kind == _DATA:
                bodies[stream] += payload
            elif kind == _RST_STREAM or (kind == _HEADERS and flags & _END_STREAM):
                unfinished.discard(stream)
            elif kind in (_SETTINGS, _PING) and not flags & _ACK:
                connection.sendall(_frame(kind, _ACK, 0, payload if kind == _PING else b""))


def _parse(body: bytes) -> Iterator[pb.GenerateResponse]:
    end = 0
    while end < len(body):
        _, length = _MESSAGE.unpack_from(body, end)
        end += _MESSAGE.size + length
        yield pb.GenerateResponse.FromString(body[end - length : end])
