"""Real vocabularies from llama.cpp's tests, with the ids that their own tokenizers gave."""

import json
import subprocess

import pytest
from tokenizers import Tokenizer

from pagewarden_engine.checkpoint.gguf.header import Array, read_header
from pagewarden_engine.checkpoint.gguf.tokenizer import read_tokenizer
from tests.support.gguf_files import GgufModel
from tests.support.programs import require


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


@pytest.mark.parametrize("splitter", ["gpt-4o", "tekken"])
def test_words_are_cut_as_in_llama_tokenize(source, tmp_path, splitter):
    """It has no vocabulary of theirs, so they borrow Llama 3's."""
    borrowed = source / "models" / "ggml-vocab-llama-bpe.gguf"
    values = read_header(borrowed).metadata.under("tokenizer.ggml.").values | {"pre": splitter}
    metadata = {
        f"tokenizer.ggml.{key}": values[key].items()
        if isinstance(values[key], Array)
        else values[key]
        for key in ("model", "pre", "tokens", "token_type", "merges")
    }
    file = GgufModel({"general.architecture": "llama"} | metadata, {}).write(tmp_path / "a.gguf")
    text = borrowed.with_suffix(".gguf.inp").read_bytes().decode() + "getHTTPResponse(a)/\n/B's"
    (tmp_path / "text").write_bytes(text.encode())
    command = [require("llama-tokenize"), "-m", file, "-f", tmp_path / "text"]
    flags = ["--ids", "--no-bos", "--no-escape", "--log-disable"]
    expected = json.loads(
        subprocess.run([*command, *flags], check=True, capture_output=True).stdout
    )
    tokenizer = Tokenizer.from_str(read_tokenizer(read_header(file).metadata).spec)
    # llama.cpp always merges for gpt-4o, and no merge reaches some of Llama 3's tokens.
    tokenizer.model.ignore_merges = splitter != "gpt-4o"
    assert tokenizer.encode(text, add_special_tokens=False).ids == expected
