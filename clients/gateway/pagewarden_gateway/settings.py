"""What the operator chose. Each field declares a flag of `gateway` and its environment variable."""

import math
import re
from dataclasses import dataclass, field, fields
from typing import Any

import click


def _flag(text: str, **option: Any) -> Any:
    return field(metadata={"help": text, **option})


def _host_and_port(text: str) -> tuple[str, int]:
    match = re.fullmatch(r"(?:([\w.-]+)|\[([\w:.%]+)\]):(\d{1,5})", text.strip(), re.ASCII)
    if not match or int(match[3]) > 65535:
        raise ValueError(f"{text!r} is not a host and port such as 127.0.0.1:8000 or [::]:8000.")
    return match[1] or match[2], int(match[3])


def _seconds(text: str) -> float:
    if not 0 <= float(text) < math.inf:
        raise ValueError(f"{text!r} is not a number of seconds.")
    return float(text)


def _target(text: str) -> str:
    if "://" in text and not text.startswith(("dns:", "unix:")):
        raise ValueError("expected the gRPC server's HOST:PORT, such as 127.0.0.1:50051.")
    return text


def _origin(text: str) -> str:
    if not re.fullmatch(r"\*|[a-z][a-z0-9+.-]*://[\w.:\[\]-]+", text, re.ASCII):
        raise ValueError(f"{text!r} is not * or an origin such as https://chat.example.com.")
    return text


def _file(text: str, **option: Any) -> Any:
    return _flag(text, metavar="FILE", **option)


def _time(text: str, default: int) -> Any:
    return _flag(text, type=_seconds, default=default, metavar="SECONDS")


@dataclass(frozen=True, slots=True)
class Settings:
    server: tuple[str, ...] = _flag(
        "The gRPC server. For replicas, repeat it, use commas, or give their DNS name.",
        type=_target,
        metavar="HOST:PORT",
        multiple=True,
        default=["127.0.0.1:50051"],
        envvar="PAGEWARDEN_SERVER",
    )
    listen: tuple[str, int] = _flag(
        "Port 0 picks one.", type=_host_and_port, metavar="HOST:PORT", default="127.0.0.1:8000"
    )
    tls_cert: str | None = _file("Serve HTTPS with this PEM certificate chain.")
    tls_key: str | None = _file("The PEM key of --tls-cert.")
    tls_client_ca: str | None = _file("Require client certificates from these PEM authorities.")
    server_tls: bool = _flag("Use TLS to the server. The next four imply it.", is_flag=True)
    server_tls_ca: str | None = _file("Trust these authorities, not the public ones.")
    server_tls_cert: str | None = _file("The gateway's certificate, for mutual TLS.")
    server_tls_key: str | None = _file("The key of --server-tls-cert.")
    server_tls_name: str | None = _flag("The name on the server's certificate.", metavar="NAME")
    cors_origin: tuple[str, ...] = _flag(
        "Let web pages from this origin call. Repeatable; * is any.",
        type=_origin,
        metavar="ORIGIN",
        multiple=True,
    )
    max_connections: int = _flag(
        "Connections that are open at once.", type=click.IntRange(1, 2**19), default=4096
    )
    header_timeout: float = _time("How long a request's headers may take to arrive.", 10)
    stall_timeout: float = _time("A client that reads nothing for this long is dropped.", 30)
    drain_timeout: float = _time("How long running requests get to finish after SIGTERM.", 25)
    log_level: str = _flag(
        "The least severe lines to log.",
        type=click.Choice(["info", "debug", "warning", "error"]),
        default="info",
    )
    log_format: str = _flag(
        "auto: JSON unless on a terminal.",
        type=click.Choice(["auto", "json", "text"]),
        default="auto",
    )
    # `serve --http-listen` owns the socket and the signals, and closes standard input to stop us.
    inherited_socket: int | None = _flag("", type=int, hidden=True, envvar=None)

    @classmethod
    def options(cls) -> list[click.Parameter]:
        return [
            click.Option(
                ["--" + each.name.replace("_", "-")],
                show_default=True,
                **{"envvar": "PAGEWARDEN_GATEWAY_" + each.name.upper(), **each.metadata},
            )
            for each in fields(cls)
        ]
