"""Keys and TLS files that cannot work are refused when the client is made."""

import pytest

from pagewarden import AsyncClient, Client, Tls


@pytest.mark.parametrize("kind", [Client, AsyncClient])
@pytest.mark.parametrize(
    "key", ["", "secret\n", "secret word", "secreté", "secret" * 1000], ids=len
)
def test_a_key_that_cannot_be_a_header(kind, key):
    with pytest.raises(ValueError, match="API key") as caught:
        kind(api_key=key)
    assert "secret" not in str(caught.value)


@pytest.mark.parametrize(
    ("tls", "cause"),
    [
        (Tls(ca="missing.pem"), "Cannot read the TLS CA file 'missing.pem'"),
        (Tls(ca=__file__), "not a PEM certificate"),
        (Tls(cert=__file__, key=__file__), "not a PEM certificate and its"),
        (Tls(cert=__file__), "both or neither"),
        (Tls(cert=__file__, key="-----BEGIN PRIVATE KEY-----"), "not its contents"),
        (Tls(server_name="a b"), "not a host name"),
    ],
)
def test_unusable_tls(tls, cause):
    with pytest.raises(ValueError, match=cause):
        Client(tls=tls)


def test_replicas_on_several_hosts_need_a_server_name():
    with pytest.raises(ValueError, match="server name"):
        Client(["localhost:1", "127.0.0.1:2"], tls=Tls())
