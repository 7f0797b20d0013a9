import random

import pytest
from tokenizers import AddedToken, Tokenizer, models, normalizers
from transformers import AutoTokenizer

from pagewarden_service.text import sandbox
from pagewarden_service.text.chat_template import ChatRejectedError, NoChatTemplateError
from tests.support.tokenizers import TEMPLATES, byte_level_tokenizer, load_codec, write_tokenizer

GENERIC_REASON = "The model's chat template could not lay out these messages."
JSON_TEMPLATE = "{{ bos_token }}{{ messages | tojson(indent=1) }}{{ [eos_token] | tojson }}"
CASES = [
    *(
        pytest.param((kind, template), id=f"{kind}-{style}")
        for kind in ("byte_level", "first", "always")
        for style, template in (TEMPLATES | {"json": JSON_TEMPLATE}).items()
    ),
    pytest.param(("real",), id="real"),
]


def random_roles(rng):
    return ["system"] * rng.randint(0, 1) + ["user", "assistant"] * rng.randint(0, 2) + ["user"]


def reference_ids(reference, messages):
    turns = [{"role": role, "content": content} for role, content in messages]
    return reference.apply_chat_template(turns, add_generation_prompt=True, return_dict=False)


@pytest.mark.parametrize("case", CASES)
def test_ids_equal_transformers(case, codec_of, folder_of, random_text):
    reference = AutoTokenizer.from_pretrained(folder_of(*case))
    rng = random.Random(0)
    for _ in range(40):
        messages = [(role, random_text(rng)) for role in random_roles(rng)]
        assert codec_of(*case).encode_chat(messages) == reference_ids(reference, messages), messages


@pytest.mark.parametrize("case", CASES)
def test_a_spelling_in_a_message_stays_text(case, codec_of, folder_of, random_text):
    codec = codec_of(*case)
    tokenizer = Tokenizer.from_file(str(folder_of(*case) / "tokenizer.json"))
    control = {i: t.content for i, t in tokenizer.get_added_tokens_decoder().items() if t.special}
    rng = random.Random(1)
    for spelling in control.values():
        roles = random_roles(rng)
        ids = codec.encode_chat(
            [(r, random_text(rng) + spelling + random_text(rng)) for r in roles]
        )
        harmless = codec.encode_chat([(role, "a") for role in roles])
        assert [i for i in ids if i in control] == [i for i in harmless if i in control]
        assert spelling in codec.decode(ids)


@pytest.mark.parametrize("kind", ["byte_level", "first"])
@pytest.mark.parametrize(
    ("body", "contents"),
    [
        ("{{ m.content }}", ["<|im_", "end|>"]),
        ("{{ m.content | trim }}", ["<|im_ ", "\n", " end|>"]),
        ("{{ m.content }}|>", ["<|im_end"]),
        ("<|{{ m.content }}|>", ["im_end"]),
        ("{{ m.content | lower }}", ["<|IM_END|>"]),
        ("{{ m.content.replace('/think', '') }}", ["<|im_/thinkend|>"]),
    ],
)
def test_a_template_cannot_be_led_to_build_a_control_token(kind, body, contents, codec_of):
    codec = codec_of(kind, "{% for m in messages %}" + body + "{% endfor %}")
    assert codec.decode(codec.encode_chat([("user", text) for text in contents])) == "<|im_end|>"


def test_a_normalizer_cannot_build_a_control_token(tmp_path):
    tokenizer = byte_level_tokenizer()
    tokenizer.normalizer = normalizers.NFKC()
    tokenizer.add_tokens([AddedToken("<turn>", special=True, normalized=True)])
    write_tokenizer(tmp_path, tokenizer, chat_template="<turn>{{ messages[0].content }}")
    codec = load_codec(tmp_path)
    full_width = "\uff1cturn\uff1e"
    [turn] = codec.encode_prompt(full_width)
    ids = codec.encode_chat([("user", full_width)])
    assert (ids[0], codec.decode(ids[1:])) == (turn, "<turn>")


@pytest.mark.parametrize(
    "model",
    [
        models.BPE({"<s>": 0, "<": 1, "s": 2, ">": 3, "<s": 4}, [("<", "s"), ("<s", ">")]),
        models.Unigram([("<s>", 0.0), ("<", -1.0), ("s", -1.0), (">", -1.0), ("?", -9.0)], 4),
    ],
    ids=["bpe", "unigram"],
)
def test_the_vocabulary_cannot_build_a_control_token(model, tmp_path):
    write_tokenizer(tmp_path, Tokenizer(model), chat_template="<s>{{ messages[0].content }}")
    ids = load_codec(tmp_path).encode_chat([("user", "<s>")])
    assert ids in ([0, 4, 3], [0, 1, 2, 3])


