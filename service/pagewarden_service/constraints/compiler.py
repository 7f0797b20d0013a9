"""Has a request's constraint compiled into a grammar before admission."""

import pickle
import signal
import subprocess
import sys
from contextlib import suppress
from dataclasses import dataclass

from pagewarden_engine.api import Vocabulary
from pagewarden_service import errors, limits

_CHECKER = [sys.executable, "-P", "-m", "pagewarden_service.constraints.checker"]
# Out of time, out of stack, or a failed allocation.
_TOO_COMPLEX = {-signal.SIGPROF, -signal.SIGSEGV, -signal.SIGBUS, -signal.SIGABRT}


@dataclass(frozen=True, slots=True)
class Constraint:
    kind: str  # the name of the field that is set
    sources: tuple[str, ...]  # one, or a choice's options

    @property
    def path(self) -> str:
        return f"constraint.{self.kind}"


@dataclass(frozen=True, slots=True)
class Refusal:
    rule: str


class ConstraintCompiler:
    """Starts the checker process at first use, and again if it ends. For one thread at a time."""

    def __init__(self, vocabulary: Vocabulary) -> None:
        self._vocabulary = vocabulary
        self._process: subprocess.Popen[bytes] | None = None

    def compile(self, constraint: Constraint) -> str:
        """Returns the grammar, or raises INVALID_REQUEST."""
        reply = self._ask(constraint)
        if isinstance(reply, Refusal):
            raise errors.invalid_request(errors.Violation(constraint.path, errors.clip(reply.rule)))
        return reply

    def _ask(self, constraint: Constraint) -> str | Refusal:
        messages: list[object] = [constraint]
        if self._process is None or self._process.poll() is not None:
            self._process = subprocess.Popen(
                _CHECKER,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.DEVNULL,  # the library's panics would quote the constraint
                start_new_session=True,
            )
            messages.insert(0, self._vocabulary)
        process = self._process
        assert process.stdin
        assert process.stdout
        with suppress(EOFError, BrokenPipeError, pickle.UnpicklingError):
            for message in messages:
                pickle.dump(message, process.stdin)
            process.stdin.flush()
            reply: str | Refusal = pickle.load(process.stdout)
            return reply

        if (status := process.wait()) not in _TOO_COMPLEX:
            raise RuntimeError(f"the constraint checker ended with status {status}")
        return Refusal(f"is too complex to compile in {limits.MAX_COMPILE_SECONDS} seconds")
