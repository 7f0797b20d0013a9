"""Ids from a GGUF file equal those of the model's own tokenizer.json."""

import json
import random
import re
from pathlib import Path

import pytest
from gguf import TokenType
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer
from transformers import GemmaTokenizer, Qwen2Tokenizer, Qwen3_5Tokenizer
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


def described(path, metadata, architecture):
    model = GgufModel({"general.architecture": architecture}, {}).changed(metadata)
    return read_tokenizer(read_header(model.write(path / "a.gguf")).metadata)


def tiny_byte_level(splitter):
    spec = {"model": {"vocab": {"a": 0, "aa": 1}, "merges": ["a a"]}, "added_tokens": []}
    return byte_level_metadata(spec, splitter)


def assert_same_ids(oracle, metadata, path, architecture="llama"):
    codec = TextCodec(described(path, metadata, architecture))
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


@pytest.mark.parametrize(
    ("name", "kind"), [("qwen2", Qwen2Tokenizer), ("qwen35", Qwen3_5Tokenizer)]
)
def test_qwens_way_to_cut_words_is_that_of_transformers(tmp_path, name, kind):
    oracle = kind().backend_tokenizer
    ours = Tokenizer.from_str(described(tmp_path, tiny_byte_level(name), name).spec)
    for text in texts(["<|endoftext|>"]):
        expected = oracle.pre_tokenizer.pre_tokenize_str(oracle.normalizer.normalize_str(text))
        assert ours.pre_tokenizer.pre_tokenize_str(ours.normalizer.normalize_str(text)) == expected


def test_gemma_4_lists_its_merges(tmp_path):
    model = json.loads(sentencepiece_tokenizer("never").to_str())["model"]
    named = {"unk_token": "<unk>", "bos_token": "<s>", "eos_token": "</s>"}
    named |= {"pad_token": "<unk>", "mask_token": "<unk>", "add_bos_token": True}
    oracle = GemmaTokenizer(model["vocab"], list(map(tuple, model["merges"])), **named)
    keys = {"model": "gemma4", "pre": None, "add_space_prefix": False, "bos_token_id": 1}
    metadata = byte_level_metadata(json.loads(oracle.backend_tokenizer.to_str()), None)
    metadata |= {f"tokenizer.ggml.{key}": value for key, value in keys.items()}
    assert_same_ids(oracle.backend_tokenizer, metadata, tmp_path, "gemma4")


@pytest.mark.parametrize(("architecture", "swallows"), [("phi3", True), ("llama", False)])
def test_phi_3s_markers_swallow_the_spaces_after_them(tmp_path, architecture, swallows):
    keys = {"model": "llama", "tokens": ["<s>", "<|user|>", "▁", "a"], "token_type": [3, 3, 1, 1]}
    keys |= {"scores": [0.0, 0.0, -1.0, -2.0]}
    metadata = {f"tokenizer.ggml.{key}": value for key, value in keys.items()}
    encode = TextCodec(described(tmp_path, metadata, architecture)).encode_prompt
    assert (encode("<|user|> a") == encode("<|user|>a")) is swallows
    assert encode("<s> a") != encode("<s>a")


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
        ("<turn|>", TokenType.CONTROL, True),
        ("<|end|>", TokenType.CONTROL, True),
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


def test_harmonys_text_goes_on_after_the_end_of_a_message(tmp_path):
    keys = {"tokens": ["<|end|>", "<|return|>", "<|call|>"], "token_type": [3, 3, 3]}
    metadata = {f"tokenizer.ggml.{key}": value for key, value in keys.items()}
    file = GgufModel({"general.architecture": "gpt-oss"} | metadata, {}).write(tmp_path / "a.gguf")
    assert read_end_ids(read_header(file).metadata) == {1, 2}
