"""`pagewarden`, with a fault that a test can switch on behind each of several functions."""

import functools
import sys
import time

from pagewarden.cli import main
from pagewarden_engine.host import handle
from pagewarden_engine.scheduling.scheduler import Scheduler
from pagewarden_service import limits
from pagewarden_service.constraints.compiler import ConstraintCompiler
from pagewarden_service.rpc import servicer, transport
from pagewarden_service.rpc.health import Health
from pagewarden_service.rpc.reflection import Reflection
from pagewarden_service.text.codec import TextCodec
from pagewarden_service.text.stream import TextStream
from tests.support.faults import PlantedError, is_on


def plant(owner, name):
    """The switch "raise_NAME" makes the function raise, and "hold_NAME" makes it wait."""
    original = getattr(owner, name)

    @functools.wraps(original)
    def faulty(*arguments, **keywords):
        while is_on(f"hold_{name}"):
            time.sleep(0.005)
        if is_on(f"raise_{name}"):
            raise PlantedError
        return original(*arguments, **keywords)

    setattr(owner, name, faulty)


handle.WORKER_COMMAND = [sys.executable, "-m", "tests.support.faulty_worker"]
for name in ("validate", "cache_stats", "model_info"):
    plant(servicer, name)
plant(servicer.Checks, "request_id")
plant(TextCodec, "encode_prompt")
plant(TextCodec, "decode")
plant(ConstraintCompiler, "compile")
plant(TextStream, "push")
plant(Health, "_status")
plant(Reflection, "ServerReflectionInfo")
plant(Scheduler, "apply")
plant(Scheduler, "submit")
if is_on("quick_pings"):
    transport.PING_AFTER_MS = transport.PING_TIMEOUT_MS = 1000
if is_on("short_lived_connections"):
    transport.CONNECTION_AGE_MS = 500
if is_on("little_room_for_the_unread"):
    limits.LATE_ANSWER_BYTES, limits.UNREAD_REPLY_BYTES = 0, 32 * 2**20
if is_on("pretend_public"):
    transport.is_loopback = lambda address: False
main()
