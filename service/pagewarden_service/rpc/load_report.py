"""The ORCA report by which gRPC's weighted_round_robin weighs this replica."""

import math
import struct
import time

from pagewarden_service.streaming.outcome import Outcome

TRAILER = "endpoint-load-metrics-bin"
_MEMORY_SECONDS = 5.0
# Doubles of xds.data.orca.v3.OrcaLoadReport. Its package would overwrite the google namespace.
_RPS, _EPS, _APPLICATION_UTILIZATION = 6, 7, 9
_DOUBLE = struct.Struct("<Bd")  # a tag of wire type 1, and the value


class LoadReport:
    """A balancer's weight is rps / (utilization + eps / rps).

    Utilization is the part of the pool, or of the running places, that requests held or waited for.
    It passes 1 when there is a queue, so the weight falls as waits grow.
    """

    def __init__(self) -> None:
        self._served = self._refused = self._demand = 0.0  # sums that fade with age
        self._updated_at = time.monotonic()

    def note(self, outcome: Outcome, total_pages: int, max_running: int) -> None:
        fading = math.exp((self._updated_at - outcome.ended_at) / _MEMORY_SECONDS)
        self._updated_at = outcome.ended_at
        request = outcome.request
        self._served = self._served * fading + bool(request and request.admitted_at)
        self._refused = self._refused * fading + (outcome.name == "CACHE_BUSY")
        self._demand *= fading
        if request:
            part = max(request.required_pages / total_pages, request.spec.sequences / max_running)
            self._demand += part * (outcome.computed_until - request.submitted_at)

    def trailer(self) -> tuple[str, bytes]:
        sums = {_RPS: self._served, _EPS: self._refused, _APPLICATION_UTILIZATION: self._demand}
        return TRAILER, b"".join(
            _DOUBLE.pack(field << 3 | 1, value / _MEMORY_SECONDS) for field, value in sums.items()
        )
