"""A damaged, cut, hostile or unsupported GGUF file gets one clear line, in little memory."""

import itertools
import os
import random
import struct
import tracemalloc

import gguf
import numpy as np
import pytest
from gguf import GGMLQuantizationType as Element

from pagewarden_engine.checkpoint.gguf import sentencepiece
from pagewarden_engine.checkpoint.gguf.header import read_header
from pagewarden_engine.checkpoint.source import open_checkpoint
from pagewarden_engine.errors import StartupError
from pagewarden_engine.model.decoder import parameter_shapes
from pagewarden_engine.model.weights import Weights
from pagewarden_service.text.codec import TextCodec
from tests.support.gguf_files import convert, write_gguf_family

HUGE = 2**63 - 1
ROUNDS = int(os.environ.get("GGUF_FUZZ_ROUNDS", "300"))
TOKENS, UP = b"tokenizer.ggml.tokens", b"blk.0.ffn_up.weight"


def read_all(path):
    """All that a server does with the file."""
    checkpoint = open_checkpoint(str(path), None, lambda *_: None)
    weights = Weights(checkpoint)
    TextCodec(checkpoint.tokenizer()).encode_prompt("Hello there, 12 🙂")
    for name, shape in parameter_shapes(checkpoint.config).items():
        list(weights.matrix(name, shape[0], shape[-1]).parts())


def assert_refused(path, message):
    with pytest.raises(StartupError, match=message) as refusal:
        read_all(path)
    assert str(refusal.value).isprintable()


@pytest.fixture
def file(tiny_gguf, tmp_path):
    return tiny_gguf.write(tmp_path / "a.gguf")


# After a key come its kind, its items' kind and their count. After the name of a matrix come its
# count of dimensions, the two sizes, its type and its offset.
@pytest.mark.parametrize(
    ("after", "skip", "code", "value", "message"),
    [
        (b"", 0, "4s", b"<htm", "is not a GGUF file: it starts with b'<htm'"),
        (b"GGUF", 0, "I", 1, "of version 1"),
        (b"GGUF", 0, "I", 3 << 24, "for big-endian processors"),
        (b"GGUF", 4, "Q", HUGE, f"claims {HUGE} tensors"),
        (b"GGUF", 12, "Q", HUGE, f"claims {HUGE} keys"),
        (b"GGUF", 20, "Q", HUGE, f"claims {HUGE} bytes in a name"),
        (b"general.architecture", 0, "I", 99, "unknown kind 99"),
        (b"general.architecture", 4, "Q", HUGE, "its header runs past"),
        (b"general.architecture", 4, "Q", 1 << 30, "longer than the limit"),
        (TOKENS, 4, "I", 9, "nests lists"),
        (TOKENS, 8, "Q", HUGE, f"claims {HUGE} items"),
        (TOKENS, 16, "Q", HUGE, "its header runs past"),
        (TOKENS, 24, "B", 0xFF, "not UTF-8"),
        (UP, 0, "I", 2**32 - 1, "has 4294967295 dimensions"),
        (UP, 4, "Q", HUGE, 'ffn_up.weight" runs past'),
        (UP, 4, "Q", 0, "which F32 cannot hold"),
        (UP, 20, "I", Element.Q4_K, "which Q4_K cannot hold"),
        (UP, 20, "I", 1000, "has type 1000"),
        (UP, 24, "Q", 2**63, 'ffn_up.weight" runs past'),
        (UP, 24, "Q", 32, "overlaps"),
        (UP, 24, "Q", 2**20 + 1, "not aligned"),
        (b"blk.0.attn_k", -1, "c", b"v", "twice"),
        (b"llama.block_count", 4, "I", 2**31 - 1, "block_count is 2147483647"),
        (b"llama.context_length", 4, "I", 2**31 - 1, "context_length is 2147483647"),
        (b"llama.embedding_length", 4, "I", 2**30, "token_embd.weight has shape"),
        (b"llama.feed_forward_length", 4, "I", 2**30, "_proj.weight has shape"),
    ],
)
def test_a_hostile_number_costs_little_memory(file, after, skip, code, value, message):
    data = bytearray(file.read_bytes())
    struct.pack_into(f"<{code}", data, data.index(after) + len(after) + skip, value)
    with file.open("wb") as large:
        large.write(data)
        large.truncate(2 << 30)  # a hole, so that the file's size is no bound
    tracemalloc.start()
    try:
        assert_refused(file, message)
        assert tracemalloc.get_traced_memory()[1] < 8 << 20
    finally:
        tracemalloc.stop()


