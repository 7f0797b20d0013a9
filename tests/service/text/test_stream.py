import random

import pytest
from tokenizers import Tokenizer, decoders, models

from pagewarden_service.text.stream import StopStrings, TextStream
from tests.support.tokenizers import load_codec, older_sentencepiece_tokenizer, write_tokenizer

KINDS = ["byte_level", "first", "never", "real"]


def plain_ids(codec, text):
    """The text's ids, without BOS or the space that SentencePiece puts first."""
    return codec.encode_prompt("<|im_end|>" + text)[len(codec.encode_prompt("<|im_end|>")) :]


def random_output(rng, codec, random_text):
    """Text, cut anywhere, among the arbitrary tokens of a random model."""
    ids = []
    for _ in range(rng.randint(0, 4)):
        text_ids = plain_ids(codec, random_text(rng, 5))
        ids += text_ids[: rng.choice([None, rng.randint(0, len(text_ids))])]
        ids += rng.choices(range(rng.choice([3, 300, codec.vocab_size])), k=rng.randint(0, 3))
    return ids


def pieces_of(codec, prompt, output, stops=()):
    stream = TextStream(codec, prompt, StopStrings(stops))
    return [*map(stream.push, output), stream.flush()]


def continuation(codec, prompt, output):
    return codec.decode(prompt + output)[len(codec.decode(prompt)) :]


@pytest.mark.parametrize("kind", KINDS)
def test_joined_text_equals_a_one_shot_decode(kind, codec_of, folder_of, random_text):
    codec, library = codec_of(kind), Tokenizer.from_file(str(folder_of(kind) / "tokenizer.json"))
    rng = random.Random(0)
    for _ in range(1500):
        prompt = codec.encode_prompt(random_text(rng, 2) + rng.choice(["", "<|im_end|>"]))
        output = random_output(rng, codec, random_text)
        stops = rng.choice([[], [" the never", "\n\n!never"]])
        text = "".join(pieces_of(codec, prompt, output, stops))
        assert text == continuation(codec, prompt, output), (prompt, output)
        # With SentencePiece, the library lets a bad byte spoil the good characters beside it.
        whole = library.decode(prompt + output)
        if kind in ("byte_level", "real") or "\ufffd" not in whole:
            assert codec.decode(prompt + output) == whole


@pytest.mark.parametrize(
    "decoder", [None, decoders.Metaspace(), decoders.WordPiece(), decoders.BPEDecoder()], ids=str
)
def test_other_decoders_equal_a_one_shot_decode(decoder, tmp_path):
    pieces = ["<unk>", "<s>", "</s>", "▁", "▁a", "b", "##c", "d</w>", ".", "界"]
    tokenizer = Tokenizer(models.WordLevel({p: i for i, p in enumerate(pieces)}, "<unk>"))
    tokenizer.decoder = decoder
    codec = load_codec(write_tokenizer(tmp_path, tokenizer))
    rng = random.Random(0)
    for _ in range(200):
        prompt, output = (rng.choices(range(len(pieces)), k=k) for k in (2, 6))
        assert "".join(pieces_of(codec, prompt, output)) == continuation(codec, prompt, output)


@pytest.mark.parametrize("kind", KINDS)
def test_a_choice_ends_at_the_token_that_completes_a_stop(kind, codec_of):
    codec = codec_of(kind)
    rng = random.Random(1)
    prompt = codec.encode_prompt("the")
    for _ in range(500):
        text = "".join(rng.choices(["a", "b", "ab", " the", "\n", "界", "🦀"], k=12))
        output = plain_ids(codec, text)
        starts = rng.choices(range(len(text)), k=rng.randint(1, 3))
        stops = [text[i : i + rng.randint(1, 5)] + rng.choice(["", "", "a"]) for i in starts]
        min_tokens = rng.choice([0, rng.randint(0, len(output))])

        stream = TextStream(codec, prompt, StopStrings(stops))
        sent, seen = "", ""
        for count, token_id in enumerate(output, 1):
            sent += stream.push(token_id, may_stop=count >= min_tokens)
            so_far = max(
                seen, continuation(codec, prompt, output[:count]).rstrip("\ufffd"), key=len
            )
            matches = [
                start
                for stop in stops
                for start in range(len(so_far))
                if so_far.startswith(stop, start) and start + len(stop) > len(seen)
            ]
            assert stream.stopped == (bool(matches) and count >= min_tokens), (text, stops)
            if stream.stopped:
                assert sent + stream.push(token_id) + stream.flush() == so_far[: min(matches)]
                break
            seen = so_far
        else:
            assert sent + stream.flush() == text


