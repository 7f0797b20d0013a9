import asyncio
import random
import sys
from types import SimpleNamespace
from unittest.mock import AsyncMock

import psutil
import pytest

from benchmarks.compare.agreement import check_agreement
from benchmarks.compare.field import Contender
from benchmarks.compare.limits import Limits
from benchmarks.compare.report import Report
from benchmarks.compare.throughput import Run, measure, run_once
from benchmarks.features.memory import Held
from benchmarks.harness.errors import BenchmarkError
from benchmarks.harness.latency import Latency, decode_rate
from benchmarks.harness.peer import Answer, Arrival
from benchmarks.harness.processes import running, wait_until_idle
from benchmarks.harness.workloads import WORKLOADS, Workload

SMALL = Workload("small", streams=1, prompt=5, output=3)
LONG = Workload("long", streams=1, prompt=5, output=3, decode_only=True)


class RecordingPeer:
    def __init__(self, name, calls, *, token=0, shortfall=0, caches=True):
        self.program = SimpleNamespace(name=name, cpu_seconds=lambda: 0)
        self._calls, self._token, self._shortfall = calls, token, shortfall
        self._caches = caches

    async def generate(self, prompt, max_tokens, top_p=None):
        self.top_p = top_p
        call = self.program.name, tuple(prompt)
        cached = len(prompt) - 1 if self._caches and call in self._calls else 0
        self._calls.append(call)
        written = max_tokens - self._shortfall
        arrivals = [Arrival(9 + index / 4, 1) for index in range(written)]
        return Answer([self._token] * written, len(prompt), cached, written, arrivals)


def test_what_each_workload_counts():
    counted = {
        name: workload.counted_tokens
        for name, workload in WORKLOADS.items()
        if not workload.decode_only
    }
    assert counted == {
        "single": 128,
        "batch": 1024,
        "sampled": 1024,
        "prefill": 2048,
        "shared": 512,
    }


def test_streams_share_a_prefix_that_is_new_each_run():
    rng = random.Random(0)
    first, second = (WORKLOADS["shared"].draw_prompts(rng, 1000) for _ in range(2))
    assert len({tuple(prompt[:512]) for prompt in first}) == 1
    assert len({tuple(prompt[512:]) for prompt in first}) == 16
    assert first[0][:16] != second[0][:16]


def test_servers_take_turns_on_the_same_fresh_prompts():
    calls = []
    peers = [RecordingPeer(name, calls) for name in "ab"]
    rates = asyncio.run(measure(peers, [SMALL], runs=3, vocab_size=1000, progress=print))
    names, prompts = zip(*calls[-6:], strict=True)
    assert "".join(names) == "abbaab"
    assert prompts[::2] == prompts[1::2]
    assert len(set(prompts)) == 3
    assert [len(runs) for runs in rates["small"].values()] == [3, 3]


def test_a_long_prompt_is_read_once_and_not_timed():
    calls = []
    peers = [RecordingPeer("a", calls)]
    runs = asyncio.run(measure(peers, [LONG], runs=2, vocab_size=1000, progress=print))
    assert [run.rate for run in runs["long"]["a"]] == [4, 4]
    assert calls[-3:] == [calls[-1]] * 3


def test_a_long_prompt_that_is_read_again_gives_no_figure():
    with pytest.raises(BenchmarkError, match="read the prompt again"):
        asyncio.run(run_once(RecordingPeer("a", [], caches=False), LONG, [[1] * 5]))


def test_merged_tokens_share_a_wait_but_do_not_hide_it():
    streams = [[Arrival(1, 2), Arrival(9, 4), Arrival(10, 1)], [Arrival(2, 1)], [Arrival(7, 1)]]
    assert Latency.of(streams) == Latency(2, 7, between_median=2, between_p99=8)
    assert Latency.of(streams[1:]).between_median is None
    assert decode_rate(streams[0]) == 5 / 9
    with pytest.raises(BenchmarkError, match="one message"):
        decode_rate(streams[1])


def test_the_99th_percentile_is_the_nearest_rank():
    assert Latency.of([[Arrival(seconds, 1)] for seconds in range(1, 201)]).first_p99 == 198


def test_a_short_answer_gives_no_figure():
    with pytest.raises(BenchmarkError, match="wrote 2, not 5 and 3"):
        asyncio.run(run_once(RecordingPeer("a", [], shortfall=1), SMALL, [[1] * 5]))


