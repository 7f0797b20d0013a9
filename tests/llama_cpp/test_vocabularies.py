"""Real vocabularies from llama.cpp's tests, with the ids that their own tokenizers gave."""

import pytest
from tokenizers import Tokenizer

from pagewarden_engine.checkpoint.gguf.header import read_header
from pagewarden_engine.checkpoint.gguf.tokenizer import read_tokenizer


def load(source, name):
    file = source / "models" / f"ggml-vocab-{name}.gguf"
    return file, Tokenizer.from_str(read_tokenizer(read_header(file).metadata).spec)


@pytest.mark.parametrize(
    "name", ["gemma-4", "qwen35", "phi-3", "qwen2", "llama-bpe", "llama-spm", "gpt-2", "refact"]
)
def test_ids_are_the_expected_ones(source, name):
    file, tokenizer = load(source, name)
    if name == "qwen35":  # Its expected ids lack the NFC that transformers applies.
        tokenizer.normalizer = None
    separator = "\n__ggml_vocab_test__\n"
    texts = file.with_suffix(".gguf.inp").read_bytes().decode().removesuffix(separator)
    lines = file.with_suffix(".gguf.out").read_text().splitlines()
    assert len(lines) > 40
    for text, line in zip(texts.split(separator), lines, strict=True):
        expected = [int(each) for each in line.split()]
        assert tokenizer.encode(text, add_special_tokens=False).ids == expected, text


def test_gemma_4s_markers_are_special(source):
    _, tokenizer = load(source, "gemma-4")
    assert all(each.special for each in tokenizer.get_added_tokens_decoder().values())
