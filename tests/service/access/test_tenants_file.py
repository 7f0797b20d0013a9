import hashlib

import pytest
from structlog.testing import capture_logs

from pagewarden_engine.api import Terms
from pagewarden_engine.errors import StartupError
from pagewarden_service.access.directory import Caller, Directory

SECRET, OTHER = "s3cret0b7e5d1a48c2a6e0", "b81d44f0c7e9425fa3d5"
HASH = f"sha256:{hashlib.sha256(SECRET.encode()).hexdigest()}"
TEXT = f"""# Teams

[tenants.search]
keys = ["{HASH}"]
weight = 2
max_share = 0.5
max_queue = 64
max_priority = -3

[tenants."ops.eu"]
keys = ["{OTHER}"]
operator = true
"""


def read(folder, text, keys_text=None, **saving):
    (folder / "tenants").write_text(text, **saving)
    (folder / "keys").write_text(keys_text or "")
    return Directory(keys_text and folder / "keys", folder / "tenants")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_ordinary_spellings_give_the_same_tenants(tmp_path, encoding, newline):
    directory = read(tmp_path, TEXT, encoding=encoding, newline=newline)
    assert directory.terms == {"ops.eu": Terms(), "search": Terms(2, 0.5, 64, -3)}
    callers = [directory.caller(f"Bearer {key}") for key in (SECRET, OTHER, HASH, "")]
    assert callers == [Caller("search"), Caller("ops.eu", is_operator=True), None, None]


def test_it_gives_terms_to_the_tenants_of_a_keys_file_and_warns_of_one_with_no_key(tmp_path):
    with capture_logs() as lines:
        text = "[tenants.a]\nweight = 3\n[tenants.misspelt]"
        directory = read(tmp_path, text, f"a {SECRET}\nb {OTHER}")
    assert directory.terms == {"a": Terms(weight=3), "b": Terms(), "misspelt": Terms()}
    assert directory.caller(f"Bearer {SECRET}") == Caller("a")
    assert [line["tenants"] for line in lines] == [["misspelt"]]


def test_the_keys_file_may_lose_its_last_key_only_while_the_other_has_some(tmp_path):
    assert read(tmp_path, TEXT, "# revoked").caller(f"Bearer {SECRET}")
    with pytest.raises(StartupError, match=r"--api-keys-file .* has no keys"):
        Directory(tmp_path / "keys", None)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", r"must hold tables such as \[tenants.search\]"),
        (f'[tenant.a]\nkeys = ["{SECRET}"]', "must hold tables"),
        (f"Our teams\n{TEXT}", "is not valid TOML.*line 1"),
        (f"a {SECRET}", "is not valid TOML"),
        ("x = " + "[" * 5000, "is not valid TOML"),
        (f'[tenants]\n{SECRET} = "a"', "entry 1 under tenants must be a table"),
        ('[tenants."a b"]', "with no space"),
        ("[tenants.a.b]", "A name with a dot needs quotes"),
        ("[tenants.a]", "has no keys"),
        ("[tenants.a]\nwieght = 2", "tenant a: wieght is not one of keys, weight"),
        (f"[tenants.a]\n{SECRET} = true", "one of its settings is not one of"),
        (f'[tenants.a]\nkeys = "{SECRET}"', "keys must be a list"),
        (f'[tenants.a]\nkeys = ["{SECRET} "]', "key 1 must be a string"),
        ('[tenants.a]\nkeys = [""]', "key 1 must be a string"),
        (f'[tenants.a]\nkeys = ["{HASH[:-1]}"]', "64 hex digits"),
        (f'[tenants.a]\nkeys = ["sha256:{hashlib.sha256().hexdigest()}"]', "an empty key"),
        (f'{TEXT}[tenants.a]\nkeys = ["{SECRET}"]', "already belongs to another tenant"),
        ('[tenants.a]\noperator = "false"', "operator must be true or false"),
        *((f"[tenants.a]\nweight = {bad}", "weight must be") for bad in (0, "nan", "true", '"2"')),
        ("[tenants.a]\nmax_share = 50", "max_share must be a number from 0.0001 to 1"),
        ("[tenants.a]\nmax_queue = 1.5", "max_queue must be a whole number"),
    ],
    ids=lambda value: value[:40],
)
def test_a_bad_file_is_refused_by_its_cause_and_shows_no_key(tmp_path, text, message):
    with pytest.raises(StartupError, match=message) as raised:
        read(tmp_path, text)
    assert "cret" not in str(raised.value).replace(str(tmp_path), "")