def test_a_file_that_is_cut_anywhere(file):
    data = file.read_bytes()
    for size in [len(data) - 1, *range(20_000, 4, -199)]:
        file.write_bytes(data[:size])
        assert_refused(file, f"is cut short or damaged: .* runs past its {size} bytes")


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("general.architecture", "mamba\n\x1b[2J"),
        ("general.type", "adapter"),
        ("general.alignment", 48),
        ("llama.attention.head_count_kv", 3),
        ("llama.attention.head_count", None),
        ("llama.rope.dimension_count", 8),
        ("llama.rope.freq_base", float("nan")),
        ("llama.rope.scaling.factor", 1e-40),
        ("llama.rope.scaling.type", "longrope"),
        ("llama.final_logit_softcapping", 30.0),
        ("llama.attention.causal", False),
        ("llama.invented_next_year", 1),
        ("tokenizer.ggml.model", "t5"),
        ("tokenizer.ggml.pre", "unheard-of"),
        ("tokenizer.ggml.pre", None),
        ("tokenizer.ggml.merges", ["no such"]),
        ("tokenizer.ggml.token_type", [1, 1]),
        ("tokenizer.ggml.eos_token_id", 320),
        ("tokenizer.chat_template", 7),
    ],
)
def test_a_setting_that_cannot_be_served_is_named(tiny_gguf, tmp_path, key, value):
    assert_refused(tiny_gguf.changed({key: value}).write(tmp_path / "a.gguf"), f'{key}"? is ')


@pytest.mark.parametrize(
    ("name", "tensor", "message"),
    [
        ("token_embd.weight", None, "lacks the tensor token_embd.weight"),
        ("blk.1.ffn_down.weight", None, "lacks the tensor model.layers.1.mlp.down_proj"),
        ("blk.0.ffn_up.bias", np.ones(160, np.float32), '"blk.0.ffn_up.bias", which'),
        ("rope_freqs.weight", np.zeros(8, np.float32), "8 F32 numbers from 0.001"),
        (
            "blk.0.ffn_up.weight",
            (np.full((160, 36), 0xFF, np.uint8), Element.Q4_0),
            'ffn_up.weight" has a scale that is not finite',
        ),
    ],
)
def test_a_tensor_that_does_not_fit_is_named(tiny_gguf, tmp_path, name, tensor, message):
    assert_refused(tiny_gguf.changed(tensors={name: tensor}).write(tmp_path / "a.gguf"), message)


@pytest.mark.parametrize(
    ("family", "keys", "tensors", "message"),
    [
        ("qwen3_5", {"ssm.group_count": 4}, {}, "must divide the 6 value heads"),
        ("qwen3_5", {"ssm.inner_size": 6 << 20}, {}, "ssm_out.weight has shape"),
        ("qwen3_5", {"rope.dimension_count": 7}, {}, "must be an even number"),
        ("qwen3_5", {}, {"blk.0.ssm_a": np.ones(6, np.float32)}, "decay that is not negative"),
        ("gemma4", {"attention.shared_kv_layers": 3}, {}, "would have no keys"),
        ("phi3", {}, {"rope_factors_short.weight": None}, "short.weight must be 6 F32"),
        ("phi3", {}, {"rope_factors_long.weight": None}, "lacks the tensor rope_factors_long"),
        ("gemma3", {}, {"rope_factors_long.weight": np.ones(12, np.float32)}, "have no place for"),
        ("gpt_oss", {"attn_logit_softcapping": 9.0}, {}, "asks for arithmetic"),
    ],
)
def test_what_only_some_architectures_have_is_checked(tmp_path, family, keys, tensors, message):
    model = convert(write_gguf_family(tmp_path, family))
    keys = {f"{model.metadata['general.architecture']}.{key}": each for key, each in keys.items()}
    assert_refused(model.changed(keys, tensors).write(tmp_path / "a.gguf"), message)


