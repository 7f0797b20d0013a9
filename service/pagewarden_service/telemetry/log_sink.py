"""Where log lines go. Whatever reads them may stall or vanish, and serving must not notice.

logging's QueueListener would write every line later. Here an incident is in the log before its
client has the id, and a process that is killed for its memory leaves its last lines.
"""

import os
import select
import threading

MAX_BACKLOG_BYTES = 4 * 2**20


class LogSink:
    """Writes at once if that cannot block. Otherwise a thread waits, behind a bounded backlog."""

    def __init__(self, descriptor: int) -> None:
        self.lost_lines = 0
        self._descriptor = descriptor
        self._backlog = bytearray()
        self._lock = threading.Lock()

    def write_line(self, line: str) -> None:
        with self._lock:
            if len(self._backlog) > MAX_BACKLOG_BYTES:
                self.lost_lines += 1
                return
            is_draining = bool(self._backlog)
            self._backlog += line.encode(errors="backslashreplace") + b"\n"
            if not is_draining and not self._write_backlog():
                threading.Thread(target=self._drain, daemon=True).start()

    debug = info = warning = error = critical = write_line  # what structlog calls

    def _write_backlog(self) -> bool:
        """Returns whether it is all gone."""
        try:
            while self._backlog and self._wait_until_writable(0):
                # A pipe that is writable has room for this much.
                del self._backlog[: os.write(self._descriptor, self._backlog[: select.PIPE_BUF])]
        except OSError:  # the reader has gone, or the disk is full
            self.lost_lines += self._backlog.count(b"\n")
            self._backlog.clear()
        return not self._backlog

    def _drain(self) -> None:
        while True:
            self._wait_until_writable(None)
            with self._lock:
                if self._write_backlog():
                    return

    def _wait_until_writable(self, seconds: float | None) -> bool:
        return bool(select.select([], [self._descriptor], [], seconds)[1])