@pytest.mark.parametrize("kind", KINDS)
def test_stops_work_among_invalid_bytes(kind, codec_of, random_text):
    codec = codec_of(kind)
    rng = random.Random(2)
    prompt = codec.encode_prompt("the")
    for _ in range(1000):
        output = random_output(rng, codec, random_text)
        stop = rng.choice(["\ufffd", "\ufffd\ufffd", "a\ufffd", "\n", "\n\ufffd", "e"])
        stream = TextStream(codec, prompt, StopStrings([stop]))
        sent, used = "", []
        for token_id in output:
            if not stream.stopped:
                sent += stream.push(token_id)
                used.append(token_id)
        sent += stream.flush()
        before, found, _ = continuation(codec, prompt, used).partition(stop)
        assert (sent, stream.stopped) == (before, bool(found)), (output, stop)


def test_only_what_could_become_a_stop_is_held_back(codec_of):
    codec = codec_of("byte_level")
    output = [token_id for char in "xaabaaac" for token_id in plain_ids(codec, char)]
    pieces = pieces_of(codec, [], output, ["aabb", "cd"])
    assert pieces == ["x", "", "", "", "aab", "", "a", "aa", "c"]


@pytest.mark.parametrize("kind", ["byte_level", "first"])
@pytest.mark.parametrize(
    ("stop", "sent"),
    [
        ("<|im_end|>", "a"),
        ("a<|im_end|>", ""),
        ("<|im_end|>\nb", "a"),
        ("\nb<|eot_id|>", "a"),
        ("<|im_end|>!", None),
        ("im_end", None),
        ("<|", None),
    ],
)
def test_a_stop_matches_a_control_token_that_it_spells_in_full(kind, stop, sent, codec_of):
    codec = codec_of(kind)
    output = plain_ids(codec, "a<|im_end|>\nb<|eot_id|>c")
    text = "".join(pieces_of(codec, codec.encode_prompt("the"), output, [stop]))
    assert text == ("a\nbc" if sent is None else sent)


@pytest.mark.parametrize("kind", ["byte_level", "first"])
def test_a_character_cut_short_spoils_no_other(kind, codec_of):
    codec = codec_of(kind)
    output = plain_ids(codec, "\n\U00100000\U00100000")[:-1]
    assert "".join(pieces_of(codec, [], output)) == codec.decode(output) == "\n\U00100000\ufffd"


def test_constrained_text_has_no_space_that_a_normalizer_gives_an_added_token(tmp_path):
    tokenizer = older_sentencepiece_tokenizer()
    tokenizer.add_tokens(["wibble"])
    codec = load_codec(write_tokenizer(tmp_path, tokenizer))
    assert "".join(pieces_of(codec, None, [tokenizer.token_to_id("wibble")] * 2)) == "wibble" * 2


@pytest.mark.parametrize("kind", ["byte_level", "first"])
def test_a_character_is_sent_with_its_last_byte(kind, codec_of):
    codec = codec_of(kind)
    assert pieces_of(codec, [], plain_ids(codec, "\U00100000")) == ["", "", "", "\U00100000", ""]


def test_a_leading_space_is_kept_unless_it_starts_the_whole_text(codec_of):
    codec = codec_of("first")
    output = plain_ids(codec, " the")
    assert "".join(pieces_of(codec, codec.encode_prompt("a</s>"), output)) == " the"
    assert "".join(pieces_of(codec, codec.encode_prompt(""), output)) == "the"


@pytest.mark.parametrize("kind", ["byte_level", "first"])
@pytest.mark.parametrize("cut", [1, 2, 3])
def test_a_prompt_may_end_inside_a_character(kind, cut, codec_of):
    codec = codec_of(kind)
    char, after = plain_ids(codec, "\U00100000"), plain_ids(codec, " the")
    prompt = codec.encode_prompt("a") + char[:cut]
    assert "".join(pieces_of(codec, prompt, char[cut:] + after)) == "\U00100000 the"
    assert "".join(pieces_of(codec, prompt, after)) == " the"
    assert pieces_of(codec, prompt, []) == [""]


@pytest.mark.parametrize("kind", ["byte_level", "first"])
def test_invalid_bytes_do_not_pile_up(kind, codec_of):
    codec = codec_of(kind)
    stray_byte = plain_ids(codec, "\U00100000")[-1]
    assert pieces_of(codec, [], [stray_byte] * 1000) == ["\ufffd"] * 1000 + [""]


def test_the_longest_stops_work(codec_of):
    codec = codec_of("byte_level")
    stops = ["x" * 1022 + f"{number:02}" for number in range(64)]
    output = plain_ids(codec, "x" * 3000 + "63 and more")
    assert "".join(pieces_of(codec, [], output, stops)) == "x" * (3000 - 1022)
