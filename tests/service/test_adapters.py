"""Adapters that PEFT saved, through the real server, its clients and its gateway."""

import json
import os
import shutil
import signal

import click
import numpy as np
import pytest
import torch
from click.testing import CliRunner

import pagewarden
from pagewarden.cli import _pagewarden
from pagewarden_service.command import serve
from tests.gateway.harness import CHAT, COMPLETIONS, RESPONSES, Http
from tests.service.test_worker_loss import crowd, start_all
from tests.support.adapters import peft_logprobs, write_adapter
from tests.support.collector import Collector, attributes
from tests.support.quantized_folders import copy_folder, float32_model
from tests.support.server import ServerProcess, wait_until
from tests.support.streams import bits, finish, ids

SETTINGS = {
    "all": {"r": 16},
    "acme/patterned": {
        "dtype": torch.bfloat16,
        "use_rslora": True,
        "lora_alpha": 3,
        "rank_pattern": {"k_proj": 1, "up_proj": 19},
        "alpha_pattern": {"down_proj": 5},
    },
    "sparse": {"target_modules": ["v_proj", "gate_proj"], "layers_to_transform": [1]},
    "head": {"target_modules": ["lm_head", "q_proj"]},
}
NAMES = [None, *SETTINGS]


@pytest.fixture(scope="module")
def folders(tiny_model, tmp_path_factory):
    return {
        name: write_adapter(tiny_model, tmp_path_factory.mktemp("an adapter"), seed=seed, **each)
        for seed, (name, each) in enumerate(SETTINGS.items())
    }


@pytest.fixture(scope="module")
def collector():
    with Collector() as receiver:
        yield receiver


@pytest.fixture(scope="module")
def adapted(tiny_model, folders, collector, switches):
    options = switches.server_options
    env = options["env"] | {
        "PAGEWARDEN_ADAPTER": " ".join(f"{name}={folder}" for name, folder in folders.items()),
        "OTEL_EXPORTER_OTLP_ENDPOINT": collector.endpoint,
        "OTEL_BSP_SCHEDULE_DELAY": "20",
    }
    flags = {"cache_pages": 512, "step_tokens": 48, "threads": 2, "http_listen": "127.0.0.1:0"}
    with ServerProcess(tiny_model, **flags, **options | {"env": env}) as process:
        yield process.ready()


def errors_of(client, base, name, folder):
    """Over a prompt in chunks and then decodes: from PEFT's, and from the base's."""
    prompt = [each % 64 for each in ids(60)]  # the quantized base has no more ids
    answer = client.complete(
        prompt_ids=prompt,
        adapter=name,
        max_tokens=20,
        ignore_eos=True,
        seed=0,
        logprobs=0,
        prompt_logprobs=True,
    )
    [choice] = answer.choices
    ours = np.array([each.logprob for each in (*answer.prompt_logprobs, *choice.logprobs)])
    tokens = prompt + choice.token_ids
    return [abs(ours - peft_logprobs(base, each, tokens)) for each in (folder, None)]


@pytest.mark.parametrize("name", SETTINGS)
def test_log_probabilities_are_pefts(adapted, tiny_model, folders, name):
    error, effect = errors_of(adapted.client, tiny_model, name, folders[name])
    assert error.max() < 0.01
    assert effect.max() > 0.2


# For integer weights, the kernels round activations too, with an adapter or without.
@pytest.mark.parametrize(("name", "bound"), [("fp8-row", 0.01), ("gptq-act-order", 0.15)])
def test_on_a_quantized_base(launch, tiny_model, tmp_path, name, bound):
    base = copy_folder(name, shutil.copytree(tiny_model, tmp_path / "base"))
    float32_model(name, oracle := tmp_path / "oracle")
    folder = write_adapter(oracle, tmp_path / "adapter")
    client = launch(base, adapter=f"a={folder}").ready().client
    error, effect = errors_of(client, oracle, "a", folder)
    assert error.max() < bound
    assert effect.max() > 2


def test_score_takes_an_adapter(adapted, tiny_model, folders):
    [score] = adapted.client.score(
        prompt_ids=ids(20), continuations=[[5, 6]], adapter="head"
    ).scores
    expected = peft_logprobs(tiny_model, folders["head"], [*ids(20), 5, 6])[-2:].sum()
    assert score.logprob == pytest.approx(expected, abs=0.01)


def test_the_base_has_the_bits_of_a_server_with_no_adapters(adapted, server):
    [request] = crowd(1)
    assert bits(adapted.client.complete(**request)) == bits(server.client.complete(**request))


