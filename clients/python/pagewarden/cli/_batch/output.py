"""The output file, and the folder beside it where a record waits for its turn.

A record is in the folder or in the file as soon as its line is done, and leaves the folder only
after it is in the file. So a kill at any moment loses no record but the one being written.
"""

import contextlib
import fcntl
import os
import re
from collections import deque
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Self

import click

from pagewarden.cli._batch.lines import Line
from pagewarden.cli._batch.records import Record, is_torn_record, read_records

_WAITING_NAME = re.compile(r"([1-9][0-9]*)\.json")


class Output:
    """Locked for as long as it is open. `resume` comes first, and then `expect` and `add`."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._folder = Path(f"{os.path.realpath(path)}.pending")
        if self._folder.exists() and not path.exists():
            raise click.ClickException(
                f"{self._folder} belongs to a run whose {path} is gone. "
                "Put that file back, or delete the folder to start afresh."
            )
        self._descriptor = os.open(path, os.O_RDWR | os.O_CREAT, 0o666)
        try:
            fcntl.flock(self._descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            os.close(self._descriptor)
            raise click.ClickException(f"Another run is writing {path}.") from None
        self._size = 0  # bytes of whole records
        self._expected: deque[int] = deque()  # lines that have begun, and are not in the file
        self._waiting: set[int] = set()  # lines whose records are in the folder
        self._last_line = 0  # in the file

    def resume(self, lines: Iterable[Line]) -> Iterator[Record]:
        """Yields what earlier runs finished. Nothing is mended until all of it fits `lines`."""
        unread = iter(lines)
        with open(self._descriptor, "rb", closefd=False) as file:
            for record in read_records(file, self.path):
                self._check(record, next(unread, None))
                self._last_line = record.line
                yield record
            self._size = file.tell()
            torn = file.read()

        in_folder = self._lines_in_folder()
        unmatched = {number for number in in_folder if number > self._last_line}
        line = next(unread, None)
        if torn and not (line and is_torn_record(torn, line)):
            raise self._mismatch("its last line is not the record of the input's next line")
        while unmatched:
            number = min(unmatched) if line is None else line.number
            if number in unmatched:
                unmatched.remove(number)
                if waiting := self._read_waiting(number):
                    self._check(waiting, line)
                    self._waiting.add(number)
                    yield waiting
            line = next(unread, None)

        if torn:
            os.ftruncate(self._descriptor, self._size)
        if self._size and os.pread(self._descriptor, 1, self._size - 1) != b"\n":
            self._append(b"\n")
        for number in in_folder - self._waiting:
            self._place(number).unlink()

    @property
    def backlog(self) -> int:
        """How far the newest line that has begun is ahead of the file."""
        return len(self._expected)

    def expect(self, line: Line) -> bool:
        """Gives the line the next place in the file. False if an earlier run has finished it."""
        if line.number <= self._last_line:
            return False
        is_new = line.number not in self._waiting
        self._expected.append(line.number)
        self._move_waiting()
        return is_new

    def add(self, record: Record) -> None:
        if record.line == self._expected[0]:
            self._append(record.encode())
            self._last_line = self._expected.popleft()
            self._move_waiting()
        else:
            self._folder.mkdir(exist_ok=True)
            self._place(record.line).write_bytes(record.encode())
            self._waiting.add(record.line)

    def sync(self) -> None:
        os.fsync(self._descriptor)

    def _move_waiting(self) -> None:
        while self._expected and self._expected[0] in self._waiting:
            place = self._place(self._expected[0])
            self._append(place.read_bytes())
            self._last_line = self._expected.popleft()
            self._waiting.remove(self._last_line)
            place.unlink()

    def _append(self, data: bytes) -> None:
        # At an offset, so that nothing can land after the remains of a write that failed.
        written = 0
        while written < len(data):
            written += os.pwrite(self._descriptor, data[written:], self._size + written)
        self._size += written

    def _check(self, record: Record, line: Line | None) -> None:
        if line is None or not record.is_of(line):
            number = record.line if line is None else min(record.line, line.number)
            raise self._mismatch(f"line {number:,} of the input is not what it was")

    def _mismatch(self, evidence: str) -> click.ClickException:
        return click.ClickException(
            f"{self.path} was made from another input: {evidence}. Restore the input, or name a "
            f"new output, with --reuse {self.path} if only failed lines have changed."
        )

    def _read_waiting(self, number: int) -> Record | None:
        """None if it is torn."""
        data = self._place(number).read_bytes()
        return Record.decode(data) if data.endswith(b"\n") else None

    def _place(self, number: int) -> Path:
        return self._folder / f"{number}.json"

    def _lines_in_folder(self) -> set[int]:
        files = self._folder.iterdir() if self._folder.exists() else ()
        return {int(name[1]) for file in files if (name := _WAITING_NAME.fullmatch(file.name))}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        with contextlib.suppress(OSError):  # it is absent, or records still wait in it
            self._folder.rmdir()
        os.close(self._descriptor)