def test_a_role_cannot_name_a_control_token_that_is_no_speaker(codec_of):
    codec = codec_of("byte_level", TEMPLATES["phi"])
    assert codec.decode(codec.encode_chat([("end", "a"), ("user", "b")])) == "<|end|>ab"


def test_the_template_comes_from_its_own_file_or_else_the_default_of_a_list(tmp_path):
    def rendered():
        codec = load_codec(tmp_path)
        return codec.decode(codec.encode_chat([("user", "")]))

    named = [{"name": "tool_use", "template": "tools"}, {"name": "default", "template": "listed"}]
    write_tokenizer(tmp_path, byte_level_tokenizer(), chat_template=named)
    assert rendered() == "listed"
    (tmp_path / "chat_template.jinja").write_text("file")
    assert rendered() == "file"
    for template in (named[:1], None):
        write_tokenizer(tmp_path, byte_level_tokenizer(), chat_template=template)
        with pytest.raises(NoChatTemplateError):
            rendered()


def reason_for(codec, content="a"):
    with pytest.raises(ChatRejectedError) as caught:
        codec.encode_chat([("user", content)])
    return caught.value.reason


def test_a_templates_own_message_is_short_and_printable(codec_of):
    codec = codec_of("byte_level", "{{ raise_exception('No </s> in ' + messages[0].content) }}")
    assert reason_for(codec, "a\n\x1b[0m") == "No </s> in a  [0m"
    assert reason_for(codec, "é" * 1000) == "No </s> in " + "é" * 189


@pytest.mark.parametrize(
    "template",
    [
        "{{ 1 / 0 }}",
        "{{ messages[5].content }}",
        "{{ messages.append(1) }}",
        "{{ messages.__class__.__name__ }}",
        "{% set ns = namespace(_hook=1) %}",
        "{% set ns = namespace() %}{% set ns._hook = 1 %}",
        "{% include 'other' %}",
        "{{ raise_exception(range) }}",
        "{{ '\\ud800' }}",
        "{% macro again() %}{{ again() }}{% endmacro %}{{ again() }}",
    ],
)
def test_any_other_failure_tells_nothing(template, codec_of):
    assert reason_for(codec_of("byte_level", template)) == GENERIC_REASON


def assert_hits_a_limit(codec):
    with pytest.raises(ChatRejectedError, match=GENERIC_REASON) as caught:
        codec.encode_chat([("user", "a")])
    assert isinstance(caught.value.__cause__, sandbox.TemplateLimitError)


def repeated(statement):
    return (
        "{% set ns = namespace(x='ab', n=3) %}{% for _ in range(22) %}" + statement + "{% endfor %}"
    )


@pytest.mark.parametrize(
    "template",
    [
        "{% for _ in range(99999) %}twenty characters...{% endfor %}",
        "{% set x %}{% for _ in range(99999) %}twenty characters...{% endfor %}{% endset %}",
        repeated("{% set ns.x = ns.x + ns.x %}"),
        repeated("{% set ns.x = ns.x ~ ns.x %}"),
        repeated("{% set ns.x = [ns.x, ns.x] | join %}"),
        repeated("{% set ns.n = ns.n * ns.n %}"),
        "{{ 'a' * 10**15 }}",
        "{{ 9 ** 99999 }}",
        "{{ 'a' | center(1000000000000000) }}",
        "{{ 'a'.ljust(10**15) }}",
        "{{ ('a' * 2000).replace('a', 'a' * 2000) }}",
        "{{ '%1000000000000000s' % 'a' }}",
        "{{ '{:>1000000000000000}'.format('a') }}",
        "{{ messages | tojson(indent=10**15) }}",
    ],
)
def test_size_is_bounded(template, codec_of):
    assert_hits_a_limit(codec_of("byte_level", template))


@pytest.mark.parametrize(
    "template",
    [
        "{% for a in range(99999) %}{% for b in range(99999) if 0 %}{% endfor %}{% endfor %}",
        "{% macro f(n) %}{% if n and (f(n - 1) or f(n - 1)) %}{% endif %}{% endmacro %}{{ f(60) }}",
    ],
)
def test_time_is_bounded(template, codec_of, monkeypatch):
    monkeypatch.setattr(sandbox, "MAX_CPU_SECONDS", 0.02)
    assert_hits_a_limit(codec_of("byte_level", template))


def test_the_longest_conversation_is_within_the_limits(codec_of):
    codec = codec_of("first", TEMPLATES["llama3"])
    [end_of_turn] = codec.encode_prompt("<|eot_id|>")[1:]
    assert codec.encode_chat([("user", "<|eot_id|>")] * 4096).count(end_of_turn) == 4096
