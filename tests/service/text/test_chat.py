import random

import pytest
from transformers import PreTrainedTokenizerFast

from pagewarden_service.text import sandbox
from pagewarden_service.text.chat_template import ChatRejectedError, NoChatTemplateError
from pagewarden_service.text.conversation import Conversation, Message, Tool
from tests.support.tokenizers import (
    TEMPLATES,
    byte_level_tokenizer,
    chat_ids,
    load_codec,
    write_tokenizer,
)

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
    reference = PreTrainedTokenizerFast.from_pretrained(folder_of(*case))
    rng = random.Random(0)
    for _ in range(40):
        messages = [(role, random_text(rng)) for role in random_roles(rng)]
        assert chat_ids(codec_of(*case), messages) == reference_ids(reference, messages), messages


@pytest.mark.parametrize("in_files", [False, True])
def test_a_chat_with_tools_gets_the_template_named_tool_use(tmp_path, in_files):
    named = {
        "default": "  {% for m in messages %}{{ m.content }}{% endfor %}\n  \n",
        "tool_use": "\n{% macro of(t) %}{{ t.function.name }}{% endmacro %}{{ of(tools[0]) }}\n ",
    }
    listed = [{"name": name, "template": text} for name, text in named.items()]
    write_tokenizer(tmp_path, byte_level_tokenizer(), chat_template=listed)
    reference = PreTrainedTokenizerFast.from_pretrained(tmp_path)
    if in_files:
        reference.save_pretrained(tmp_path)
        assert (tmp_path / "additional_chat_templates/tool_use.jinja").exists()
    codec, turns = load_codec(tmp_path), [{"role": "user", "content": "Hi"}]
    assert chat_ids(codec, [("user", "Hi")]) == reference_ids(reference, [("user", "Hi")])
    chat = Conversation((Message("user", "Hi"),), (Tool("add", "", "{}"),))
    tools = [{"type": "function", "function": {"name": "add"}}]
    assert codec.encode_chat(chat) == reference.apply_chat_template(turns, tools, return_dict=False)


def test_the_template_comes_from_any_of_its_three_files(tmp_path):
    def rendered():
        codec = load_codec(tmp_path)
        return codec.decode(chat_ids(codec, [("user", "")]))

    named = [{"name": "tool_use", "template": "tools"}, {"name": "default", "template": "listed"}]
    write_tokenizer(tmp_path, byte_level_tokenizer(), chat_template=named)
    (tmp_path / "chat_template.json").write_text('{"chat_template": "legacy"}')
    assert rendered() == "listed"
    write_tokenizer(tmp_path, byte_level_tokenizer())
    assert rendered() == "legacy"
    (tmp_path / "chat_template.jinja").write_text("file")
    assert rendered() == "file"
    (tmp_path / "chat_template.json").unlink()
    for template in (named[:1], None):
        write_tokenizer(tmp_path, byte_level_tokenizer(), chat_template=template)
        with pytest.raises(NoChatTemplateError):
            rendered()


@pytest.mark.parametrize(
    "template",
    [
        "{{ dict.fromkeys(messages | map(attribute='role')) | list }}{{ dict.fromkeys('ab', 0) }}",
        "{{ dict(messages[0], a=1) | tojson(separators=(',', ':'), sort_keys=true) }}",
        "{% set ns = namespace({'a': 1}, self=2) %}{{ ns.a + ns.self }}",
        "{% set c, j = cycler(1, 2), joiner() %}{{ j() ~ c.next() ~ j() ~ c.next() }}",
        "{% with n = messages | length %}{{ 0 < n <= 2 }}{% endwith %}",
    ],
)
def test_a_template_has_what_transformers_offers(template, codec_of, folder_of):
    reference = PreTrainedTokenizerFast.from_pretrained(folder_of("byte_level", template))
    messages = [("user", "é<"), ("user", "b")]
    ids = chat_ids(codec_of("byte_level", template), messages)
    assert ids == reference_ids(reference, messages)


def reason_for(codec, content="a"):
    with pytest.raises(ChatRejectedError) as caught:
        chat_ids(codec, [("user", content)])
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
        "{{ dict.mro() }}",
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
        chat_ids(codec, [("user", "a")])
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
        "{% macro f(x, n) %}{{ f(x ~ x, n - 1) if n }}{% endmacro %}{{ f('ab', 22) }}",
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
    assert chat_ids(codec, [("user", "<|eot_id|>")] * 4096).count(end_of_turn) == 4096
