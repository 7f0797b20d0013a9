"""Each format's real templates, which llama.cpp collects. `make test-templates` runs this."""

import os
import re
from pathlib import Path

import pytest
from jinja2 import TemplateError
from transformers.utils.chat_template_utils import render_jinja_template

from pagewarden_service.text.chat_template import ChatRejectedError
from tests.support.chats import chats, conversation, for_transformers
from tests.support.replies import Model, Reply

_FORMATS = {
    "Qwen-Qwen2.5-7B-Instruct": ("hermes", None),
    "Qwen-Qwen3-0.6B": ("hermes", "think"),
    "Qwen-QwQ-32B": ("hermes", "think"),
    "Qwen3-Coder": ("qwen-xml", None),
    "Qwen3.5-4B": ("qwen-xml", "think"),
    "meta-llama-Llama-3.1-8B-Instruct": ("llama3", None),
    "meta-llama-Llama-3.2-3B-Instruct": ("llama3", None),
    "meta-llama-Llama-3.3-70B-Instruct": ("llama3", None),
    "mistralai-Mistral-Nemo-Instruct-2407": ("mistral", None),
    "Mistral-Small-3.2-24B-Instruct-2506": ("mistral", None),
    "mistralai-Ministral-3-14B-Reasoning-2512": ("mistral", "mistral"),
    "google-gemma-4-31B-it": ("gemma4", "gemma4"),
    "openai-gpt-oss-120b": ("harmony", "harmony"),
}
_MARKER = r'<\|[\w"]+\|?>|<\w+\|>|</?(?:think|tool_call|tool_response)>|\[/?[A-Z_]{4,}\]'
_ENDS = r"</s>|<\|(im_end|eot_id|call)\|>|<\|tool_response>"


@pytest.fixture(scope="module", params=_FORMATS)
def name(request):
    return request.param


@pytest.fixture(scope="module")
def model(name):
    text = (Path(os.environ["TEMPLATES"]) / f"{name}.jinja").read_text()
    return Model(text, sorted({*re.findall(_MARKER, text), "<|constrain|>"}))


def by_transformers(model, messages, **keywords):
    template, named = model.codec.template.text, {"bos_token": "<s>", "eos_token": "</s>"}
    return render_jinja_template([messages], chat_template=template, **named, **keywords)[0][0]


def test_the_formats(name, model):
    tools, reasoning = model.formats.tools, model.formats.reasoning
    assert (tools.name, reasoning and reasoning.name) == _FORMATS[name]


@pytest.mark.parametrize(("messages", "keywords"), chats())
def test_the_prompt_equals_that_of_transformers(model, messages, keywords):
    try:
        expected = by_transformers(model, messages, **for_transformers(keywords))
    except TemplateError:
        with pytest.raises(ChatRejectedError):
            model.codec.encode_chat(conversation(messages, keywords))
    else:
        assert model.codec.encode_chat(conversation(messages, keywords)) == model.ids(expected)


def test_a_call_as_the_template_writes_it_is_allowed_and_read_back(model):
    (_, question, asking, _), keywords = chats()[1]
    whole = by_transformers(model, [question, asking], enable_thinking=True, **keywords)
    before = by_transformers(
        model, [question], add_generation_prompt=True, enable_thinking=True, **keywords
    )
    prompt = before if whole.startswith(before) else before.rpartition("<think>")[0]
    output = re.split(_ENDS, whole.removeprefix(prompt))[0]
    stage = model.formats.stage_after(model.ids(prompt))

    tools = {each["function"]["name"]: each["function"]["parameters"] for each in keywords["tools"]}
    parts = Reply(model, tools, stage=stage).read(output)
    assert parts.calls == [("weather", {"city": "Zürich", "days": 2})]
    assert parts.text == ""
    assert parts.reasoning in ("", "Zürich")
