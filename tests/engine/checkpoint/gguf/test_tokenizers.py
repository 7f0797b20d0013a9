"""Ids from a GGUF file equal those of the model's own tokenizer.json."""

import json
import random
import re
from pathlib import Path

import pytest
from gguf import TokenType
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer
from transformers import Qwen2Tokenizer
from transformers.tokenization_utils_base import generate_merges

from pagewarden_engine.checkpoint.gguf.header import read_header
from pagewarden_engine.checkpoint.gguf.tokenizer import read_tokenizer
from pagewarden_engine.checkpoint.gguf.vocabulary import read_end_ids
from pagewarden_service.text.codec import TextCodec
from tests.support.checkpoints import REAL_MODEL
from tests.support.gguf_files import GgufModel, byte_level_metadata, token_metadata
from tests.support.tokenizers import older_sentencepiece_tokenizer, sentencepiece_tokenizer

SAMPLES = [
    "The capital of France is Paris. It's what they'd said, ISN'T it? \"Well...\" (We'LL see.)",
    "def getHTTPResponse(x):\n\tif x >= 0x1F:  # TODO\n\t\treturn {'a/b': [1, 2]}/\r\n\r\n",
    "1 22 333 4444 55555 1,000,000.25 -7e10  3 4 ½ ² ٣٤٥٦ 二〇二六",
    *("", " ", "  two", "end  ", "a \n \n\n  b\t\t\u00a0\u2003\u3000c", " " * 70 + "x"),
    "naïve cafe\u0301 Straße ǅ Привет, мир! Γειά Հայերեն ქართული Việt",
    "你好世界。こんにちは、カタカナ 한국어 مرحبا بالعالم שלום नमस्ते दुनिया สวัสดี தமிழ் ሰላም",
    "🙂👩\u200d👩\u200d👧🇫🇷 \x00\x7f\ufeff\ufffd \U00010348 ▁",
]


def texts(markers):
    """The samples, and seeded mixtures of their pieces and of added tokens."""
    rng, whole = random.Random(0), " ".join(SAMPLES)

    def piece():
        start = rng.randrange(len(whole))
        return rng.choice(markers) if rng.random() < 0.1 else whole[start:][: rng.randint(1, 12)]

    return SAMPLES + ["".join(piece() for _ in range(8)) for _ in range(200)]


def assert_same_ids(oracle, metadata, path, architecture="llama"):
    file = GgufModel({"general.architecture": architecture} | metadata, {}).write(path / "a.gguf")
    codec = TextCodec(read_tokenizer(read_header(file).metadata))
    markers = [token.content for token in oracle.get_added_tokens_decoder().values()]
    for text in texts(markers):
        text = re.sub("^(<s>)+", "", text)  # a prompt that has its own BOS gets no second one
        expected = oracle.encode(text).ids
        assert codec.encode_prompt(text) == expected, text
        assert codec.decode(expected) == oracle.decode(expected), text


@pytest.mark.parametrize(
    ("model", "architecture", "splitter"),
    [
        (REAL_MODEL, "llama", "smollm"),
        ("HuggingFaceTB/SmolLM3-3B", "smollm3", "smaug-bpe"),  # Llama 3's, with no BOS
        ("ibm-granite/granite-4.0-350m", "granite", "dbrx"),
        ("ibm-granite/granite-3.3-2b-instruct", "granite", "refact"),
        ("openai-community/gpt2", "llama", "gpt-2"),
    ],
)
def test_a_real_byte_level_tokenizer(tmp_path, model, architecture, splitter):
    spec = Path(hf_hub_download(model, "tokenizer.json")).read_text()
    metadata = byte_level_metadata(json.loads(spec), splitter)
    assert_same_ids(Tokenizer.from_str(spec), metadata, tmp_path, architecture)


def test_qwens_way_to_cut_words_is_that_of_transformers(tmp_path):
    model = json.loads(Path(hf_hub_download("openai-community/gpt2", "tokenizer.json")).read_text())
    merges = [tuple(merge.split()) for merge in model["model"]["merges"]]
    oracle = Qwen2Tokenizer(model["model"]["vocab"], merges).backend_tokenizer
    assert_same_ids(oracle, byte_level_metadata(model, "qwen2"), tmp_path, "qwen2")


@pytest.mark.parametrize(
    ("scheme", "keys"),
    [
        (None, {}),  # Llama 2
        ("first", {"metaspace.prepend_scheme": "first"}),  # Mistral
        ("always", {"metaspace.prepend_scheme": "always"}),
        ("never", {"add_space_prefix": False}),  # Gemma
    ],
)
def test_sentencepiece(tmp_path, scheme, keys):
    trained = sentencepiece_tokenizer(scheme) if scheme else older_sentencepiece_tokenizer()
    spec = json.loads(trained.to_str())
    # As with a real model, the merges of tokenizer.json come from the scores that the file has.
    scores = {text: -float(token) for text, token in spec["model"]["vocab"].items()}
    spec["model"]["merges"] = generate_merges(spec["model"]["vocab"], scores)
    keys = keys | {"model": "llama", "scores": sorted(scores.values(), reverse=True)}
    keys |= {"unknown_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
    metadata = token_metadata(spec) | {f"tokenizer.ggml.{k}": v for k, v in keys.items()}
    assert_same_ids(Tokenizer.from_str(json.dumps(spec)), metadata, tmp_path)


@pytest.mark.parametrize(
    ("spelling", "kind", "ends"),
    [
        ("<end_of_turn>", TokenType.CONTROL, True),
        ("<|im_end|>", TokenType.USER_DEFINED, True),
        ("<|im_start|>", TokenType.CONTROL, False),
        ("</s>", TokenType.CONTROL, True),
        ("</s>", TokenType.USER_DEFINED, False),
        ("</s>", TokenType.NORMAL, False),
    ],
)
def test_which_tokens_end_text_by_their_spelling(tmp_path, spelling, kind, ends):
    keys = {"tokens": ["<stop>", spelling], "token_type": [3, int(kind)], "eos_token_id": 0}
    metadata = {f"tokenizer.ggml.{key}": value for key, value in keys.items()}
    file = GgufModel({"general.architecture": "llama"} | metadata, {}).write(tmp_path / "a.gguf")
    assert read_end_ids(read_header(file).metadata) == ({0, 1} if ends else {0})
