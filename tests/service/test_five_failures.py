"""The five failures of other servers that this project exists to end."""

import psutil
import pytest

import pagewarden
from pagewarden import FinishReason, LengthLimit
from tests.support.checkpoints import TOKENIZER_SIZE, write_tiny_checkpoint
from tests.support.server import ServerProcess, wait_until
from tests.support.streams import bits, finish, ids

BYSTANDER = {"prompt_ids": ids(5, 99), "max_tokens": 25, "seed": 1, "ignore_eos": True}


@pytest.fixture(scope="module")
def wide_model(tmp_path_factory):
    """Two thirds of its output head are ids that the tokenizer does not have."""
    folder = tmp_path_factory.mktemp("wide")
    return write_tiny_checkpoint(folder, vocab_size=1024, max_position_embeddings=8192)


@pytest.fixture(scope="module")
def small_pool(wide_model):
    with ServerProcess(wide_model, cache_pages=32, max_context=512) as process:
        yield process.ready()


def assert_unharmed(server):
    server.assert_idle()
    processes = [psutil.Process(server.process.pid), psutil.Process(server.worker_pid)]
    for process in processes:
        wait_until(lambda process=process: process.cpu_percent(0.1) == 0)
    assert not server.logged("incident")
    assert not server.logged("worker_lost")


@pytest.fixture
def client(small_pool):
    """Runs the test beside a bystander, whose stream must not change."""
    client = small_pool.client
    alone = client.complete(**BYSTANDER, logprobs=1)
    bystander = client.generate(**BYSTANDER, logprobs=1)
    yield client
    assert bits(finish(bystander)) == bits(alone)
    assert_unharmed(small_pool)


def test_guidance_that_outgrows_the_pool_is_refused_with_what_would_fit(launch, wide_model):
    server = launch(wide_model, page_size=256, cache_pages=32).ready()
    guided = {"prompt_ids": ids(4000), "negative_ids": ids(3800, 1), "guidance_scale": 1.5}
    with pytest.raises(pagewarden.ExceedsCacheCapacityError) as refusal:
        server.client.complete(**guided, max_tokens=200)
    error = refusal.value
    assert (error.required_pages, error.total_pages) == (33, 32)
    assert (error.sequences, error.max_tokens_that_fit) == (2, 96)
    assert error.message == (
        "This request needs 33 cache pages (2 sequences, because guidance adds one) and the "
        "server has 32. Set max_tokens to 96 or less, shorten the prompts, or drop guidance."
    )

    with pytest.raises(pagewarden.ExceedsCacheCapacityError):
        server.client.complete(**guided, max_tokens=97)
    for max_tokens, limit in [(96, "MAX_TOKENS"), (None, "CACHE_CAPACITY")]:
        [choice] = server.client.complete(**guided, max_tokens=max_tokens, ignore_eos=True).choices
        assert len(choice.token_ids) == 96
        assert LengthLimit.Name(choice.length_limit) == f"LENGTH_LIMIT_{limit}"
    assert_unharmed(server)


def test_an_article_that_fills_the_window_is_refused_with_remedies(client):
    with pytest.raises(pagewarden.PromptTooLongError, match="Shorten it to 511 tokens") as refusal:
        client.complete(chat=[{"role": "user", "content": "A long article. " * 200}])
    assert refusal.value.prompt_tokens > refusal.value.context_window == 512
    with pytest.raises(pagewarden.PromptTooLongError):
        client.complete(prompt_ids=ids(512))


@pytest.mark.parametrize("length", [500, 511])
def test_an_answer_that_reaches_the_end_of_the_window_finishes(client, length):
    [choice] = client.complete(prompt_ids=ids(length), max_tokens=100, ignore_eos=True).choices
    assert len(choice.token_ids) == 512 - length
    assert choice.finish_reason == FinishReason.FINISH_REASON_LENGTH
    assert choice.length_limit == LengthLimit.LENGTH_LIMIT_CONTEXT_WINDOW


def test_sixteen_requests_that_never_say_eos_finish_in_a_pool_that_holds_five(client, small_pool):
    lines_before = len(small_pool.log_text.splitlines())
    streams = [
        client.generate(prompt_ids=ids(30, start), max_tokens=66, ignore_eos=True)  # 6 pages
        for start in range(16)
    ]
    choices = [finish(stream).choices[0] for stream in streams]
    assert [len(choice.token_ids) for choice in choices] == [66] * 16
    assert any(choice.usage.queue_time.ToNanoseconds() for choice in choices)
    for stream in streams:
        assert len(small_pool.logged("request", request_id=stream.request_id)) == 1
    assert len(small_pool.log_text.splitlines()) - lines_before <= 16 + 1  # and the bystander


def test_a_request_without_max_tokens_still_has_a_budget(client):
    [choice] = client.complete(prompt_ids=ids(12), ignore_eos=True).choices
    assert len(choice.token_ids) == 500


@pytest.mark.parametrize("temperature", [0, 1, 100])
def test_no_id_past_the_end_of_the_tokenizer_is_ever_sampled(client, temperature):
    completion = client.complete(
        "Hello", n=4, max_tokens=90, temperature=temperature, ignore_eos=True, logprobs=20
    )
    entries = [entry for choice in completion.choices for entry in choice.logprobs]
    assert len(entries) == 360
    assert max(top.token_id for entry in entries for top in (entry, *entry.top)) < TOKENIZER_SIZE


@pytest.mark.parametrize("length", [95, 96, 97])
def test_the_same_prompt_a_hundred_times_gives_the_same_answer_and_leaks_nothing(client, length):
    request = {"prompt_ids": ids(length, length), "max_tokens": 6, "seed": 5, "logprobs": 1}
    first = client.complete(**request)
    assert first.choices[0].usage.cached_tokens == 0
    for _ in range(99):
        again = client.complete(**request)
        assert bits(again) == bits(first)
        assert again.choices[0].usage.cached_tokens == (length - 1) // 16 * 16
