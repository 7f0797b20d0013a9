import pytest
import structlog

from pagewarden_service.logs import BURST, LINES_PER_SECOND, RepeatLimiter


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
    assert "always" not in log(always=True)
    now += 1 / LINES_PER_SECOND
    assert log()["suppressed"] == 7
