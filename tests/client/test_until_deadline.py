"""Retries that go on for as long as the call's timeout allows."""

import asyncio
from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest
from google.rpc import error_details_pb2

import pagewarden
from tests.client.scripted import PATIENCE, ScriptedServer, piece, status
from tests.support.server import wait_until

PATIENT = {"retries": "until_deadline"}


def refusal(reason, milliseconds, message="No."):
    retry = error_details_pb2.RetryInfo()
    retry.retry_delay.FromMilliseconds(milliseconds)
    return status(reason, grpc.StatusCode.UNAVAILABLE, retry, message=message)


class Relenting(ScriptedServer):
    def Generate(self, request, context):
        if len(self.requests) == 12:
            self.messages, self.error = [piece("a", last=True)], None
        return super().Generate(request, context)


@pytest.mark.parametrize("has_rival", [False, True])
def test_rounds_follow_each_other_by_the_shortest_delay(connect, other, has_rival):
    server = Relenting()
    server.error, other.error = refusal("STARTING", 1), refusal("DRAINING", 3_600_000)
    other.set_ready(False)
    addresses = [server.address, other.address] if has_rival else [server.address]
    try:
        assert connect(addresses, **PATIENT).complete("Hi", timeout=PATIENCE).text == "a"
    finally:
        server.stop()
    assert len(server.requests) == 13


def test_the_delay_is_obeyed_and_the_deadline_names_the_last_refusal(connect, scripted):
    scripted.error = refusal("STARTING", 3_600_000, "Still loading.")
    client = connect(scripted.address, **PATIENT)
    assert client.health()
    with pytest.raises(pagewarden.DeadlineExceededError, match="Still loading") as caught:
        client.complete("Hi", timeout=0.7)
    assert isinstance(caught.value.last_refusal, pagewarden.StartingError)
    assert len(scripted.requests) == 1


def test_no_connection_is_waited_out_except_by_calls_for_every_replica(connect, dead_address):
    client = connect(dead_address, **PATIENT)
    with pytest.raises(pagewarden.DeadlineExceededError) as caught:
        client.model_info(timeout=0.5)
    assert caught.value.last_refusal.code == grpc.StatusCode.UNAVAILABLE
    for call in (client.health, client.list_requests, lambda: client.cancel("x")):
        with pytest.raises(pagewarden.TransportError, match="connect"):
            call()


@pytest.mark.parametrize(
    ("messages", "error"),
    [
        ([piece("a")], status("DRAINING")),
        ([], status("PROMPT_TOO_LONG", grpc.StatusCode.INVALID_ARGUMENT)),
        ([], status("REQUEST_CANCELLED", grpc.StatusCode.ABORTED)),
    ],
)
def test_what_has_begun_or_cannot_pass_is_sent_once(connect, scripted, messages, error):
    scripted.messages, scripted.error = messages, error
    with pytest.raises(pagewarden.PagewardenError):
        connect(scripted.address, **PATIENT).complete("Hi", timeout=PATIENCE)
    assert len(scripted.requests) == 1


def test_closing_the_client_ends_a_call_with_no_deadline(scripted):
    scripted.error = refusal("STARTING", 3_600_000)
    with ThreadPoolExecutor() as threads, pagewarden.Client(scripted.address, **PATIENT) as client:
        calls = [threads.submit(client.complete, "Hi"), threads.submit(client.cache_stats)]
        wait_until(lambda: scripted.requests and client.health())

    async def close_during_calls():
        async with pagewarden.AsyncClient(scripted.address, **PATIENT) as client:
            tasks = [asyncio.create_task(c) for c in (client.complete("Hi"), client.cache_stats())]
            await asyncio.sleep(0.1)
        return await asyncio.gather(*tasks, return_exceptions=True)

    errors = [call.exception() for call in calls] + asyncio.run(close_during_calls())
    assert [error.code for error in errors] == [grpc.StatusCode.CANCELLED] * 4


def test_a_misspelled_policy_is_refused():
    with pytest.raises(ValueError, match="until_deadline"):
        pagewarden.Client(retries="forever")
