"""API keys, tenants and client certificates."""

import hashlib
import re

import grpc
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc
from structlog.testing import capture_logs

import pagewarden
from pagewarden._transport import typed_errors
from pagewarden.v1 import inference_pb2 as pb
from pagewarden.v1.inference_pb2_grpc import InferenceServiceStub
from pagewarden_engine.errors import StartupError
from pagewarden_service.access.keys import Keys
from pagewarden_service.access.keys_file import read_keys_file
from pagewarden_service.rpc import transport
from pagewarden_service.settings import Address
from tests.support.certificates import write_certificates
from tests.support.server import ServerProcess
from tests.support.streams import ids

KEYS = "# tenant key\nacme key-one\n\nacme key-two\nglobex\tkey-three \n"
SERVICE = pb.DESCRIPTOR.services_by_name["InferenceService"]


@pytest.fixture(scope="module")
def pki(tmp_path_factory):
    folder = write_certificates(tmp_path_factory.mktemp("pki"))
    (folder / "keys").write_text(KEYS)
    return folder


@pytest.fixture(scope="module")
def locked(tiny_model, pki, switches):
    flags = {"tls_cert": pki / "server.pem", "tls_key": pki / "server.key"}
    flags |= {"tls_client_ca": pki / "ca.pem", "api_keys_file": pki / "keys"}
    with ServerProcess(tiny_model, **flags, **switches.server_options) as process:
        yield process.ready()


def keys_in(path):
    read_keys_file(path, keys := Keys())
    return keys


def open_channel(server, trusted, identity=None):
    own = [(identity / name).read_bytes() for name in ("client.key", "client.pem") if identity]
    credentials = grpc.ssl_channel_credentials((trusted / "ca.pem").read_bytes(), *own)
    return grpc.secure_channel(server.address, credentials)


def client_with(server, pki, key):
    tls = pagewarden.Tls(ca=pki / "ca.pem", cert=pki / "client.pem", key=pki / "client.key")
    return pagewarden.Client(server.address, api_key=key, tls=tls)


@pytest.mark.parametrize("method", [each.name for each in SERVICE.methods])
@pytest.mark.parametrize("header", [None, "Bearer key-on", "Bearer ", "Basic key-one", "key-one"])
def test_every_rpc_needs_a_key(locked, pki, method, header):
    metadata = [("authorization", header)] if header else []
    with open_channel(locked, pki, pki) as channel:
        call = channel.unary_stream(f"/{SERVICE.full_name}/{method}")
        with pytest.raises(pagewarden.UnauthenticatedError), typed_errors():
            list(call(b"", metadata=metadata))
    assert "key-" not in locked.log_text


def test_weak_keys_are_warned_of_at_start_up(locked):
    details = [line["detail"] for line in locked.logged("doubtful_key")]
    assert [re.search(r"line (\d)", detail)[1] for detail in details] == ["2", "4", "5"]


def test_health_needs_no_key(locked, pki):
    with open_channel(locked, pki, pki) as channel:
        reply = health_pb2_grpc.HealthStub(channel).Check(health_pb2.HealthCheckRequest())
    assert reply.status == health_pb2.HealthCheckResponse.SERVING


def test_mutual_tls_turns_away_plaintext_anonymous_and_foreign_clients(locked, pki, tmp_path):
    stranger = write_certificates(tmp_path)
    plain = grpc.insecure_channel(locked.address)
    for channel in (plain, open_channel(locked, pki), open_channel(locked, pki, stranger)):
        with channel, pytest.raises(grpc.RpcError) as raised:
            InferenceServiceStub(channel).ModelInfo(pb.ModelInfoRequest(), timeout=60)
        assert raised.value.code() == grpc.StatusCode.UNAVAILABLE


def test_tenants_share_no_pages(locked, pki):
    def cached(key):
        with client_with(locked, pki, key) as client:
            return client.complete(prompt_ids=ids(40), max_tokens=1).choices[0].usage.cached_tokens

    assert [cached(key) for key in ("key-one", "key-three", "key-two")] == [0, 0, 32]


