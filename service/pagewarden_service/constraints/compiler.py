"""Has a request's constraint compiled into a grammar before admission."""

import pickle
import signal
import socket
import struct
import subprocess
import sys
import weakref
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TypeVar

import psutil
import structlog

from pagewarden_engine.api import Vocabulary
from pagewarden_service import errors, limits

log = structlog.get_logger()

LENGTH = struct.Struct("<I")
MEMORY_BYTES = 512 * 2**20  # that the checker may take, beyond its tokenizer
_CHECKER = [sys.executable, "-P", "-m", "pagewarden_service.constraints.checker"]
# Out of time, out of stack, or a failed allocation.
_OVERWHELMED = {-signal.SIGPROF, -signal.SIGSEGV, -signal.SIGBUS, -signal.SIGABRT}
_STALL_SECONDS = 2.0

_T = TypeVar("_T")


@dataclass(frozen=True, slots=True)
class Constraint:
    kind: str  # the name of the field that is set
    sources: tuple[str, ...]  # one, or a choice's options

    @property
    def path(self) -> str:
        return f"constraint.{self.kind}"


@dataclass(frozen=True, slots=True)
class Parameters:
    """The schema of one tool's arguments."""

    path: str
    schema: str
    strict: bool


@dataclass(frozen=True, slots=True)
class Reply:
    """A grammar with calls or reasoning in it, and what fills its gaps."""

    path: str
    outline: str  # Lark, which leaves arguments_0, arguments_1 and so on, and @answer, undefined
    notation: str  # of the arguments
    tools: tuple[Parameters, ...]
    answer: Constraint | None

    @property
    def sources(self) -> tuple[str, ...]:
        answer = self.answer.sources if self.answer else ()
        return self.outline, *(tool.schema for tool in self.tools), *answer


@dataclass(frozen=True, slots=True)
class Compiled:
    grammar: str
    # For each tool, in a notation without quotes: see BareArguments.json_starts.
    json_starts: list[dict[str | None, str]] = field(default_factory=list)


@dataclass(frozen=True, slots=True)
class Refusal:
    rule: str
    path: str = ""  # if one part of a Reply is at fault


TOO_COMPLEX = Refusal(
    f"is too complex to compile in {limits.MAX_COMPILE_SECONDS} seconds "
    f"and {MEMORY_BYTES // 2**20} MiB"
)


class ConstraintCompiler:
    """Starts the checker at first use, and again if it ends or stalls. For one thread at a time."""

    def __init__(self, vocabulary: Vocabulary) -> None:
        self._vocabulary = vocabulary
        self._checker: _Checker | None = None

    def compile(self, constraint: Constraint | Reply) -> Compiled:
        """Raises INVALID_REQUEST."""
        try:
            reply = self._ask(constraint)
        except _CheckerLostError as error:  # through no fault of this constraint, as far as we know
            log.warning("checker_replaced", cause=str(error))
            reply = self._ask(constraint)
        if isinstance(reply, Refusal):
            path = reply.path or constraint.path
            raise errors.invalid_request(errors.Violation(path, errors.clip(reply.rule)))
        return reply

    def _ask(self, constraint: Constraint | Reply) -> Compiled | Refusal:
        checker, self._checker = self._checker, None
        messages = [constraint] if checker else [self._vocabulary, constraint]
        checker = checker or _Checker()
        try:
            reply = checker.exchange(b"".join(map(pickle.dumps, messages)))
        except TimeoutError:
            checker.end()
            raise _CheckerLostError("the constraint checker stopped running") from None
        except (EOFError, ConnectionError):
            if (status := checker.end()) in _OVERWHELMED:
                return TOO_COMPLEX
            raise _CheckerLostError(f"the constraint checker ended with status {status}") from None
        self._checker = checker
        return reply


class _CheckerLostError(Exception):
    pass


class _Checker:
    def __init__(self) -> None:
        self._socket, theirs = socket.socketpair()
        self._socket.settimeout(_STALL_SECONDS)
        with theirs:
            self._process = subprocess.Popen(
                _CHECKER,
                stdin=theirs.fileno(),
                stdout=theirs.fileno(),
                stderr=subprocess.DEVNULL,  # the library's panics would quote the constraint
                # Out of Ctrl-C's reach. Unlike a session, a stopped group is hung up when orphaned.
                process_group=0,
            )
        self.end = weakref.finalize(self, _end, self._process, self._socket)

    def exchange(self, request: bytes) -> Compiled | Refusal:
        unsent = memoryview(request)
        while unsent:
            unsent = unsent[self._while_it_runs(self._socket.send, unsent) :]
        [length] = LENGTH.unpack(self._read(LENGTH.size))
        reply: Compiled | Refusal = pickle.loads(self._read(length))
        return reply

    def _read(self, count: int) -> bytearray:
        data = bytearray()
        while len(data) < count:
            if not (piece := self._while_it_runs(self._socket.recv, count - len(data))):
                raise EOFError
            data += piece
        return data

    def _while_it_runs(self, transfer: Callable[..., _T], argument: object) -> _T:
        """Waits for as long as the checker gets CPU time, so a busy machine is no fault."""
        process = psutil.Process(self._process.pid)
        while True:
            spent = process.cpu_times()
            try:
                return transfer(argument)
            except TimeoutError:
                if process.cpu_times() == spent:
                    raise


def _end(process: subprocess.Popen[bytes], connection: socket.socket) -> int:
    connection.close()
    process.kill()  # one that is already ending keeps its status
    return process.wait()
