import os

import pytest
import structlog

from pagewarden_service.telemetry.log_sink import MAX_BACKLOG_BYTES, LogSink
from pagewarden_service.telemetry.logs import BURST, LINES_PER_SECOND, RepeatLimiter


def test_repeats_are_dropped_counted_and_let_through_again():
    now = 0.0
    limiter = RepeatLimiter(lambda: now)

    def log(outcome="CACHE_BUSY", **fields):
        return limiter(None, "info", {"event": "request", "outcome": outcome, **fields})

    for _ in range(BURST):
        assert "suppressed" not in log()
    for _ in range(7):
        with pytest.raises(structlog.DropEvent):
            log()
    assert log("INVALID_REQUEST")
    assert log(tenant="another")
    assert "always" not in log(always=True)
    now += 1 / LINES_PER_SECOND
    assert log()["suppressed"] == 7


def test_a_line_is_written_before_the_call_returns(tmp_path):
    with (tmp_path / "log").open("w") as file:
        LogSink(file.fileno()).write_line("last words")
        assert (tmp_path / "log").read_text() == "last words\n"


def test_a_reader_that_stalls_blocks_nobody_and_later_gets_whole_lines_in_order():
    reading, writing = os.pipe()
    sink, count = LogSink(writing), MAX_BACKLOG_BYTES // 500
    for index in range(count):
        sink.write_line(f"{index:0999}")
    assert 0 < sink.lost_lines < count
    with os.fdopen(reading) as reader:
        kept = count - sink.lost_lines
        assert [int(reader.readline()) for _ in range(kept)] == list(range(kept))

    sink.write_line("nobody is reading")
    assert sink.lost_lines == count - kept + 1
    os.close(writing)