def test_tenants_cannot_see_or_cancel_the_requests_of_others(locked, pki, switches):
    request = {"prompt": "Hi", "request_id": "mine", "ignore_eos": True}
    acme, globex = (client_with(locked, pki, key) for key in ("key-one", "key-three"))
    with acme, globex, switches.on("slow"), acme.generate(**request) as stream:
        next(stream)
        assert not globex.cancel("mine").found
        assert globex.complete(**request, max_tokens=2).choices  # the id is no duplicate
        assert acme.cancel("mine").found
    assert locked.wait_for("request", request_id="mine", tenant="acme")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_ordinary_spellings_of_a_key_file_work(tmp_path, encoding, newline):
    (tmp_path / "keys").write_text(KEYS.partition("\n")[2], encoding, newline=newline)
    keys = keys_in(tmp_path / "keys")
    found = [keys.tenant(f"bearer key-{name}") for name in ("one", "two", "three", "four")]
    assert found == ["acme", "acme", "globex", None]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("Tenant Key\nacme s3cret\n", "line 1 looks like a heading"),
        ("acme s3cret\ns3cret\n", "line 2: expected"),
        ("acme s3cret extra\n", "line 1: expected"),
        ("acme sécret\n", "line 1: expected"),
        ("acme s3cret\nglobex s3cret\n", "line 2: this key already belongs"),
    ],
)
def test_a_bad_key_file_is_refused_by_line_and_shows_no_key(tmp_path, text, message):
    (tmp_path / "keys").write_text(text)
    with pytest.raises(StartupError, match=message) as raised:
        keys_in(tmp_path / "keys")
    assert "cret" not in str(raised.value).replace(str(tmp_path), "")


STRONG = "3f9c0b7e5d1a48c2a6e0"


def read_keys(folder, text):
    (folder / "keys").write_text(text)
    with capture_logs() as lines:
        return keys_in(folder / "keys"), [line["detail"].split(", ", 1)[1] for line in lines]


@pytest.mark.parametrize("title", ["Customer list", "name password", '"User_ID" "Password"'])
def test_a_heading_gives_no_key_and_a_warning(tmp_path, title):
    keys, [warning] = read_keys(tmp_path, f"\n{title}\nacme {STRONG}\n")
    assert warning.startswith("line 2 looks like a heading")
    assert keys.tenant(f"Bearer {title.split()[1]}") is None
    assert keys.tenant(f"Bearer {STRONG}") == "acme"


@pytest.mark.parametrize(
    "key",
    [
        "hunter2",
        "password",
        "Authentication-Settings",
        "-" * 20,
        "2026-03-01T09:30:00",
        f"{STRONG}0,",
    ],
)
def test_a_weak_or_odd_key_works_with_a_warning_that_names_its_line(tmp_path, key):
    keys, [warning] = read_keys(tmp_path, f"acme {STRONG}\nuser {key}\n")
    assert warning.startswith("line 2: ")
    assert key not in warning
    assert keys.tenant(f"Bearer {key}") == "user"


def test_a_key_may_be_stored_as_its_hash_which_is_no_key_itself(tmp_path):
    stored = f"sha256:{hashlib.sha256(STRONG.encode()).hexdigest()}"
    keys, warnings = read_keys(tmp_path, f"acme {stored}\nglobex {stored[:-1]}\n")
    assert [keys.tenant(f"Bearer {key}") for key in (STRONG, stored)] == ["acme", None]
    assert warnings == ["line 2: it is taken as a key, since a hash is sha256: and 64 hex digits."]


@pytest.mark.parametrize("quote", "\"'")
def test_a_quoted_key_works_with_and_without_its_quotes(tmp_path, quote):
    keys, [warning] = read_keys(tmp_path, f"{quote}acme{quote} {quote}{STRONG}{quote}\n")
    assert warning.startswith("line 1: its key works both with and without")
    assert (
        keys.tenant(f"Bearer {STRONG}") == keys.tenant(f"Bearer {quote}{STRONG}{quote}") == "acme"
    )


@pytest.mark.parametrize(
    ("host", "is_loopback"),
    [
        ("127.0.0.1", True),
        ("localhost", True),
        ("[::1]", True),
        ("0.0.0.0", False),
        ("[::]", False),
    ],
)
def test_which_addresses_are_beyond_loopback(host, is_loopback):
    assert transport.is_loopback(Address(host, 0)) == is_loopback


def test_listening_beyond_loopback_with_no_check_is_a_warning(launch, switches, server, pki):
    with switches.on("pretend_public"), switches.on("hold_start"):
        exposed = launch(**switches.server_options)
        keyed = launch(api_keys_file=pki / "keys", **switches.server_options)
        assert exposed.wait_for("open_to_all")
        assert keyed.client.health("liveness")
    assert not keyed.logged("open_to_all")
    assert not server.logged("open_to_all")
