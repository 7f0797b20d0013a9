"""New certificates, on either side of a running gateway."""

import asyncio
import os
import signal
import ssl

import grpc
import httpx2
import pytest
from structlog.testing import capture_logs

from pagewarden_gateway.reloading import Reloadable
from tests.client.scripted import piece
from tests.gateway.harness import BODIES, COMPLETIONS, GatewayProcess, Http, ScriptedModel
from tests.support.certificates import write_certificates
from tests.support.server import wait_until


class Secret:
    """A folder that is swapped as Kubernetes does it, between two authorities' files."""

    def __init__(self, folder):
        self.old, self.new = (write_certificates(folder / name) for name in ("old", "new"))
        self.live = folder / "live"
        self.live.symlink_to(self.old)

    def swap(self):
        link = self.live.with_name("next")
        link.symlink_to(self.new)
        link.replace(self.live)


@pytest.fixture
def secret(tmp_path):
    return Secret(tmp_path)


def accepts(process, *, trusting, certified_by):
    context = ssl.create_default_context(cafile=trusting / "ca.pem")
    context.load_cert_chain(certified_by / "client.pem", certified_by / "client.key")
    with Http(process, verify=context).raw as caller:
        try:
            return caller.get("/health").is_success
        except httpx2.TransportError:
            return False


def open_stream(gateway):
    return gateway.raw.stream("POST", COMPLETIONS, json=BODIES[COMPLETIONS] | {"stream": True})


def test_its_own_certificates_follow_their_files(script, secret):
    old, new, live = secret.old, secret.new, secret.live
    script.messages, script.hold = [piece("a", last=True)], True
    files = {"tls_cert": "server.pem", "tls_key": "server.key", "tls_client_ca": "ca.pem"}
    context = ssl.create_default_context(cafile=old / "ca.pem")
    context.load_cert_chain(old / "client.pem", old / "client.key")
    with (
        GatewayProcess(script.address, **{k: live / v for k, v in files.items()}) as process,
        open_stream(Http(process, verify=context)) as stream,
    ):
        secret.swap()
        process.wait_for("gateway_reloaded", what="certificates")
        assert accepts(process, trusting=new, certified_by=new)
        assert not accepts(process, trusting=old, certified_by=new)
        assert not accepts(process, trusting=new, certified_by=old)

        process.process.send_signal(signal.SIGHUP)
        wait_until(lambda: len(process.logged("gateway_reloaded")) == 2)

        (new / "server.key").write_bytes((old / "server.key").read_bytes())
        assert "--tls-key" in process.wait_for("gateway_reload_failed")["cause"]
        assert accepts(process, trusting=new, certified_by=new)

        script.hung_up.set()
        assert stream.read().endswith(b"data: [DONE]\n\n")


def test_those_for_the_server_do_too(secret):
    old, new = secret.old, secret.new
    pair = ((old / "server.key").read_bytes(), (old / "server.pem").read_bytes())
    both = (old / "ca.pem").read_bytes() + (new / "ca.pem").read_bytes()
    (new / "ca.pem").write_bytes(both)
    server = ScriptedModel(credentials=grpc.ssl_server_credentials([pair], both, True))
    server.messages, server.hold = [piece("a", last=True)], True
    files = {"ca": "ca.pem", "cert": "client.pem", "key": "client.key"}
    flags = {f"server_tls_{name}": secret.live / file for name, file in files.items()}
    try:
        with GatewayProcess(server.address, **flags) as process:
            gateway = Http(process)
            with open_stream(gateway) as stream:
                secret.swap()
                process.wait_for("gateway_reloaded", what="server_certificates")
                with open_stream(gateway) as later:
                    server.hung_up.set()
                    for each in (stream, later):
                        assert each.read().endswith(b"data: [DONE]\n\n")
    finally:
        server.stop()
    assert server.certificates == [(each / "client.pem").read_bytes() for each in (old, new)]


def test_an_unexpected_error_is_logged_by_its_type_and_reloading_goes_on(tmp_path):
    file = tmp_path / "number"
    file.write_text("1")

    async def scenario(logs):
        number = Reloadable("number", lambda: int(file.read_text()), str(file))
        follower = asyncio.create_task(number.follow())
        for count, (text, value) in enumerate([("secret", 1), ("2", 2)], start=1):
            file.write_text(text)
            number.ask()
            while len(logs) < count:
                assert not (await asyncio.wait([follower], timeout=0.01))[0]
            assert number.value == value

    with capture_logs() as logs:
        asyncio.run(scenario(logs))
    assert logs[0]["cause"] == "ValueError. The old ones stay."


def test_sighup_is_harmless_with_no_certificates(front, http):
    for gateway in (front, http):
        os.kill(gateway.pid, signal.SIGHUP)
        assert gateway.raw.get("/health").is_success