def test_only_the_sampled_workload_samples():
    peer = RecordingPeer("a", [])
    for name, top_p in (("sampled", 0.9), ("batch", None)):
        asyncio.run(run_once(peer, WORKLOADS[name], [[1]]))
        assert peer.top_p == top_p


def test_a_near_tie_is_the_same_model_and_an_unlikely_token_is_not():
    async def complete(prompt_ids, **_):
        logprob = [-1, -1.25, -4][prompt_ids[-1]]
        return SimpleNamespace(prompt_logprobs=[SimpleNamespace(logprob=logprob)])

    ours, close, far = (RecordingPeer(name, [], token=token) for token, name in enumerate("abc"))
    ours.client = SimpleNamespace(tokenize=AsyncMock(return_value=[0] * 20), complete=complete)
    assert asyncio.run(check_agreement(ours, [close], same_weights=True)) == {"b": 0.25}
    with pytest.raises(BenchmarkError, match=r"c does not run the same model.* 3\.0 nats"):
        asyncio.run(check_agreement(ours, [close, far], same_weights=True))
    assert asyncio.run(check_agreement(ours, [far], same_weights=False)) == {"c": 3}


def test_ratios_are_to_each_peers_best_and_never_count_pagewarden_as_a_peer():
    servers = {  # rates, and the gap between tokens
        "pagewarden": ([1, 30, 40], 0.5),
        "released": ([60], 1),
        "split": ([10, 10, 99], 0.25),
        "unified": ([20] * 3, 1),
        "ov": ([15], 0.125),
    }
    runs = {
        name: [Run(rate, [[Arrival(1, 1), Arrival(1 + gap, 1)]]) for rate in rates]
        for name, (rates, gap) in servers.items()
    }
    report = Report(
        "model",
        "",
        "cpu",
        2,
        notes=[],
        peers={"llama-server": ["split", "unified"], "OpenVINO": ["ov"]},
        runs={"single": runs},
        bytes_read={"single": {"pagewarden": 1e8}},
        shortfalls={},
        resident=dict.fromkeys(servers, 0),
        limits=Limits(1e9, 1e9),
    )
    figures = report.to_json()
    expected = {"the fastest peer": 1.5, "llama-server": 1.5, "OpenVINO": 2, "released": 0.5}
    assert figures["ratios"]["single"]["pagewarden"] == expected
    assert figures["gap_ratios"]["single"] == {"pagewarden": 2, "released": 4}
    assert figures["bandwidth_shares"] == {"single": {"pagewarden": 0.2}}
    assert "|pagewarden|single|1.50|1.50|2.00||0.50|2.00|" in report.to_markdown().replace(" ", "")


def test_a_contender_may_name_a_python():
    assert Contender.parse("old=/bin/python --a=1") == Contender("old", ["--a=1"], "/bin/python")
    assert Contender.parse("new=--a 'b c'") == Contender("new", ["--a", "b c"], sys.executable)
    with pytest.raises(ValueError, match="NAME="):
        Contender.parse("--quantize=int8")


def test_a_peak_during_loading_gets_no_credit_for_the_pool():
    assert Held.of(resident=360, peak_loading=400, peak=420, pool=50) == Held(310, 400, 400)


def test_a_server_that_spins_is_caught():
    with (
        running("spinner", [sys.executable, "-c", "while True: pass"]) as program,
        pytest.raises(BenchmarkError, match="spinner"),
    ):
        asyncio.run(wait_until_idle([program], patience=0))


def test_a_server_that_exits_is_quoted():
    async def never():
        return False

    with (
        running("server", [sys.executable, "-c", "raise SystemExit('no model')"]) as program,
        pytest.raises(BenchmarkError, match="status 1:\nno model"),
    ):
        asyncio.run(program.wait_until(never))


def test_children_are_stopped_too():
    with running("parent", ["sh", "-c", "sleep 600 & wait"]) as program:

        async def has_child():
            return bool(program.descendants())

        asyncio.run(program.wait_until(has_child))
        (child,) = program.descendants()
    _, alive = psutil.wait_procs([child], timeout=5)
    assert all(process.status() == psutil.STATUS_ZOMBIE for process in alive)
