import json
import random
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
from tokenizers import Tokenizer, decoders, models
from transformers import PreTrainedTokenizerFast

from pagewarden_engine.errors import StartupError
from tests.support.tokenizers import (
    TEMPLATES,
    byte_level_tokenizer,
    chat_ids,
    load_codec,
    write_sentencepiece_tokenizer,
    write_tokenizer,
)


def assert_agrees_with_transformers(codec, folder, random_text):
    reference = PreTrainedTokenizerFast.from_pretrained(folder)
    rng = random.Random(0)
    assert codec.vocab_size == len(reference)
    assert codec.eos_ids == {reference.eos_token_id}
    for _ in range(200):
        text = random_text(rng) + rng.choice(["", reference.eos_token]) + random_text(rng)
        ids = reference.encode(text)
        assert codec.encode_prompt(text) == ids, text
        assert codec.decode(ids) == reference.decode(ids, skip_special_tokens=True)


@pytest.mark.parametrize("kind", ["byte_level", "first", "always", "never", "real"])
def test_prompts_agree_with_transformers(kind, codec_of, folder_of, random_text):
    assert_agrees_with_transformers(codec_of(kind), folder_of(kind), random_text)


def test_an_added_token_decodes_to_its_own_spelling(tmp_path):
    tokenizer = byte_level_tokenizer()
    tokenizer.add_tokens(["café", "<é>"])
    codec = load_codec(write_tokenizer(tmp_path, tokenizer))
    assert codec.decode(codec.encode_prompt("a café<é>")) == "a café<é>"


def test_tokens_that_only_the_config_declares_count(tmp_path, random_text):
    tokenizer = byte_level_tokenizer()
    listed = {tokenizer.get_vocab_size(): {"content": "<|stop|>", "special": True, "rstrip": True}}
    write_tokenizer(tmp_path, tokenizer, added_tokens_decoder=listed, eos_token="<|stop|>")
    assert_agrees_with_transformers(load_codec(tmp_path), tmp_path, random_text)


def test_bos_is_added_once(tmp_path):
    codec = load_codec(write_sentencepiece_tokenizer(tmp_path))
    assert codec.vocab_size == 320
    for ids in (
        codec.encode_prompt("the"),
        codec.encode_prompt("<s>the"),
        chat_ids(codec, [("user", "the")]),
    ):
        assert ids[0] == 1
        assert ids.count(1) == 1
    assert codec.encode_prompt("<s><s>") == [1, 1]


@pytest.mark.parametrize("kind", ["byte_level", "first", "always", "never"])
@pytest.mark.parametrize("text", [" the", "the", "\n", ". The"])
def test_a_continuation_adds_its_text_and_no_more(codec_of, kind, text):
    codec = codec_of(kind)
    assert codec.decode(codec.encode_prompt("a") + codec.encode_continuation(text)) == "a" + text


def test_a_bos_that_the_caller_doubled_is_kept(codec_of):
    assert codec_of("byte_level").encode_prompt("<s><s>") == [1, 1]


def test_stored_truncation_padding_and_dropout_are_ignored(tmp_path):
    tokenizer = byte_level_tokenizer()
    expected = {text: tokenizer.encode(text).ids for text in ("a", "a b " * 20)}
    tokenizer.model.dropout = 1.0
    tokenizer.enable_truncation(8)
    tokenizer.enable_padding(length=8)
    codec = load_codec(write_tokenizer(tmp_path, tokenizer))
    assert {text: codec.encode_prompt(text) for text in expected} == expected


def test_eos_ids_are_the_union_of_both_files(tmp_path):
    write_tokenizer(tmp_path, byte_level_tokenizer())
    (tmp_path / "special_tokens_map.json").write_text('{"eos_token": {"content": "<unk>"}}')
    assert load_codec(tmp_path).eos_ids == {0, 2}


def test_holes_in_the_vocabulary_are_reported(tmp_path):
    Tokenizer(models.BPE({"a": 0, "b": 3}, [])).save(str(tmp_path / "tokenizer.json"))
    codec = load_codec(tmp_path)
    assert (codec.vocab_size, codec.missing_ids, codec.eos_ids) == (4, {1, 2}, set())


def test_a_chat_keeps_the_ids_past_a_hole(tmp_path):
    tokenizer = Tokenizer(models.BPE({"<s>": 0, "a": 1, "b": 3}, []))
    write_tokenizer(tmp_path, tokenizer, chat_template="<s>{{ messages[0].content }}")
    assert chat_ids(load_codec(tmp_path), [("user", "ab")]) == [0, 1, 3]


def test_files_may_have_a_bom_and_crlf(tmp_path):
    write_tokenizer(tmp_path, byte_level_tokenizer())
    (tmp_path / "chat_template.jinja").write_text("{% if true %}\na\nb{% endif %}\n")
    for path in tmp_path.iterdir():
        path.write_bytes(b"\xef\xbb\xbf" + path.read_bytes().replace(b"\n", b"\r\n"))
    codec = load_codec(tmp_path)
    assert codec.decode(chat_ids(codec, [("user", "")])) == "a\nb"


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("tokenizer.json", None),
        ("tokenizer.json", b"{"),
        ("tokenizer.json", b'{"model": 3}'),
        ("tokenizer_config.json", b'{"added_tokens_decoder": {"1": 5}}'),
        ("tokenizer_config.json", b'{"chat_template": 5}'),
        ("tokenizer_config.json", json.dumps({"chat_template": "{{ 1 | nothing }}"}).encode()),
        ("chat_template.json", b'{"chat_template": 5}'),
        ("chat_template.jinja", b"{% if %}"),
        ("chat_template.jinja", b"{% break %}"),
        ("chat_template.jinja", b"\xff"),
    ],
)
def test_a_bad_file_is_named_in_one_line(name, content, tmp_path):
    write_tokenizer(tmp_path, byte_level_tokenizer())
    if content is None:
        (tmp_path / name).unlink()
    else:
        (tmp_path / name).write_bytes(content)
    with pytest.raises(StartupError, match=name) as caught:
        load_codec(tmp_path)
    assert "\n" not in str(caught.value)


def test_a_decoder_that_cannot_be_streamed_is_refused_by_name(tmp_path):
    tokenizer = byte_level_tokenizer()
    tokenizer.decoder = decoders.Sequence([decoders.ByteLevel(), decoders.CTC()])
    with pytest.raises(StartupError, match=r"ByteLevel \+ CTC"):
        load_codec(write_tokenizer(tmp_path, tokenizer))


def test_threads_get_the_same_ids(codec_of, random_text):
    codec = codec_of("first", TEMPLATES["llama2"])
    rng = random.Random(0)
    texts = [random_text(rng, 300) + "</s>" for _ in range(64)]

    def encode(text):
        return codec.encode_prompt(text), chat_ids(codec, [("user", text)])

    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(encode, texts)) == list(map(encode, texts))


def test_the_text_layer_loads_no_heavy_library():
    script = (
        "import sys, pagewarden_service.text.stream;"
        "print({'torch', 'transformers', 'grpc'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", script], text=True).strip() == "set()"
