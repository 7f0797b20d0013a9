import functools
from pathlib import Path

import pytest
from huggingface_hub import hf_hub_download
from tokenizers import AddedToken

from tests.support.checkpoints import REAL_MODEL
from tests.support.tokenizers import (
    TEMPLATE_TOKENS,
    byte_level_tokenizer,
    load_codec,
    sentencepiece_tokenizer,
    write_tokenizer,
)


@pytest.fixture(scope="session")
def folder_of(tmp_path_factory):
    """The folder of a tokenizer: "real", "byte_level", or a SentencePiece prepend scheme."""

    @functools.cache
    def folder(kind, template=None):
        if kind == "real":
            names = ("tokenizer.json", "tokenizer_config.json", "special_tokens_map.json")
            return [Path(hf_hub_download(REAL_MODEL, name)) for name in names][-1].parent
        tokenizer = (
            byte_level_tokenizer() if kind == "byte_level" else sentencepiece_tokenizer(kind)
        )
        tokenizer.add_tokens([*TEMPLATE_TOKENS, AddedToken("<думай>", normalized=False)])
        return write_tokenizer(tmp_path_factory.mktemp(kind), tokenizer, chat_template=template)

    return folder


@pytest.fixture(scope="session")
def codec_of(folder_of):
    return functools.cache(lambda *key: load_codec(folder_of(*key)))


@pytest.fixture(scope="session")
def random_text():
    fragments = [
        *("the", " the", "Paris", "a", "b", " ", "  ", "\n", "\r\n", "\t", ".", "42", "\0", "▁"),
        *("é", "e\u0301", "привет", "你好", "界", "مرحبا", "नमस्ते", "🙂", "👩‍👩‍👧", "🇫🇷", "\ufffd"),
        *("<", "|", '"', "\\", "{{ 1 }}", "%s", "\ue000", "\U0010ffff", "<думай>"),
    ]
    return lambda rng, most=12: "".join(rng.choices(fragments, k=rng.randint(0, most)))
