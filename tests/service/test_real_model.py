"""SmolLM2-135M-Instruct through the real server, against float32 transformers."""

import json
import re
import shlex
import subprocess
import sys

import jsonschema
import pytest
import torch
from transformers import AutoModelForCausalLM, PreTrainedTokenizerFast

from pagewarden import FinishReason
from tests.support.checkpoints import REAL_MODEL
from tests.support.programs import require
from tests.support.schemas import SCHEMAS
from tests.support.server import REPOSITORY, ServerProcess
from tests.support.streams import bits, finish

QUESTION = "What is the capital of France?"
STORY = [{"role": "user", "content": "Write a long story about a lighthouse keeper and a storm."}]


@pytest.fixture(scope="module")
def real():
    with ServerProcess(REAL_MODEL, threads=2, cache_pages=256) as process:
        yield process.ready()


@pytest.fixture(scope="module")
def tokenizer():
    # AutoTokenizer drops a step of this model's tokenizer.json.
    return PreTrainedTokenizerFast.from_pretrained(REAL_MODEL)


@pytest.fixture(scope="module")
def oracle():
    return AutoModelForCausalLM.from_pretrained(REAL_MODEL, dtype=torch.float32)


def test_paris_through_the_python_client(real):
    stream = real.client.generate(chat=[{"role": "user", "content": QUESTION}], temperature=0)
    messages = list(stream)
    assert "Paris" in "".join(message.text for message in messages)
    assert len(messages) > 1


def test_paris_through_the_command_line(real):
    flags = ["--server", real.address, "--temperature=0"]
    command = [sys.executable, "-m", "pagewarden", "generate", *flags, QUESTION]
    assert "Paris" in subprocess.check_output(command, text=True)


def test_paris_through_the_grpcurl_line_of_the_readme(real):
    grpcurl = require("grpcurl")
    readme = (REPOSITORY / "README.md").read_text().replace("\\\n", "")
    line = re.search(r"^grpcurl (.*/Generate)$", readme, re.MULTILINE)[1]
    arguments = shlex.split(line.replace("127.0.0.1:50051", real.address))
    assert "Paris" in subprocess.check_output([grpcurl, *arguments], text=True)


def test_grpcurl_describe_shows_the_comments(real):
    command = [require("grpcurl"), "-plaintext", real.address, "describe", "pagewarden.v1.Sampling"]
    assert "0 is greedy" in subprocess.check_output(command, text=True)


def test_log_probabilities_match_transformers_over_200_tokens(real, tokenizer, oracle):
    completion = real.client.complete(
        chat=STORY, max_tokens=200, min_tokens=200, seed=1, logprobs=0
    )
    [choice] = completion.choices
    prompt = tokenizer.apply_chat_template(STORY, add_generation_prompt=True)["input_ids"]
    assert choice.usage.prompt_tokens == len(prompt)
    with torch.no_grad():
        logits = oracle(torch.tensor([prompt + choice.token_ids])).logits[0, len(prompt) - 1 : -1]
    expected = logits.log_softmax(-1)[range(200), choice.token_ids]
    difference = (torch.tensor([each.logprob for each in choice.logprobs]) - expected).abs().mean()
    print(f"mean difference in log-probability: {difference:.5f}")
    assert difference <= 0.01


def test_guidance_matches_transformers(real, tokenizer, oracle):
    prompt, negative = "Today the weather is wonderful, so", "Today the weather is terrible, so"
    expected = oracle.generate(
        **tokenizer(prompt, return_tensors="pt"),
        negative_prompt_ids=tokenizer(negative, return_tensors="pt").input_ids,
        guidance_scale=3.0,
        do_sample=False,
        min_new_tokens=24,
        max_new_tokens=24,
    )[0, -24:].tolist()
    request = {"prompt": prompt, "min_tokens": 24, "max_tokens": 24, "temperature": 0}
    guided = real.client.complete(**request, negative_prompt=negative, guidance_scale=3)
    assert guided.choices[0].token_ids == expected
    assert real.client.complete(**request).choices[0].token_ids != expected


SEEDED = {"chat": STORY, "max_tokens": 24, "seed": 7, "top_p": 0.95, "logprobs": 5}


@pytest.fixture(scope="module")
def alone(real):
    completion = real.client.complete(**SEEDED, cache_salt="alone")
    assert completion.choices[0].usage.cached_tokens == 0
    return bits(completion)


def test_same_bits_in_a_crowd_of_sixteen(real, alone):
    client = real.client
    others = [
        client.generate(f"Item {index}: " * index, max_tokens=40, ignore_eos=True, top_k=index)
        for index in range(1, 16)
    ]
    next(others[0])
    assert bits(client.complete(**SEEDED, cache_salt="crowd")) == alone
    assert all(finish(stream).choices[0].finish_reason for stream in others)


def test_same_bits_from_the_prefix_cache(real, alone):
    completion = real.client.complete(**SEEDED, cache_salt="alone")
    assert completion.choices[0].usage.cached_tokens == 32
    assert bits(completion) == alone


@pytest.mark.parametrize(("step_tokens", "threads"), [(1, 2), (7, 1), (17, 2)])
def test_same_bits_under_any_chunk_size_and_thread_count(launch, alone, step_tokens, threads):
    server = launch(REAL_MODEL, step_tokens=step_tokens, threads=threads, cache_pages=16).ready()
    assert bits(server.client.complete(**SEEDED)) == alone


def test_same_bits_with_speculation(launch, real):
    passage = "The keeper lit the lamp at dusk, wound the clock, and wrote the weather in the log."
    copying = {"prompt": f"{passage}\n" * 3, "max_tokens": 40, "ignore_eos": True, "logprobs": 2}
    requests = [
        copying | {"temperature": 0},
        copying | {"seed": 1, "n": 2, "temperature": 0.7},
        copying | {"seed": 2, "temperature": 0.5, "frequency_penalty": 0.1},
        copying | {"temperature": 0, "negative_prompt": "Rain.", "guidance_scale": 1.5},
        copying | {"temperature": 0, "stop": "clock"},
        copying | {"temperature": 0, "regex": "The keeper [a-z ,]+", "ignore_eos": False},
    ]
    server = launch(REAL_MODEL, speculate=8, threads=2, cache_pages=64).ready()
    accepted = 0
    for request in requests:
        assert bits(server.client.complete(**request)) == bits(real.client.complete(**request))
        drafts = server.client.cache_stats()
        # A penalty or a grammar depends on the output, so such a request gets no drafts.
        may_draft = request.keys().isdisjoint({"frequency_penalty", "regex"})
        assert (drafts.accepted_drafts > accepted) == may_draft, request
        accepted = drafts.accepted_drafts
    assert drafts.drafted_tokens > accepted  # some were wrong, and had to be undone


def test_every_sampled_answer_that_stops_is_valid_in_its_schema(real):
    stopped = 0
    for name, schema in SCHEMAS.items():
        chat = [{"role": "user", "content": f"Give an example {name}, as short JSON."}]
        streams = [
            real.client.generate(chat=chat, json_schema=schema, max_tokens=64, seed=seed)
            for seed in range(20)
        ]
        choices = [finish(stream).choices[0] for stream in streams]
        texts = [c.text for c in choices if c.finish_reason == FinishReason.FINISH_REASON_STOP]
        assert texts, name
        for text in texts:
            jsonschema.validate(json.loads(text), schema)
        stopped += len(texts)
    print(f"{stopped} of {20 * len(SCHEMAS)} stopped, and all of those are valid")
