"""What the operator chose. Each field is the flag of the same name, and None is auto."""

from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple


class Address(NamedTuple):
    host: str  # an IPv6 address keeps its brackets
    port: int

    def __str__(self) -> str:
        return f"{self.host}:{self.port}"


@dataclass(frozen=True, slots=True)
class Settings:
    model: str
    revision: str | None
    listen: Address
    device: str
    dtype: str
    quantize: str
    attention: str
    threads: int | None
    page_size: int | None
    cache_pages: int | None
    cache_memory: int | None  # bytes
    max_context: int | None
    default_max_tokens: int
    max_running: int | None
    max_queue: int
    max_queue_time: float
    step_tokens: int | None
    step_timeout: float
    stall_timeout: float
    drain_timeout: float
    overcommit: float
    speculate: int
    metrics_listen: Address | None
    tls_cert: Path | None
    tls_key: Path | None
    tls_client_ca: Path | None
    api_keys_file: Path | None
    log_level: str
    log_format: str