def test_a_mixed_batch_has_each_ones_bits_alone_even_across_a_kill(adapted, switches):
    client = adapted.client
    requests = [each | {"adapter": NAMES[i // 2 % 5]} for i, each in enumerate(crowd(10))]
    alone = [bits(client.complete(**each, cache_salt=f"{i}")) for i, each in enumerate(requests)]
    with switches.on("slow"):
        started = start_all(client, requests)
        os.kill(adapted.worker_pid, signal.SIGKILL)
        assert adapted.wait_for("worker_lost")["running"] == 10
    assert [bits(finish(*each)) for each in started] == alone
    assert adapted.assert_idle().worker_restarts == 1


def test_an_adapters_pages_are_never_anothers_hits(adapted):
    client = adapted.client
    for name in NAMES:
        request = {"prompt_ids": ids(40, 9), "max_tokens": 1, "adapter": name}
        assert client.quote(**request).hit_pages == 0
        hits = [client.complete(**request).choices[0].usage.cached_tokens for _ in range(2)]
        assert hits == [0, 32]


def test_a_new_worker_refuses_an_adapter_that_has_changed(launch, folders, tmp_path):
    folder = shutil.copytree(folders["sparse"], tmp_path / "adapter")
    server = launch(adapter=f"a={folder}").ready()
    weights = folder / "adapter_model.safetensors"
    weights.write_bytes(weights.read_bytes()[:-4] + bytes(4))
    os.kill(server.worker_pid, signal.SIGKILL)
    wait_until(lambda: "have changed since the server started" in server.log_text)
    assert not server.client.health()


def test_names_are_stated_and_an_unknown_one_is_invalid(adapted):
    client = adapted.client
    info = client.model_info()
    assert info.adapters == list(SETTINGS)
    for call in (client.complete, client.quote, lambda *a, **k: client.score(*a, ["x"], **k)):
        with pytest.raises(pagewarden.InvalidRequestError, match="which has all, acme") as refusal:
            call("Hi", adapter="ALL")
        assert list(refusal.value.violations) == ["adapter"]
    with pytest.raises(pagewarden.InvalidRequestError, match="the limit is 128"):
        client.complete("Hi", adapter="a" * (info.limits.max_adapter_bytes + 1))


@pytest.mark.parametrize("value", ["folder", "a=", "=folder", "a b=folder", "a" * 129 + "=folder"])
def test_the_flag_needs_a_name_and_a_source(value):
    with pytest.raises(click.BadParameter):
        serve.make_context("serve", ["--adapter", value])


def test_the_log_and_the_span_name_it(adapted, collector):
    adapted.client.complete("Hi", max_tokens=1, adapter="sparse", request_id="named")
    assert adapted.wait_for("request", request_id="named")["adapter"] == "sparse"

    def spans():
        found = map(attributes, collector.spans())
        return [each for each in found if each.get("pagewarden.request_id") == "named"]

    assert wait_until(spans)[0]["pagewarden.adapter"] == "sparse"


def greedy(client, adapter):
    return client.complete("Hello", max_tokens=8, temperature=0, adapter=adapter).text


def test_the_gateway_has_each_as_a_model(adapted, tiny_model):
    http = Http(adapted)
    assert [each.id for each in http.sdk.models.list()] == [tiny_model.name, *SETTINGS]
    assert http.sdk.models.retrieve("acme/patterned").parent == tiny_model.name
    assert greedy(adapted.client, "all") != greedy(adapted.client, None)
    for fields, adapter in [
        ({"model": "all"}, "all"),
        ({"model": "gpt-4o", "adapter": "all"}, "all"),
        ({"model": "gpt-4o"}, None),
    ]:
        reply = http.post(COMPLETIONS, max_tokens=8, temperature=0, **fields).json()
        assert reply["model"] == (adapter or tiny_model.name)
        assert reply["choices"][0]["text"] == greedy(adapted.client, adapter)
    for path, budget in [(CHAT, {"max_tokens": 1}), (RESPONSES, {"max_output_tokens": 1})]:
        response = http.post(path, model="head", **budget)
        assert response.json()["model"] == "head"
        adapted.wait_for("request", request_id=response.headers["x-request-id"], adapter="head")
    assert http.refusal(CHAT, adapter="unknown")["param"] == "adapter"
    assert http.refusal(CHAT, model="all", adapter="head")["param"] == "adapter"


def test_the_commands(adapted, tmp_path):
    def run(*arguments):
        result = CliRunner().invoke(
            _pagewarden, [*map(str, arguments), "--server", adapted.address]
        )
        assert result.exit_code == 0, result.output
        return result.stdout

    expected = greedy(adapted.client, "all")
    assert "Adapters        all, acme/patterned" in run("info")
    flags = ["--raw", "Hello", "--json"]
    printed = run("generate", *flags, "--max-tokens=8", "--temperature=0", "--adapter=all")
    assert "".join(json.loads(line)["text"] for line in printed.splitlines()) == expected
    scores = [run("score", *flags, "-c", "x", f"--adapter={name}") for name in ("all", "")]
    assert json.loads(scores[0])["scores"] != json.loads(scores[1])["scores"]

    line = {"prompt": "Hello", "max_tokens": 8, "sampling": {"temperature": 0}, "adapter": "all"}
    (tmp_path / "in").write_text(json.dumps(line))
    run("batch", tmp_path / "in", tmp_path / "out")
    assert json.loads((tmp_path / "out").read_text())["choices"][0]["text"] == expected
