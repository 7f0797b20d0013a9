"""Real templates, given tools, calls, results, reasoning and an answer to continue."""

from pathlib import Path

import pytest
from huggingface_hub import hf_hub_download
from transformers import PreTrainedTokenizerFast

from pagewarden_service.text.formats.model_formats import ModelFormats, Stage
from tests.support.chats import call, chats, conversation, for_transformers, tool
from tests.support.checkpoints import TOOL_MODEL
from tests.support.tokenizers import load_codec

_FORMATS = {TOOL_MODEL: ("hermes", None), "HuggingFaceTB/SmolLM3-3B": ("hermes", "think")}
_FILES = (
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.jinja",
)


@pytest.fixture(scope="module", params=_FORMATS)
def name(request):
    return request.param


@pytest.fixture(scope="module")
def folder(name):
    return [Path(hf_hub_download(name, file)) for file in _FILES][-1].parent


@pytest.fixture(scope="module")
def codec(folder):
    return load_codec(folder)


def test_the_prompt_equals_that_of_transformers(folder, codec):
    reference = PreTrainedTokenizerFast.from_pretrained(folder)
    for messages, keywords in chats():
        expected = reference.apply_chat_template(messages, **for_transformers(keywords))
        assert codec.encode_chat(conversation(messages, keywords)) == expected["input_ids"]


def test_no_string_of_a_callers_becomes_a_marker(codec):
    markers = {*codec.control_tokens, *map(codec.added_ids.get, codec.template.markers.aliases)}
    spellings = "".join(text for text, token in codec.added_ids.items() if token in markers)

    def markers_in(text):
        asking = {"role": "assistant", "name": text, "tool_calls": [call(text, text, **{text: 1})]}
        result = {"role": "tool", "tool_call_id": text, "name": text, "content": text}
        in_names = [asking, result], {"tools": [tool("f", "", **{text: {"enum": [text]}})]}
        rendered = (codec.encode_chat(conversation(*each)) for each in [*chats(text), in_names])
        return [[token for token in ids if token in markers] for ids in rendered]

    # SmolLM3 takes "/think" in a system message for a switch, and leaves it out.
    assert markers_in(spellings.replace("</think>", "")) == markers_in("plain")


def test_the_formats_and_the_stage_follow_from_the_template(name, codec):
    formats = ModelFormats(codec, codec.eos_ids)
    assert (formats.tools.name, formats.reasoning and formats.reasoning.name) == _FORMATS[name]
    assert bool(codec.template.thinking_switch) == bool(formats.reasoning)
    if formats.reasoning:
        assert codec.decode([formats.lead_id, formats.gap_id]) == "\n\n\n"
    for thinking in (True, False):
        chat = conversation([{"role": "user", "content": "<think>"}], {"thinking": thinking})
        is_closed = formats.reasoning and not thinking
        stage = formats.stage_after(codec.encode_chat(chat))
        assert stage == (Stage.REASONED if is_closed else Stage.START)
