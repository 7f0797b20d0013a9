from collections import Counter

from tests.simulation.world import simulate


def test_the_ledger_balances_after_every_step_and_every_stream_is_right():
    seen = sum(map(simulate, range(300)), Counter())
    # A history that no longer reaches these would pass without proving anything.
    for event in (
        *("ended", "too_big", "no_wait", "queue_full", "queue_timeout", "evicted"),
        *("cached_tokens", "crashes", "resumed", "at_fault"),
        *("cancel_queued", "cancel_running", "cancel_paused", "cancel_ending"),
    ):
        assert seen[event] > 0, event
