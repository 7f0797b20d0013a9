"""The failures of tests/service/test_five_failures.py, over HTTP."""

import re
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.gateway.harness import CHAT, COMPLETIONS, RESPONSES, TRIALS, Http
from tests.support.checkpoints import TOKENIZER_SIZE, write_tiny_checkpoint
from tests.support.server import ServerProcess
from tests.support.streams import ids

BYSTANDER = {"prompt": ids(5, 99), "max_tokens": 25, "seed": 1, "ignore_eos": True, "logprobs": 1}


@pytest.fixture(scope="module")
def wide_model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("wide")
    return write_tiny_checkpoint(folder, vocab_size=1024, max_position_embeddings=8192)


@pytest.fixture(scope="module")
def small_pool(wide_model):
    flags = {"cache_pages": 32, "max_context": 512, "http_listen": "127.0.0.1:0"}
    with ServerProcess(wide_model, **flags) as process:
        yield Http(process.ready())


def assert_unharmed(server):
    server.assert_idle()
    assert not any(map(server.logged, ["incident", "worker_lost", "gateway_lost"]))


@pytest.fixture
def http(small_pool):
    """Runs the test beside a bystander, whose answer must not change."""
    alone = small_pool.post(COMPLETIONS, **BYSTANDER).json()["choices"]
    with ThreadPoolExecutor() as pool:
        bystander = pool.submit(small_pool.post, COMPLETIONS, **BYSTANDER)
        yield small_pool
    assert bystander.result().json()["choices"] == alone
    assert_unharmed(small_pool.process)


def test_cfg_scale_that_outgrows_the_pool_is_a_400_whose_advice_works(launch, wide_model):
    server = launch(wide_model, page_size=256, cache_pages=32, http_listen="127.0.0.1:0").ready()
    http = Http(server)
    guided = {"prompt": ids(4000), "negative_prompt": ids(3800, 1), "cfg_scale": 1.5}
    error = http.refusal(COMPLETIONS, **guided, max_tokens=200, stream=True)
    assert error["code"] == "exceeds_cache_capacity"
    assert (error["required_pages"], error["total_pages"], error["max_tokens_that_fit"]) == (
        33,
        32,
        96,
    )
    assert error["message"] == (
        "This request needs 33 cache pages (2 sequences, because cfg_scale adds one) and the "
        "server has 32. Set max_tokens to 96 or less, shorten the prompts, or drop cfg_scale."
    )
    http.refusal(COMPLETIONS, **guided, max_tokens=97)
    for remedy in [{"max_tokens": 96}, {"max_tokens": 200, "cfg_scale": None}]:
        reply = http.post(COMPLETIONS, **guided | remedy, ignore_eos=True).json()
        assert reply["usage"]["completion_tokens"] == remedy["max_tokens"]
    assert_unharmed(server)


@pytest.mark.parametrize(
    ("path", "limit"), [(CHAT, "max_completion_tokens"), (RESPONSES, "max_output_tokens")]
)
def test_the_advice_names_the_limit_that_the_route_has(http, path, limit):
    guided = {"cfg_scale": 2, "negative_prompt": "No", "ignore_eos": True}
    advice = http.refusal(path, **guided, **{limit: 400})["message"]
    name, count = re.search(r"Set (\w+) to (\d+)", advice).groups()
    assert name == limit
    assert http.post(path, **guided, **{name: int(count)}).status_code == 200


def test_an_article_that_fills_the_window_is_refused_with_remedies(http):
    error = http.refusal(CHAT, messages=[{"role": "user", "content": "A long article. " * 200}])
    assert (error["code"], error["param"]) == ("context_length_exceeded", "messages")
    assert error["prompt_tokens"] > error["context_window"] == 512
    advice = http.refusal(COMPLETIONS, prompt=ids(512))["message"]
    truncation = re.search(r'set truncation to "(\w+)"', advice)[1]
    assert http.post(COMPLETIONS, prompt=ids(512), truncation=truncation).status_code == 200


@pytest.mark.parametrize("length", [500, 511])
def test_an_answer_that_reaches_the_end_of_the_window_finishes(http, length):
    reply = http.post(COMPLETIONS, prompt=ids(length), max_tokens=100, ignore_eos=True).json()
    assert (reply["usage"]["total_tokens"], reply["choices"][0]["finish_reason"]) == (512, "length")


def test_sixteen_requests_that_never_say_eos_finish_in_a_pool_that_holds_five(http):
    def ask(prompt):
        return http.post(COMPLETIONS, prompt=prompt, max_tokens=66, ignore_eos=True).json()["usage"]

    prompts = [ids(30, start) for start in range(16)]
    with ThreadPoolExecutor(16) as pool:
        assert [usage["completion_tokens"] for usage in pool.map(ask, prompts)] == [66] * 16
    assert ask(prompts)["completion_tokens"] == 16 * 66


def test_a_request_without_max_tokens_still_has_a_budget(http):
    assert http.post(CHAT, ignore_eos=True).json()["usage"]["total_tokens"] == 512


@pytest.mark.parametrize("temperature", [0, 1, 100])
def test_no_id_past_the_end_of_the_tokenizer_is_ever_sampled(http, temperature):
    fields = {
        "n": 4,
        "max_tokens": 90,
        "ignore_eos": True,
        "logprobs": 20,
        "return_token_ids": True,
    }
    choices = http.post(COMPLETIONS, temperature=temperature, **fields).json()["choices"]
    tokens = [token for choice in choices for token in choice["token_ids"]]
    assert len(tokens) == 360  # and every alternative could be spelled
    assert max(tokens) < TOKENIZER_SIZE


@pytest.mark.parametrize("length", [95, 96, 97])
def test_the_same_prompt_many_times_gives_the_same_answer_and_leaks_nothing(http, length):
    request = {"prompt": ids(length, length), "max_tokens": 6, "seed": 5, "logprobs": 1}
    first, *others = (http.post(COMPLETIONS, **request).json() for _ in range(10 * TRIALS))
    for again in others:
        assert again["choices"] == first["choices"]
        assert again["usage"]["prompt_tokens_details"]["cached_tokens"] == (length - 1) // 16 * 16
