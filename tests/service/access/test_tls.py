"""A certificate is served, or refused at start-up by its real fault."""

from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest

from pagewarden_engine.errors import StartupError
from pagewarden_service.access import tls
from pagewarden_service.access.reloading import Reloadable
from tests.support.certificates import curve, issue, write_certificates
from tests.support.server import refusal_to_start

EXPLICIT = (*curve("prime256v1"), "-pkeyopt", "ec_param_enc:explicit")
PSS = ("rsa-pss", "-pkeyopt", "rsa_keygen_bits:2048")


def load(folder):
    files = [folder / name for name in ("server.pem", "server.key", "ca.pem")]
    return tls.credentials(Reloadable("certificates", tls.read, *files), checks_clients=True)


def assert_a_client_connects(folder, credentials):
    server = grpc.server(ThreadPoolExecutor(1))
    port = server.add_secure_port("127.0.0.1:0", credentials)
    server.start()
    files = [(folder / name).read_bytes() for name in ("ca.pem", "client.key", "client.pem")]
    with grpc.secure_channel(f"127.0.0.1:{port}", grpc.ssl_channel_credentials(*files)) as channel:
        code = channel.unary_unary("/no/such").future(b"", timeout=60).code()
    server.stop(0)
    assert code == grpc.StatusCode.UNIMPLEMENTED


@pytest.mark.parametrize(
    ("authority", "leaf"),
    [
        (("ed25519",), curve("secp384r1")),
        (curve("secp521r1"), ("rsa:2048",)),
        (curve("secp224r1"), curve("prime256v1")),
    ],
)
def test_every_kind_of_key_that_is_accepted_works(tmp_path, authority, leaf):
    write_certificates(tmp_path, authority=authority, server=leaf)
    assert_a_client_connects(tmp_path, load(tmp_path))


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_files_that_windows_saved_work(tmp_path, encoding):
    write_certificates(tmp_path)
    for path in (tmp_path / "server.pem", tmp_path / "server.key"):
        path.write_text(path.read_text(), encoding, newline="\r\n")
    assert_a_client_connects(tmp_path, load(tmp_path))


@pytest.mark.parametrize(
    ("key", "name"), [(("ed25519",), "Ed25519"), (curve("secp521r1"), "P-521")]
)
def test_a_server_that_no_client_could_reach_does_not_start(tiny_model, tmp_path, key, name):
    write_certificates(tmp_path, server=key)
    flags = [f"--tls-cert={tmp_path / 'server.pem'}", f"--tls-key={tmp_path / 'server.key'}"]
    assert name in refusal_to_start(f"--model={tiny_model}", *flags)


@pytest.mark.parametrize(
    ("key", "options", "fault"),
    [
        (("ed448",), (), "Ed448"),
        (curve("secp256k1"), (), "secp256k1"),
        (curve("secp224r1"), (), "P-224"),
        (EXPLICIT, (), "explicit parameters"),
        (PSS, (), "RSA-PSS"),
        (("rsa:1024",), (), "1024 bits"),
        (curve("prime256v1"), ("-addext", "extendedKeyUsage=clientAuth"), "serverAuth"),
        (curve("prime256v1"), ("-addext", "keyUsage=keyAgreement"), "digitalSignature"),
    ],
)
def test_a_certificate_that_cannot_be_served_is_refused_by_name(tmp_path, key, options, fault):
    issue(tmp_path, "server", key, *options)
    with pytest.raises(StartupError, match=f"^--tls-cert .*{fault}"):
        load(tmp_path)


def test_an_authority_that_cannot_be_used_is_refused_by_name(tmp_path):
    write_certificates(tmp_path, authority=("ed448",))
    with pytest.raises(StartupError, match=r"^--tls-client-ca .*certificate 1 .*Ed448"):
        load(tmp_path)
    with (tmp_path / "server.pem").open("a") as chain:
        chain.write((tmp_path / "ca.pem").read_text())
    with pytest.raises(StartupError, match=r"^--tls-cert .*certificate 2 .*Ed448"):
        load(tmp_path)


@pytest.mark.parametrize(
    ("cert", "key", "culprit"),
    [("ca.key", "server.key", "--tls-cert"), ("server.pem", "client.key", "--tls-key")],
)
def test_a_wrong_file_is_named(tmp_path, cert, key, culprit):
    write_certificates(tmp_path)
    with pytest.raises(StartupError, match=f"^{culprit}"):
        tls.read(tmp_path / cert, tmp_path / key, None)


def test_a_certificate_with_any_one_character_changed_is_served_or_named(tmp_path):
    path = write_certificates(tmp_path) / "server.pem"
    text, refusals = path.read_text(), []
    for place in range(len(text)):
        path.write_text(text[:place] + "AB"[text[place] == "A"] + text[place + 1 :])
        try:
            tls.read(path, tmp_path / "server.key", None)
        except StartupError as error:
            refusals.append(str(error))
    assert len(refusals) > 100
    assert all(each.startswith(("--tls-cert", "--tls-key")) for each in refusals)
