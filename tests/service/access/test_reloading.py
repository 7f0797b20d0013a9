"""Keys, tenants and certificates change under a running server."""

import shutil
import signal
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from itertools import count

import pytest

import pagewarden
from tests.support.certificates import write_certificates
from tests.support.server import ServerProcess, wait_until
from tests.support.streams import finish

STEADY, OLD, NEW = "3f9c0b7e5d1a48c2a6e0", "b81d44f0c7e9425fa3d5", "0a7e92c4d6f1483b95c8"
FLAGS = {
    "tls_cert": "server.pem",
    "tls_key": "server.key",
    "tls_client_ca": "clients.pem",
    "tenants_file": "tenants.toml",
}


class Secret:
    """A folder as the kubelet mounts one: each file is a link through the one link ..data."""

    def __init__(self, folder):
        self.folder = folder
        self.old, self.new = (write_certificates(folder / name) for name in ("old", "new"))
        self.both = folder / "both.pem"
        self.both.write_text("".join((pki / "ca.pem").read_text() for pki in (self.old, self.new)))
        self._versions = count()
        for name in FLAGS.values():
            (folder / name).symlink_to(f"..data/{name}")

    def swap(self, keys, pki, clients, settings=""):
        version = shutil.copytree(pki, self.folder / f"..{next(self._versions)}")
        shutil.copy(clients, version / "clients.pem")
        (version / "tenants.toml").write_text(f"[tenants.acme]\nkeys = {keys}\n{settings}")
        (self.folder / "..next").symlink_to(version.name)
        (self.folder / "..next").replace(self.folder / "..data")


@pytest.fixture(scope="module")
def secret(tmp_path_factory):
    return Secret(tmp_path_factory.mktemp("secret"))


@pytest.fixture(scope="module")
def _process(tiny_model, secret, switches):
    secret.swap([STEADY], secret.old, secret.both)
    flags = {flag: secret.folder / name for flag, name in FLAGS.items()}
    with ServerProcess(tiny_model, cache_pages=256, **flags, **switches.server_options) as process:
        yield process.ready()


@pytest.fixture
def server(_process, secret):
    with reloading(_process):
        secret.swap([STEADY, OLD], secret.old, secret.both)
    return _process


@contextmanager
def reloading(server, keys="reloaded", certificates="reloaded"):
    def counts():
        return server.logged(keys, what="keys"), server.logged(certificates, what="certificates")

    before = counts()
    yield
    wait_until(lambda: all(len(a) > len(b) for a, b in zip(counts(), before, strict=True)))


def connect(server, key, trusted, identity):
    tls = pagewarden.Tls(ca=trusted, cert=identity / "client.pem", key=identity / "client.key")
    return pagewarden.Client(server.address, api_key=key, tls=tls)


def answers(*connection):
    with connect(*connection) as client:
        return bool(client.complete("Hi", max_tokens=2).choices)


def test_a_swapped_secret_rotates_everything_under_load_and_fails_no_call(server, secret, switches):
    stop = threading.Event()

    def keep_calling():
        calls = 0
        while not stop.is_set():  # each with a handshake of its own
            calls += answers(server, STEADY, secret.both, secret.new)
        return calls

    leaving = connect(server, OLD, secret.both, secret.old)
    with leaving, ThreadPoolExecutor() as threads:
        callers = [threads.submit(keep_calling) for _ in range(3)]
        try:
            with switches.on("slow"):
                stream = leaving.generate("Hi", max_tokens=400, ignore_eos=True)
                first = next(stream)
                with reloading(server):
                    secret.swap([STEADY, NEW], secret.new, secret.new / "ca.pem", "weight = 3")
                with pytest.raises(pagewarden.UnauthenticatedError):
                    leaving.model_info()
            assert len(finish(stream, first).choices[0].token_ids) == 400
        finally:
            stop.set()
        assert all(caller.result() for caller in callers)

    with connect(server, NEW, secret.new / "ca.pem", secret.new) as client:
        assert client.cache_stats().tenants[0].weight == 3
    for trusted, identity in [(secret.old / "ca.pem", secret.new), (secret.both, secret.old)]:
        with pytest.raises(pagewarden.TransportError):
            answers(server, NEW, trusted, identity)


def test_a_bad_file_leaves_its_old_settings_and_the_others_change(server, secret):
    with reloading(server, keys="reload_failed"):
        secret.swap([NEW], secret.new, secret.both, "weight = 0")
    assert "weight must be a number" in server.logged("reload_failed")[-1]["cause"]
    assert answers(server, OLD, secret.new / "ca.pem", secret.old)

    with reloading(server, certificates="reload_failed"):
        secret.swap([NEW], secret.old, secret.old / "ca.key")
    assert "holds no PEM certificate" in server.logged("reload_failed")[-1]["cause"]
    assert answers(server, NEW, secret.new / "ca.pem", secret.old)


def test_sighup_reloads_unchanged_files_too(server):
    with reloading(server):
        server.process.send_signal(signal.SIGHUP)
    assert server.process.poll() is None


def test_sighup_does_no_harm_to_a_server_with_no_files(faulty):
    faulty.process.send_signal(signal.SIGHUP)
    assert faulty.client.complete("Hi", max_tokens=2).choices
    assert faulty.process.poll() is None
