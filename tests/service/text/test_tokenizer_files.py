"""Each family's tokenizer and style of template, whatever class the checkpoint names."""

import json
import random

import pytest
from tokenizers import AddedToken, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from pagewarden_service.text.stream import StopStrings, TextStream
from tests.support.tokenizers import (
    TEMPLATE_TOKENS,
    TEMPLATES,
    byte_level_tokenizer,
    chat_ids,
    load_codec,
    older_sentencepiece_tokenizer,
    sentencepiece_tokenizer,
    write_tokenizer,
)


def digits_tokenizer():
    """Splits at digits before its byte-level step, as SmolLM2's does."""
    tokenizer = byte_level_tokenizer()
    steps = [pre_tokenizers.Digits(individual_digits=True), tokenizer.pre_tokenizer]
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence(steps)
    return tokenizer


@pytest.mark.parametrize(
    ("model_type", "tokenizer_class", "make", "style"),
    [
        ("llama", "LlamaTokenizer", older_sentencepiece_tokenizer, "llama2"),
        ("llama", "PreTrainedTokenizerFast", byte_level_tokenizer, "llama3.1"),
        ("llama", "LlamaTokenizerFast", byte_level_tokenizer, "llama3"),
        ("llama", "GPT2Tokenizer", digits_tokenizer, "chatml"),
        ("mistral", "LlamaTokenizer", older_sentencepiece_tokenizer, "mistral"),
        ("mistral", "PreTrainedTokenizerFast", byte_level_tokenizer, "mistral"),
        ("mixtral", "LlamaTokenizer", sentencepiece_tokenizer, "mistral"),
        ("qwen2", "Qwen2Tokenizer", byte_level_tokenizer, "chatml"),
        ("qwen2", "LlamaTokenizerFast", byte_level_tokenizer, "deepseek"),
        ("qwen3", "Qwen2TokenizerFast", byte_level_tokenizer, "qwen3"),
        ("qwen3_moe", None, byte_level_tokenizer, "qwen3"),
        ("gemma3_text", "GemmaTokenizer", older_sentencepiece_tokenizer, "gemma"),
        ("gemma3", None, sentencepiece_tokenizer, "gemma"),
    ],
)
def test_ids_and_text_are_those_of_tokenizer_json(
    tmp_path, random_text, model_type, tokenizer_class, make, style
):
    tokenizer = make()
    tokenizer.add_tokens(TEMPLATE_TOKENS)
    write_tokenizer(
        tmp_path, tokenizer, tokenizer_class=tokenizer_class, chat_template=TEMPLATES[style]
    )
    (tmp_path / "config.json").write_text(json.dumps({"model_type": model_type}))
    # Unlike AutoTokenizer, this class leaves the file's steps as they are.
    codec, reference = load_codec(tmp_path), PreTrainedTokenizerFast.from_pretrained(tmp_path)

    rng = random.Random(0)
    for _ in range(60):
        roles = ["system"] * rng.randint(0, 1) + ["user", "assistant"] * rng.randint(0, 2)
        messages = [(role, random_text(rng)) for role in (*roles, "user")]
        turns = [{"role": role, "content": content} for role, content in messages]
        expected = reference.apply_chat_template(turns, add_generation_prompt=True)["input_ids"]
        assert chat_ids(codec, messages) == expected, messages

        text = random_text(rng)
        ids = reference.encode(text)
        assert codec.encode_prompt(text) == ids, text
        stream = TextStream(codec, [], StopStrings(()))
        streamed = "".join([*map(stream.push, ids), stream.flush()])
        assert streamed == reference.decode(ids, skip_special_tokens=True)


def test_smollm2_splits_at_digits_as_it_was_trained_to(codec_of):
    codec = codec_of("real")
    assert [codec.decode([i]) for i in codec.encode_prompt("a  1")] == ["a", "  ", "1"]


def test_a_control_token_counts_even_if_the_file_would_normalize_it_away(tmp_path):
    tokenizer = older_sentencepiece_tokenizer()
    tokenizer.add_tokens([AddedToken("<unk>", special=True, normalized=True)])
    assert 0 not in tokenizer.encode("the<unk>").ids
    codec = load_codec(write_tokenizer(tmp_path, tokenizer))
    assert codec.encode_prompt("the<unk>") == [*codec.encode_prompt("the"), 0]
