"""`--quantize`, `--cache-dtype` and the other flags of the CPU kernels, through the server."""

import subprocess
import sys

import numpy as np
import pytest

from tests.support.checkpoints import REAL_MODEL
from tests.support.server import refusal_to_start
from tests.support.streams import bits, finish

QUESTION = [{"role": "user", "content": "What is the capital of France?"}]


@pytest.mark.parametrize(("quantize", "formats"), [("int8", "int8"), ("int4", "int4+int8")])
def test_a_real_model_answers_with_the_same_bits_in_a_crowd(launch, quantize, formats):
    client = (
        launch(REAL_MODEL, quantize=quantize, cache_dtype="int8", cache_pages=64).ready().client
    )
    info = client.model_info()
    assert (info.weight_format, info.cache_dtype) == (formats, "int8")
    request = {"chat": QUESTION, "temperature": 0, "max_tokens": 12, "logprobs": 2}
    alone = client.complete(**request)
    assert "Paris" in alone.text
    crowd = [client.generate(**request, cache_salt=str(index % 3)) for index in range(6)]
    assert [bits(finish(stream)) for stream in crowd] == [bits(alone)] * 6


def test_an_int8_cache_has_nearly_twice_the_pages_and_close_scores(launch, server):
    small = launch(cache_dtype="int8", cache_memory="1MiB", instruction_set="portable").ready()
    assert small.logged("ready")[0]["kernels"] == "portable"
    # A page of the tiny model takes 4,096 bytes in float16. Its heads of 16 each get a scale.
    assert small.client.cache_stats().total_pages == 2**20 // (4096 * 18 // 32)
    scores = [
        [
            entry.logprob
            for entry in each.client.complete(
                "Hi " * 30, max_tokens=1, prompt_logprobs=True
            ).prompt_logprobs
        ]
        for each in (small, server)
    ]
    assert 0 < np.abs(np.subtract(*scores)).mean() < 0.05
    command = [sys.executable, "-m", "pagewarden", "info", "--server", small.address]
    shown = subprocess.check_output(command, text=True)
    assert "Weights         bfloat16\nCache           int8\n" in shown


@pytest.mark.parametrize(
    ("flags", "line"),
    [
        (
            "--attention=reference --quantize=int8",
            "--quantize int8 cannot run with --attention ref",
        ),
        ("--attention=reference --cache-dtype=int8", "--cache-dtype int8 cannot run with"),
        ("--instruction-set=mmx", "one that this machine runs: "),
        ("--instruction-set=portable --activations=bfloat16", "has no bfloat16 products"),
    ],
)
def test_what_cannot_work_is_one_line(tiny_model, flags, line):
    assert line in refusal_to_start(f"--model={tiny_model}", "--device=cpu", *flags.split())
