"""One request's fault is its own, and the worker's is nobody's."""

import os
import signal

import psutil
import pytest

import pagewarden
from tests.support import faults
from tests.support.server import has_ended, wait_until
from tests.support.streams import bits, finish, ids


def crowd(count):
    """Seeded requests with a shared prefix, and each option that has state among them."""
    kinds = [
        {"repetition_penalty": 1.3, "frequency_penalty": 0.5},
        {"n": 2, "top_p": 0.9},
        {"negative_ids": ids(9, 5), "guidance_scale": 1.5},
        {"temperature": 0, "prompt_logprobs": True},
        {"regex": "[a-m]{30}[0-9]{200}", "n": 2, "ignore_eos": False},
    ]
    common = {"max_tokens": 40, "logprobs": 2, "ignore_eos": True}
    return [
        {"prompt_ids": ids(32) + ids(index, index), "seed": index, **common, **kinds[index % 5]}
        for index in range(count)
    ]


def start_all(client, requests):
    streams = [client.generate(**request) for request in requests]
    return [(stream, next(stream)) for stream in streams]


@pytest.mark.parametrize("blow", [signal.SIGKILL, signal.SIGSTOP], ids=["killed", "frozen"])
def test_sixteen_streams_go_on_unchanged_when_the_worker_is_lost(launch, switches, blow):
    server = launch(step_timeout=5, **switches.server_options).ready()
    client, requests = server.client, crowd(16)
    undisturbed = [bits(client.complete(**request, cache_salt="other")) for request in requests]

    with switches.on("slow"), switches.on("hold_start"):
        started = start_all(client, requests)
        os.kill(server.worker_pid, blow)
        assert server.wait_for("worker_lost")["running"] == 16
        assert not client.health()
        assert client.health("liveness")
        with pytest.raises(pagewarden.EngineUnavailableError):
            client.complete("Hi", max_queue_time=0)
        with pytest.raises(pagewarden.CacheBusyError, match="all of max_queue_time"):
            client.complete("Hi", max_queue_time=0.05)
        patient = client.generate(**requests[0], max_queue_time=600)
        wait_until(lambda: client.cache_stats().queued_requests)
    assert [bits(finish(*each)) for each in started] == undisturbed
    assert bits(finish(patient)) == undisturbed[0]
    assert client.health()
    assert server.assert_idle().worker_restarts == 1


def test_sixteen_streams_go_on_unchanged_when_overcommit_pauses_them(launch, server):
    requests = crowd(16)
    undisturbed = [bits(server.client.complete(**request)) for request in requests]
    tight = launch(cache_pages=24, overcommit=8).ready()
    streams = [tight.client.generate(**request, max_queue_time=600) for request in requests]
    assert [bits(finish(stream)) for stream in streams] == undisturbed
    assert tight.assert_idle().paused_requests > 0


@pytest.mark.parametrize("poison", [faults.RAISES, faults.GIVES_NAN, faults.SEGFAULTS])
def test_a_request_that_breaks_the_model_fails_alone(faulty, switches, poison):
    client, requests = faulty.client, crowd(3)
    undisturbed = [bits(client.complete(**request)) for request in requests]
    with switches.on("slow"):
        started = start_all(client, requests)
        with pytest.raises(pagewarden.InternalError):
            client.complete("Hi", max_tokens=9, seed=poison, ignore_eos=True)
    assert [bits(finish(*each)) for each in started] == undisturbed
    wait_until(client.health)


def test_when_no_worker_will_start_streams_end_and_the_process_fails(launch, switches):
    server = launch(**switches.server_options).ready()
    with switches.on("slow"), switches.on("die_at_start"):
        [(stream, _)] = start_all(server.client, crowd(1))
        os.kill(server.worker_pid, signal.SIGKILL)
        with pytest.raises(pagewarden.EngineUnavailableError):
            list(stream)
        assert server.process.wait(60) == 1
    assert len(server.logged("worker_start_failed")) == 5


def test_a_worker_that_fails_every_step_is_replaced_and_then_given_up_on(launch, switches):
    server = launch(**switches.server_options).ready()
    with switches.on("fail_every_step"):
        with pytest.raises(pagewarden.InternalError):
            server.client.complete("Hi")
        assert server.process.wait(240) == 1
    assert len(server.logged("worker_restarted")) == 5


def test_requests_that_break_the_model_do_not_use_up_its_restarts(faulty):
    restarts = faulty.client.cache_stats().worker_restarts
    for _ in range(8):
        with pytest.raises(pagewarden.InternalError):
            faulty.client.complete("Hi", seed=faults.RAISES, ignore_eos=True)
    assert faulty.client.cache_stats().worker_restarts == restarts


def test_a_replacement_that_hangs_while_loading_is_replaced_too(launch, switches):
    server = launch(step_timeout=1, **switches.server_options).ready()
    with switches.on("hold_start"):
        os.kill(server.worker_pid, signal.SIGKILL)
        assert "too long" in server.wait_for("worker_start_failed")["cause"]
    wait_until(server.client.health)


@pytest.mark.skipif(not psutil.LINUX, reason="only Linux ends a stuck child with its parent")
def test_a_stuck_worker_does_not_outlive_its_server(launch, switches):
    server = launch(**switches.server_options).ready()
    with switches.on("hold_step"), server.client.generate("Hi"):
        wait_until(lambda: server.client.cache_stats().used_pages)
        server.process.kill()
        wait_until(lambda: has_ended(server.worker_pid))
