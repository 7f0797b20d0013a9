"""Builds the gRPC server and binds its port."""

import errno
import socket

import grpc
from grpc_health.v1 import health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection_pb2_grpc

from pagewarden.v1 import inference_pb2, inference_pb2_grpc
from pagewarden_engine.errors import StartupError
from pagewarden_service import limits
from pagewarden_service.guard import Guard
from pagewarden_service.health import Health
from pagewarden_service.reflection import Reflection
from pagewarden_service.servicer import InferenceServicer
from pagewarden_service.settings import Address

SERVICE_NAME = inference_pb2.DESCRIPTOR.services_by_name["InferenceService"].full_name
_HEALTH_NAME = health_pb2.DESCRIPTOR.services_by_name["Health"].full_name

_OPTIONS = [
    ("grpc.so_reuseport", 0),  # or a second server would silently share the port
    ("grpc.max_receive_message_length", limits.MAX_REQUEST_BYTES),
]


def build_server(servicer: InferenceServicer, health: Health, guard: Guard) -> grpc.aio.Server:
    server = grpc.aio.server(interceptors=[guard], options=_OPTIONS)
    inference_pb2_grpc.add_InferenceServiceServicer_to_server(servicer, server)
    health_pb2_grpc.add_HealthServicer_to_server(health, server)
    reflection = Reflection([SERVICE_NAME, _HEALTH_NAME])
    reflection_pb2_grpc.add_ServerReflectionServicer_to_server(reflection, server)
    return server


def bind(server: grpc.aio.Server, address: Address) -> Address:
    """Returns the address with its real port."""
    _check_bindable(address)
    try:
        return address._replace(port=server.add_insecure_port(str(address)))
    except RuntimeError:
        raise StartupError(f"--listen {address} cannot be used.") from None


def _check_bindable(address: Address) -> None:
    """gRPC does not say why a bind failed, and is content if one of a name's addresses is free."""
    failures = []
    try:
        found = socket.getaddrinfo(address.host.strip("[]"), address.port, type=socket.SOCK_STREAM)
    except (OSError, UnicodeError):
        raise StartupError(f"--listen {address}: the host is not known.") from None
    for family, *_, place in found:
        try:
            with socket.socket(family) as probe:
                probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
                probe.bind(place)
        except OSError as error:
            if error.errno == errno.EADDRINUSE:
                raise StartupError(f"--listen {address}: the port is in use.") from None
            failures.append(error)
    if len(failures) == len(found):
        raise StartupError(f"--listen {address}: {failures[0].strerror}.")
