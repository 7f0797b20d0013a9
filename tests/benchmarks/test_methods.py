import asyncio
import math
from types import SimpleNamespace
from unittest.mock import AsyncMock

import pytest
import torch

from benchmarks.compare.limits import Limits, ceiling, measure_limits
from benchmarks.features.scheduling import Size, SteadyLoad
from benchmarks.features.speculation import TASKS, compare, repeated_share
from benchmarks.harness.checkpoint import Checkpoint
from benchmarks.harness.errors import BenchmarkError
from benchmarks.harness.peer import Answer, Arrival
from benchmarks.harness.workloads import Workload
from benchmarks.quality.accuracy import divergence

# Its layer has 4 * 8 * 8 + 3 * 8 * 16 = 640 weights, and its head 80. A cached token is 32 bytes.
MODEL = Checkpoint(
    None,
    {
        "hidden_size": 8,
        "intermediate_size": 16,
        "num_hidden_layers": 1,
        "num_attention_heads": 2,
        "vocab_size": 10,
    },
)


def test_the_arithmetic_limit_counts_a_common_prefix_once():
    workload = Workload("", streams=2, prefix=2, prompt=1, output=2)
    keys_seen = [1, 2, 3, 4, 3, 4]
    operations = 2 * (len(keys_seen) * 640 + 4 * 80 + sum(keys_seen) * 2 * 8)
    limit = ceiling(Limits(math.inf, operations), MODEL, workload, weight_bytes=2)
    assert (limit.rate, limit.set_by) == (4, "arithmetic")


def test_the_bandwidth_limit_of_decoding_counts_the_cache():
    workload = Workload("", streams=1, prompt=100, output=3, decode_only=True)
    limit = ceiling(Limits(2 * 720 + (101 + 102) * 32, math.inf), MODEL, workload, weight_bytes=1)
    assert (limit.rate, limit.set_by) == (2, "bandwidth")


def test_a_missing_compiler_is_named(monkeypatch, tmp_path):
    monkeypatch.setenv("CC", str(tmp_path / "no-cc"))
    with pytest.raises(BenchmarkError, match=r"no-cc.*--no-limits"):
        measure_limits(1)


def test_divergence_is_weighted_by_the_truth():
    expected = torch.tensor([[0.9, 0.1], [0.3, 0.7]]).log()
    found = torch.tensor([[0.4, 0.6], [0.3, 0.7]]).log() + 5
    nats = 0.9 * math.log(0.9 / 0.4) + 0.1 * math.log(0.1 / 0.6)
    result = divergence(expected, found)
    assert (result.mean, result.largest) == pytest.approx((nats / 2, nats), rel=1e-5)
    assert result.same_top_token == 0.5


def test_the_scheduler_stays_loaded_as_requests_come_and_go():
    load = SteadyLoad(Size(pages=64, queue=5, streams=3))
    first = set(load.scheduler.running)
    load.seconds_per_token(1000)
    assert len(load.scheduler.running) == 3
    assert len(load.scheduler.waiting) >= 2  # the last step's endings are not yet replaced
    assert first.isdisjoint(load.scheduler.running)
    assert load.scheduler.totals.cached_tokens == 0


def test_repeats_are_counted_in_the_output_only():
    assert repeated_share([1, 2, 3, 1, 2, 3], [4, 5, 6, 7]) == 0
    assert repeated_share([1, 2, 3, 4], [1, 2, 3, 4]) == 0.5
    assert repeated_share([1], [7] * 10) == 0.7


def server(token_ids, seconds):
    answer = Answer(token_ids, 1, 0, 2, [Arrival(1, 1), Arrival(seconds, 1)])
    return SimpleNamespace(
        program=SimpleNamespace(cpu_seconds=lambda: 0),
        client=SimpleNamespace(tokenize=AsyncMock(return_value=[1]), detokenize=AsyncMock()),
        answer=AsyncMock(return_value=answer),
    )


def test_faster_speculation_gives_ratios_above_one_whichever_goes_first():
    pair = asyncio.run(compare([server([5, 6], 3), server([5, 6], 2)], TASKS["copy"], turn=1))
    assert (pair.decode_ratio, pair.request_ratio) == (2, 1.5)


def test_speculation_that_changes_the_answer_gives_no_figure():
    with pytest.raises(BenchmarkError, match="changed an answer"):
        asyncio.run(compare([server([5, 6], 3), server([5, 7], 2)], TASKS["copy"], turn=0))
