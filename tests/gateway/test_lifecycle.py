"""Starting, TLS, fleets and stopping, both alone and beside a server."""

import os
import signal
import socket
import ssl
import subprocess
import sys

import httpx2
import openai
import pytest

from tests.client.scripted import piece
from tests.gateway.harness import CHAT, COMPLETIONS, HELLO, GatewayProcess, Http, ScriptedModel
from tests.support.certificates import write_certificates
from tests.support.server import has_ended, refusal_to_start, wait_until
from tests.support.streams import ids

LONG = {"model": "any", "messages": HELLO, "stream": True, "extra_body": {"ignore_eos": True}}


def test_a_drain_lets_streams_finish_and_then_ends_the_rest_with_an_error(http, switches):
    with GatewayProcess(http.process.address, drain_timeout=600) as process, switches.on("slow"):
        gateway = Http(process)
        short = gateway.sdk.chat.completions.create(**LONG, max_tokens=10)
        long = gateway.sdk.chat.completions.create(**LONG, max_tokens=480)
        process.terminate()
        assert list(short)[-1].choices[0].finish_reason == "length"
        process.wait_for("gateway_draining")
        process.terminate()  # as if its time were up
        with pytest.raises(openai.APIError) as failure:
            list(long)
        assert failure.value.code == "draining"
        assert process.process.wait() == 0
        assert '"level": "error"' not in process.log_text


def test_a_fleet_is_balanced_and_with_no_server_the_answer_is_503():
    replicas = [ScriptedModel(), ScriptedModel()]
    for replica, text in zip(replicas, "ab", strict=True):
        replica.messages = [piece(text, last=True)]
    with GatewayProcess(",".join(each.address for each in replicas), max_connections=2) as process:
        gateway, seen = Http(process), set()

        def text():
            return gateway.post(COMPLETIONS).json()["choices"][0]["text"]

        wait_until(lambda: seen.add(text()) or seen == {"a", "b"})
        with gateway.connect(), httpx2.Client(verify=False, trust_env=False) as third:
            assert "too many connections" in third.get(f"{gateway.url}/models").text
        replicas[0].stop()
        assert {text() for _ in range(4)} == {"b"}
        replicas[1].stop()
        for response in (gateway.post(CHAT, stream=True), gateway.raw.get("/health")):
            assert (response.status_code, response.json()["error"]["code"]) == (503, "unavailable")
            assert "retry-after" in response.headers
            assert "127.0.0.1" not in response.text
        assert len(process.logged("server_unreachable")) == 1


def test_beside_a_server_it_has_its_tls_and_tenants_and_lives_as_long(launch, switches, tmp_path):
    folder = write_certificates(tmp_path)
    keys = {"one": "k1Xq7Zr4Tm9Bv2Lp8Wd", "two": "k2Hs5Jn3Fc6Gy0Ua1Ke"}
    (folder / "keys").write_text("".join(f"{tenant} {key}\n" for tenant, key in keys.items()))
    tls = {"tls_cert": folder / "server.pem", "tls_key": folder / "server.key"}
    flags = {"tls_client_ca": folder / "ca.pem", "api_keys_file": folder / "keys", **tls}
    server = launch(http_listen="127.0.0.1:0", **flags, **switches.server_options).ready()
    anonymous, known = (ssl.create_default_context(cafile=folder / "ca.pem") for _ in range(2))
    known.load_cert_chain(folder / "client.pem", folder / "client.key")
    with pytest.raises(httpx2.TransportError):
        Http(server, verify=anonymous).raw.get("/health")
    beside = Http(server, key=keys["one"], verify=known)

    def cached(gateway, tenant):
        headers = {"authorization": f"Bearer {keys[tenant]}"}
        usage = gateway.post(COMPLETIONS, headers, prompt=ids(40), max_tokens=1).json()["usage"]
        return usage["prompt_tokens_details"]["cached_tokens"]

    assert [cached(beside, tenant) for tenant in ("one", "two", "one")] == [0, 0, 32]
    assert beside.refusal(CHAT, 401)["code"] == "invalid_api_key"
    assert beside.raw.get("/v1/models").status_code == 401
    assert beside.raw.get("/health").status_code == 200

    upstream = {"ca": "ca.pem", "cert": "client.pem", "key": "client.key"}
    upstream = {f"server_tls_{name}": folder / file for name, file in upstream.items()}
    with GatewayProcess(server.address, **tls, **upstream) as process:
        assert cached(Http(process, verify=anonymous), "two") == 32

    os.kill(killed := beside.pid, signal.SIGKILL)
    server.wait_for("gateway_lost")
    assert cached(beside, "one") == 32  # it waited for the next
    with switches.on("slow"):
        stream = beside.sdk.chat.completions.create(**LONG, max_tokens=30)
        with switches.on("hold_step"):  # the drain lasts only as long as the stream
            os.kill(beside.pid, signal.SIGTERM)  # an init system may signal both
            server.terminate()
            server.wait_for("draining")
            refusal = beside.refusal(CHAT, 503, headers={"authorization": f"Bearer {keys['one']}"})
        assert refusal["code"] == "draining"
        assert list(stream)[-1].choices[0].finish_reason == "length"
    assert server.process.wait() == 0
    assert beside.pid != killed
    assert has_ended(beside.pid)


def test_it_says_starting_and_does_not_outlive_a_server_that_is_killed(launch, switches):
    with switches.on("hold_start"):
        server = launch(http_listen="127.0.0.1:0", **switches.server_options)
        gateway = Http(server)
        assert gateway.refusal(CHAT, 503)["code"] == "starting"
        assert gateway.raw.get("/health").status_code == 503
        server.process.kill()
        wait_until(lambda: has_ended(gateway.pid))


def test_what_stops_a_start_is_one_line_that_names_the_flag():
    def last_words(flags):
        command = [sys.executable, "-m", "pagewarden", "gateway", "--listen=127.0.0.1:0", *flags]
        done = subprocess.run(command, capture_output=True, text=True, timeout=120)
        assert done.returncode != 0
        [line] = done.stderr.splitlines()
        return line

    with socket.create_server(("127.0.0.1", 0)) as taken:
        address = f"127.0.0.1:{taken.getsockname()[1]}"
        for flags in (["--listen=8000"], [f"--listen={address}"], ["--tls-cert=a", "--tls-key=b"]):
            assert flags[0].partition("=")[0] in last_words(flags)
        assert "--http-listen" in refusal_to_start(f"--http-listen={address}")
