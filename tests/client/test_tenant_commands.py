"""`key`, `requests`, `cancel --tenant`, and tenants in `stats` and `top`, against a real server."""

import json

import pytest

import pagewarden
from tests.client.terminal import run
from tests.support.server import ServerProcess

ENDLESS = {"max_tokens": 1_000_000, "ignore_eos": True, "rolling": {"window": 32}}


@pytest.fixture(scope="module")
def keys():
    """By tenant, the key and what the tenants file has for it."""
    return {"search": run("", "key").stdout.split(), "ops": ["ops-0123456789abcdef"] * 2}


@pytest.fixture(scope="module")
def shared(tiny_model, tmp_path_factory, keys):
    path = tmp_path_factory.mktemp("tenants") / "tenants.toml"
    path.write_text(
        f'[tenants.search]\nkeys = ["{keys["search"][1]}"]\nweight = 2\nmax_share = 0.5\n'
        f'[tenants.ops]\nkeys = ["{keys["ops"][1]}"]\noperator = true\n'
    )
    with ServerProcess(tiny_model, cache_pages=64, tenants_file=path) as process:
        yield process.ready()


@pytest.fixture
def run_as(shared, keys):
    return lambda tenant, *arguments: run(
        shared.address, *arguments, env={"PAGEWARDEN_API_KEY": keys[tenant][0]}
    )


@pytest.fixture
def stream(shared, keys):
    """A running request of the tenant "search"."""
    with (
        pagewarden.Client(shared.address, api_key=keys["search"][0]) as client,
        client.generate(prompt_ids=[5, 6], request_id="[bold]job", **ENDLESS) as stream,
    ):
        next(stream)
        yield stream
        client.cancel(stream.request_id)


def test_a_key_is_new_each_time_and_its_hash_can_be_made_again(keys):
    key, digest = keys["search"]
    assert json.loads(run("", "key", "--json").stdout)["key"] != key
    saved = f"{key}\r\n".encode("utf-8-sig")
    assert run("", "key", "--stdin", stdin=saved).stdout == f"{digest}\n"
    for wrong, cause in [(digest, "hash already"), (f"{key}\n{key}", "line break")]:
        result = run("", "key", "--stdin", stdin=wrong.encode())
        assert (result.returncode, result.stdout, cause in result.stderr) == (1, "", True)


def test_an_operator_sees_and_cancels_a_tenants_request(run_as, stream):
    heading, row = (line.split() for line in run_as("ops", "requests").stdout.splitlines())
    shown = dict(zip(heading, row, strict=False))
    assert [shown[name] for name in ("Request", "Tenant", "State", "Prompt")] == [
        "[bold]job",
        "search",
        "running",
        "2",
    ]
    assert run_as("ops", "requests", "--tenant=ops").stdout == "No live requests.\n"
    refused = run_as("search", "requests", "--tenant=ops", "--json")
    assert json.loads(refused.stderr)["error"]["reason"] == "PERMISSION_DENIED"

    assert run_as("ops", "cancel", "[bold]job", "--tenant=search").returncode == 0
    assert run_as("search", "requests").stdout == "No live requests.\n"


def test_requests_shows_every_replica_and_names_one_that_is_down(
    run_as, stream, shared, server, dead_address
):
    fleet = f"--server={dead_address},{server.address},{shared.address}"
    with server.client.generate("Hi", request_id="newer", **ENDLESS) as newer:
        next(newer)
        result = run_as("search", "requests", fleet, "--json")
    server.assert_idle()
    listed = [json.loads(line) for line in result.stdout.splitlines()]
    assert {(each["request_id"], each["address"]) for each in listed} == {
        ("[bold]job", shared.address),
        ("newer", server.address),
    }
    assert (result.returncode, json.loads(result.stderr)["error"]["address"]) == (1, dead_address)


def test_tenants_in_stats_and_top(run_as, stream, server):
    *_, busiest, idle = (line.split() for line in run_as("ops", "stats").stdout.splitlines())
    assert (busiest[:7], idle[0]) == (["search", "2", "2", "of", "32", "1", "0"], "ops")

    frames = run_as("search", "top", "--json", "--count=2", "--interval=0.05").stdout.splitlines()
    first, second = (json.loads(frame)["replicas"][0] for frame in frames)
    assert first["tenant_tokens_per_second"] == {}
    assert second["tenant_tokens_per_second"] == {"search": second["tokens_per_second"]}

    assert "tenant" not in run(server.address, "top", "--count=1").stdout


def test_a_bad_key_stops_a_batch_and_fails_no_line(shared, tmp_path):
    source, target = tmp_path / "in.jsonl", tmp_path / "out.jsonl"
    source.write_text('{"prompt": "Hi", "max_tokens": 1}\n' * 40)
    result = run(shared.address, "batch", source, target, "--api-key=wrong", "--json")
    assert (result.returncode, target.read_text(), json.loads(result.stdout)["left"]) == (1, "", 40)
    assert json.loads(result.stderr.splitlines()[-1])["error"]["reason"] == "UNAUTHENTICATED"
