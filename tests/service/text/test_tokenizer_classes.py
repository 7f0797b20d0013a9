"""Each family's tokenizer and style of template, as AutoTokenizer loads them."""

import json
import random

import pytest
from tokenizers import normalizers
from transformers import AutoTokenizer

from pagewarden_service.text.stream import StopStrings, TextStream
from tests.support.tokenizers import (
    TEMPLATE_TOKENS,
    TEMPLATES,
    byte_level_tokenizer,
    load_codec,
    sentencepiece_tokenizer,
    write_tokenizer,
)


def older_sentencepiece_tokenizer():
    """Prepends a space in its normalizer, which the Llama and Gemma classes replace."""
    tokenizer = sentencepiece_tokenizer()
    tokenizer.pre_tokenizer = None
    tokenizer.normalizer = normalizers.Sequence(
        [normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
    )
    return tokenizer


@pytest.mark.parametrize(
    ("model_type", "tokenizer_class", "make", "style"),
    [
        ("llama", "LlamaTokenizer", older_sentencepiece_tokenizer, "llama2"),
        ("llama", "PreTrainedTokenizerFast", byte_level_tokenizer, "llama3.1"),
        ("llama", "LlamaTokenizerFast", byte_level_tokenizer, "llama3"),
        ("mistral", "LlamaTokenizer", older_sentencepiece_tokenizer, "mistral"),
        ("mistral", "PreTrainedTokenizerFast", byte_level_tokenizer, "mistral"),
        ("mixtral", "LlamaTokenizer", sentencepiece_tokenizer, "mistral"),
        ("qwen2", "Qwen2Tokenizer", byte_level_tokenizer, "chatml"),
        ("qwen2", "LlamaTokenizerFast", byte_level_tokenizer, "chatml"),
        ("qwen3", "Qwen2TokenizerFast", byte_level_tokenizer, "qwen3"),
        ("qwen3_moe", None, byte_level_tokenizer, "qwen3"),
        ("gemma3_text", "GemmaTokenizer", older_sentencepiece_tokenizer, "gemma"),
        ("gemma3", None, sentencepiece_tokenizer, "gemma"),
    ],
)
def test_ids_and_text_equal_transformers(
    tmp_path, random_text, model_type, tokenizer_class, make, style
):
    tokenizer = make()
    tokenizer.add_tokens(TEMPLATE_TOKENS)
    write_tokenizer(
        tmp_path, tokenizer, tokenizer_class=tokenizer_class, chat_template=TEMPLATES[style]
    )
    (tmp_path / "config.json").write_text(json.dumps({"model_type": model_type}))
    codec, reference = load_codec(tmp_path), AutoTokenizer.from_pretrained(tmp_path)

    rng = random.Random(0)
    for _ in range(60):
        roles = ["system"] * rng.randint(0, 1) + ["user", "assistant"] * rng.randint(0, 2)
        messages = [(role, random_text(rng)) for role in (*roles, "user")]
        turns = [{"role": role, "content": content} for role, content in messages]
        expected = reference.apply_chat_template(turns, add_generation_prompt=True)["input_ids"]
        assert codec.encode_chat(messages) == expected, messages

        text = random_text(rng)
        ids = reference.encode(text)
        assert codec.encode_prompt(text) == ids, text
        stream = TextStream(codec, [], StopStrings(()))
        streamed = "".join([*map(stream.push, ids), stream.flush()])
        assert streamed == reference.decode(ids, skip_special_tokens=True)
