import asyncio
import json
import math
from types import SimpleNamespace
from unittest.mock import AsyncMock

import pytest
import torch
from safetensors.torch import save_file

from benchmarks.compare.limits import measure_limits
from benchmarks.features.scheduling import Size, SteadyLoad
from benchmarks.features.speculation import TASKS, compare, repeated_share
from benchmarks.harness.errors import BenchmarkError
from benchmarks.harness.peer import Answer, Arrival
from benchmarks.harness.sizes import Sizes
from benchmarks.harness.workloads import Workload
from benchmarks.quality.accuracy import divergence
from pagewarden_engine.checkpoint.config import read_model_config
from pagewarden_engine.model.decoder import parameter_shapes


def write_model(folder, **settings):
    """Its layer has 4 * 8 * 8 + 3 * 8 * 16 = 640 weights, its head 80, and its norms 24."""
    config = {
        "model_type": "llama",
        "hidden_size": 8,
        "intermediate_size": 16,
        "num_hidden_layers": 1,
        "num_attention_heads": 2,
        "num_key_value_heads": 2,
        "vocab_size": 10,
    }
    (folder / "config.json").write_text(json.dumps(config | settings))
    shapes = parameter_shapes(read_model_config(folder))
    tensors = {name: torch.zeros(shape, dtype=torch.float16) for name, shape in shapes.items()}
    save_file(tensors, folder / "model.safetensors")
    return str(folder)


@pytest.mark.parametrize(
    ("settings", "flags", "weights", "cache"),
    [
        ({"tie_word_embeddings": True}, [], 2 * 744, 32 * 101.5),
        ({}, [], 2 * (744 + 8), 32 * 101.5),  # one row of the embedding
        ({}, ["--quantize=int4", "--cache-dtype", "int8"], 360 + 85 + 8.5 + 48, 24 * 101.5),
        ({"model_type": "mistral", "sliding_window": 10}, [], 2 * 752, 32 * 10),
        (
            {"model_type": "mixtral", "num_local_experts": 4, "num_experts_per_tok": 1},
            [],
            2 * (752 + 32),  # with the router
            32 * 101.5,
        ),
    ],
)
def test_only_what_a_token_reads_is_counted(tmp_path, settings, flags, weights, cache):
    sizes = Sizes.of(write_model(tmp_path, **settings), flags)
    workload = Workload("", streams=1, prompt=100, output=3)
    assert sizes.read_in_decoding(workload) == pytest.approx(weights + cache)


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
