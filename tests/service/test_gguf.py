"""GGUF files through the real server."""

import os
import signal

import pytest
import torch
from transformers import PreTrainedTokenizerFast

import pagewarden
from tests.support.families import load_oracle
from tests.support.gguf_files import GGUF_FAMILIES, convert, write_gguf_family, write_q4_k_m
from tests.support.server import refusal_to_start
from tests.support.streams import bits, finish

CHAT = [{"role": "user", "content": "Tell me a story about the weather in the mountains."}]
OUTPUT = 48


@pytest.mark.parametrize("family", GGUF_FAMILIES)
def test_a_chat_from_split_files_matches_transformers(launch, tmp_path, family):
    folder = write_gguf_family(tmp_path / "folder", family, window=OUTPUT)
    model = convert(folder).changed({"general.sampling.temp": 0.9})
    server = launch(model.write(tmp_path / "tiny.gguf", split_max_tensors=10), cache_pages=128)
    oracle = load_oracle(folder)
    tokenizer = PreTrainedTokenizerFast.from_pretrained(folder)
    prompt = tokenizer.apply_chat_template(CHAT, add_generation_prompt=True)["input_ids"]

    client = server.ready().client
    assert client.model_info().model == "tiny"
    request = {"chat": CHAT, "max_tokens": OUTPUT, "ignore_eos": True, "seed": 0, "logprobs": 0}
    [choice] = client.complete(**request).choices
    assert choice.token_ids == client.complete(**request, temperature=0.9).choices[0].token_ids
    with torch.no_grad():
        logits = oracle(torch.tensor([prompt + choice.token_ids])).logits[0, len(prompt) - 1 : -1]
    expected = logits.log_softmax(-1)[range(OUTPUT), choice.token_ids]
    difference = torch.tensor([each.logprob for each in choice.logprobs]) - expected
    print(f"{family}: {difference.abs().mean():.5f}")
    assert difference.abs().mean() <= 0.01


def test_a_new_worker_serves_the_same_weights_or_none(launch, tmp_path, switches):
    file, same = write_q4_k_m(tmp_path / "served"), write_q4_k_m(tmp_path / "same")
    other = write_q4_k_m(tmp_path / "other", seed=1)
    server = launch(file, cache_dtype="int8", **switches.server_options).ready()
    request = {"prompt": "Hi", "max_tokens": 400, "ignore_eos": True, "seed": 1, "logprobs": 0}
    expected = bits(server.client.complete(**request))

    def replace_in_mid_stream(source):
        with switches.on("slow"):
            stream = server.client.generate(**request)
            first = next(stream)
            source.replace(file)
            os.kill(server.worker_pid, signal.SIGKILL)
        return stream, first

    assert bits(finish(*replace_in_mid_stream(same))) == expected
    with replace_in_mid_stream(other)[0]:
        assert "tiny-Q4_K_M have changed" in server.wait_for("worker_start_failed")["cause"]
        with pytest.raises(pagewarden.EngineUnavailableError):
            server.client.complete("Hi")


def test_a_cut_file_is_one_line(tiny_model, tmp_path):
    file = convert(tiny_model).write(tmp_path / "sha256-0123")  # known by its first bytes
    file.write_bytes(file.read_bytes()[:-1])
    assert "sha256-0123 is cut short" in refusal_to_start(f"--model={file}")
