"""SmolLM2-135M-Instruct, as llama-quantize and llama-gguf-split write it."""

import subprocess

import pytest

from tests.service.test_real_model import (  # noqa: F401
    QUESTION,
    alone,
    test_same_bits_from_the_prefix_cache,
    test_same_bits_in_a_crowd_of_sixteen,
    test_same_bits_under_any_chunk_size_and_thread_count,
    test_same_bits_with_speculation,
)
from tests.support.checkpoints import REAL_MODEL
from tests.support.isolation import without_torch_or_network
from tests.support.programs import require
from tests.support.server import ServerProcess
from tests.support.streams import bits

REQUEST = {"chat": [{"role": "user", "content": QUESTION}], "temperature": 0, "logprobs": 1}


@pytest.fixture(scope="module")
def real(quantized):
    flags = {"threads": 2, "cache_pages": 256, "cache_dtype": "int8"}
    with ServerProcess(quantized(REAL_MODEL, "Q4_K_M"), **flags) as process:
        yield process.ready()


@pytest.fixture
def launch(launch, quantized):
    """The borrowed tests get the Q4_K_M file and the 8-bit cache."""
    return lambda model, **flags: launch(quantized(model, "Q4_K_M"), cache_dtype="int8", **flags)


@pytest.mark.parametrize("kind", ["Q8_0", "Q4_0", "Q4_K_M", "Q3_K_M", "IQ4_XS"])
def test_it_answers_a_chat_with_no_torch_and_no_network(quantized, tmp_path, kind):
    env = without_torch_or_network(tmp_path)
    with ServerProcess(quantized(REAL_MODEL, kind), cache_pages=16, env=env) as server:
        answer = server.ready().client.complete(**REQUEST)
        print(kind, server.client.model_info().weight_format, repr(answer.text))
    assert "Paris" in answer.text


def test_parts_give_the_same_bits_as_the_whole(real, quantized, tmp_path):
    command = [require("llama-gguf-split"), "--no-tensor-first-split", "--split-max-size", "40M"]
    subprocess.run([*command, quantized(REAL_MODEL, "Q4_K_M"), tmp_path / "model"], check=True)
    first, *others = sorted(tmp_path.iterdir())
    assert len(others) > 1
    with ServerProcess(first, cache_pages=16, cache_dtype="int8") as server:
        answer = server.ready().client.complete(**REQUEST)
    assert bits(answer) == bits(real.client.complete(**REQUEST))