def as_sentencepiece(model, tokens):
    keys = {"model": "llama", "pre": None, "merges": None, "tokens": tokens}
    keys["scores"] = [-float(index) for index in range(len(tokens))]
    keys["token_type"] = [3, 3, 3] + [1] * (len(tokens) - 3)
    return model.changed({f"tokenizer.ggml.{key}": value for key, value in keys.items()})


BINARY = ["".join(word) for size in range(1, 8) for word in itertools.product("ab", repeat=size)]


def test_a_vocabulary_that_merges_in_too_many_ways(tiny_gguf, tmp_path, monkeypatch):
    monkeypatch.setattr(sentencepiece, "_MOST_MERGES", 1000)
    model = as_sentencepiece(tiny_gguf, ["<unk>", "<s>", "</s>", *BINARY])
    assert_refused(model.write(tmp_path / "a.gguf"), "merge in more than 1000 ways")


def test_parts_must_be_whole_and_of_one_file(tiny_gguf, tmp_path):
    first = tiny_gguf.write(tmp_path / "a.gguf", split_max_tensors=8)
    _, second, third = sorted(tmp_path.iterdir())
    read_all(first)
    assert_refused(tmp_path, f"folder of GGUF files.*{first.name}")
    assert_refused(second, f"not the first of its parts. Give --model {first.name}")
    third.write_bytes(second.read_bytes())
    assert_refused(first, "split.no is 1, but part 3 should have 2")
    third.unlink()
    assert_refused(first, f"{third.name} is missing")
    assert_refused(first.rename(tmp_path / "renamed.gguf"), "is one of 3 parts")
    assert_refused(first, "is not a file that exists")


@pytest.mark.parametrize("family", ["llama3", "mixtral", "gemma3", "qwen3_5_moe", "gemma4"])
def test_any_change_to_the_header_is_served_or_is_one_line(tmp_path, family):
    model = convert(write_gguf_family(tmp_path, family))
    for name, tensor in model.tensors.items():
        if tensor.ndim > 1 and tensor.shape[-1] % 32 == 0:
            model.tensors[name] = gguf.quantize(tensor, Element.Q4_0), Element.Q4_0
    if family != "llama3":
        model = as_sentencepiece(model, ["<unk>", "<s>", "</s>", *BINARY[:30]])
    file = model.write(tmp_path / "a.gguf")
    header = min(entry.offset for entry in read_header(file).tensors.values())
    original, rng, refused = file.read_bytes()[:header], random.Random(0), 0
    # Most of a header is text, so half of the changes aim at the numbers after a name.
    ends = [original.index(name.encode()) + len(name) for name in (*model.metadata, *model.tensors)]
    for _ in range(ROUNDS):
        data = bytearray(original)
        for _ in range(rng.randint(1, 2)):
            place = rng.choice([rng.randrange(header), rng.choice(ends) + rng.randrange(0, 32, 4)])
            word = rng.choice([0, 1, 2**31 - 1, 2**32 - 1, rng.randrange(40), rng.getrandbits(32)])
            size = rng.choice([1, 4])
            data[place : place + size] = word.to_bytes(4, "little")[:size]
        with file.open("r+b") as opened:
            opened.write(data[:header])
        if line := refusal_of(file):
            assert line.isprintable()
            assert len(line) < 600
            refused += 1
    assert ROUNDS / 2 < refused < ROUNDS


def refusal_of(file):
    try:
        read_all(file)
    except StartupError as error:
        return str(error)
    return None
