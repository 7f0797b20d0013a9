"""Calls a function in a fresh process, whose end gives back all the device memory that it took."""

import multiprocessing
from collections.abc import Callable
from multiprocessing.connection import Connection
from typing import TypeVar

from benchmarks.harness.errors import BenchmarkError
from pagewarden_engine.errors import RequestError, StartupError

_T = TypeVar("_T")
_EXIT_TIMEOUT = 10  # seconds


def run_apart(work: Callable[[], _T], timeout: float) -> _T:
    context = multiprocessing.get_context("spawn")  # CUDA does not survive a fork
    ours, theirs = context.Pipe(duplex=False)
    process = context.Process(target=_answer, args=(work, theirs))
    process.start()
    try:
        theirs.close()
        if not ours.poll(timeout):
            raise BenchmarkError(f"It did not finish in {timeout:g} seconds.")
        answer: _T | BenchmarkError = ours.recv()
        process.join(_EXIT_TIMEOUT)
    except EOFError:
        process.join(_EXIT_TIMEOUT)
        raise BenchmarkError(f"Its process ended with status {process.exitcode}.") from None
    finally:
        process.kill()
        process.join()
        ours.close()
    if isinstance(answer, BenchmarkError):
        raise answer
    return answer


def _answer(work: Callable[[], object], connection: Connection) -> None:
    try:
        answer = work()
    except (BenchmarkError, StartupError) as error:
        answer = BenchmarkError(str(error))
    except RequestError as error:
        answer = BenchmarkError(f"The pool has no room for the workload: {error!r}.")
    connection.send(answer)
