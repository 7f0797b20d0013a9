"""Tests of the promises from other files, run again on a Q4_K_M file with the 8-bit cache.

`make test-llama-cpp` runs all of them, and those of reproducibility on real weights.
"""

import pytest

from tests.service.test_five_failures import (  # noqa: F401
    client,
    test_a_request_without_max_tokens_still_has_a_budget,
    test_an_answer_that_reaches_the_end_of_the_window_finishes,
    test_an_article_that_fills_the_window_is_refused_with_remedies,
    test_no_id_past_the_end_of_the_tokenizer_is_ever_sampled,
    test_sixteen_requests_that_never_say_eos_finish_in_a_pool_that_holds_five,
    test_the_same_prompt_a_hundred_times_gives_the_same_answer_and_leaks_nothing,
)
from tests.service.test_worker_loss import crowd
from tests.support.gguf_files import write_q4_k_m
from tests.support.isolation import without_torch_or_network
from tests.support.server import ServerProcess
from tests.support.streams import bits, finish


@pytest.fixture(scope="module")
def file(tmp_path_factory):
    return write_q4_k_m(tmp_path_factory.mktemp("wide"), vocab_size=1024)


@pytest.fixture(scope="module")
def small_pool(file):
    env = without_torch_or_network(file.parent)
    with ServerProcess(file, cache_pages=32, cache_dtype="int8", env=env) as process:
        yield process.ready()


def test_it_stays_quantized(small_pool):
    info = small_pool.client.model_info()
    assert (info.weight_format, info.cache_dtype) == ("Q4_K+Q6_K", "int8")


def test_same_bits_in_a_crowd_with_other_chunks_and_threads(launch, file, small_pool):
    other = launch(file, cache_dtype="int8", step_tokens=7, threads=2, cache_pages=128)
    requests = crowd(8)
    alone = [bits(small_pool.client.complete(**request)) for request in requests]
    streams = [other.ready().client.generate(**request) for request in requests]
    assert [bits(finish(stream)) for stream in streams] == alone
