"""The openai package drives a real server. The model is random, and logit_bias steers it."""

import json
from typing import Literal

import openai
import pydantic
import pytest
import torch
from openai.types import Completion, Model
from openai.types.chat import ChatCompletion, ChatCompletionChunk
from openai.types.responses import Response, ResponseStreamEvent
from transformers import AutoModelForCausalLM

from pagewarden.v1 import inference_pb2 as pb
from tests.client.scripted import piece
from tests.gateway.harness import CHAT, COMPLETIONS, HELLO, RESPONSES, events
from tests.support.checkpoints import EOS_ID
from tests.support.streams import ids
from tests.support.tool_checkpoint import CALL, END_THINK, THINK

EVENT = pydantic.TypeAdapter(ResponseStreamEvent)
SEEDED = {"seed": 7, "ignore_eos": True}
THINKS = {"logit_bias": {END_THINK: -100, EOS_ID: -100}, "max_reasoning_tokens": 5, "seed": 1}


class Weather(pydantic.BaseModel):
    """Gets the weather."""

    city: Literal["Boston", "Zürich"]
    in_celsius: bool


def response_events(http, **fields):
    stream = [EVENT.validate_python(e) for e in events(http.post(RESPONSES, stream=True, **fields))]
    assert [event.sequence_number for event in stream] == list(range(len(stream)))
    return stream


def test_models_and_health(http, tool_model):
    [listed] = http.raw.get("/v1/models").json()["data"]
    assert (Model.model_validate(listed).id, listed["max_model_len"]) == (tool_model.name, 512)
    assert list(http.sdk.models.list()) == [http.sdk.models.retrieve(tool_model.name)]
    with pytest.raises(openai.NotFoundError, match="The only model is"):
        http.sdk.models.retrieve("owner/other")
    assert http.raw.get("/health").json() == {"status": "ok"}


def test_a_chat_is_the_same_streamed_or_not(http, tool_model):
    request = {"model": "any", "messages": HELLO, "n": 3, "max_completion_tokens": 20, "seed": 7}
    request |= {"logprobs": True, "top_logprobs": 2, "extra_body": {"ignore_eos": True}}
    raw = http.sdk.chat.completions.with_raw_response.create(**request)
    whole = ChatCompletion.model_validate_json(raw.text)
    assert (whole.model, whole.usage.completion_tokens) == (tool_model.name, 60)
    assert whole.usage.total_tokens == whole.usage.prompt_tokens + 60
    assert len({choice.message.content for choice in whole.choices}) == 3

    usage = {"stream_options": {"include_usage": True}}
    *chunks, last = http.sdk.chat.completions.create(**request, **usage, stream=True)
    for chunk in (*chunks, last):
        ChatCompletionChunk.model_validate(chunk.to_dict())
    assert (last.choices, last.usage.completion_tokens) == ([], 60)
    for choice in whole.choices:
        own = [chunk.choices[0] for chunk in chunks if chunk.choices[0].index == choice.index]
        assert own[0].delta.role == "assistant"
        assert [part.finish_reason for part in own] == [None] * (len(own) - 1) + ["length"]
        assert "".join(part.delta.content or "" for part in own) == choice.message.content
        entries = [entry for part in own if part.logprobs for entry in part.logprobs.content]
        assert entries == choice.logprobs.content
        assert [len(entry.top_logprobs) for entry in entries] == [2] * 20


def test_the_bytes_of_logprobs_spell_the_text(http):
    text = "né 日本語 🙂"
    reply = http.post(CHAT, choice=[text], logprobs=True, reasoning_effort="none").json()
    *entries, ending = reply["choices"][0]["logprobs"]["content"]
    assert bytes(byte for entry in entries for byte in entry["bytes"]).decode() == text
    assert ending["token"] == "<|im_end|>"


@pytest.mark.parametrize("is_streamed", [False, True])
def test_a_tool_loop_and_parse_in_a_chat(http, is_streamed):
    def ask(**options):
        options |= {"model": "any", "messages": chat, "reasoning_effort": "none", "seed": 1}
        if not is_streamed:
            return http.sdk.chat.completions.parse(**options).choices[0]
        with http.sdk.chat.completions.stream(**options) as stream:
            return stream.get_final_completion().choices[0]

    chat = [{"role": "developer", "content": [{"type": "text", "text": "Be brief."}]}, *HELLO]
    tools = [openai.pydantic_function_tool(Weather)]
    asking = ask(tools=tools, parallel_tool_calls=False, logit_bias={CALL: 100})
    [call] = asking.message.tool_calls
    assert (asking.finish_reason, call.function.name) == ("tool_calls", "Weather")
    assert isinstance(call.function.parsed_arguments, Weather)
    chat += [asking.message, {"role": "tool", "tool_call_id": call.id, "content": "17"}]
    answer = ask(tools=tools, tool_choice="none", response_format=Weather)
    assert (answer.finish_reason, answer.message.tool_calls) == ("stop", None)
    assert isinstance(answer.message.parsed, Weather)


def test_a_history_reaches_the_server_whole_from_both_routes(front, script):
    script.messages = [piece("a", last=True)]
    call, parts = {"name": "f", "arguments": "{}"}, [{"type": "text", "text": t} for t in "ab"]
    opening = [{"role": "developer", "content": parts}, *HELLO]
    said = {"role": "assistant", "content": "So"}
    messages = [
        said | {"reasoning_content": "Hm", "tool_calls": [{"id": "1", "function": call}]},
        {"role": "tool", "tool_call_id": "1", "content": "17"},
    ]
    items = [
        {"type": "reasoning", "content": [{"type": "reasoning_text", "text": "Hm"}]},
        said,
        {"type": "function_call", "call_id": "1", **call},
        {"type": "function_call_output", "call_id": "1", "output": "17"},
    ]
    expected = [
        {"role": "system", "content": "a\nb"},
        *HELLO,
        said | {"reasoning": "Hm", "tool_calls": [{"id": "1", **call}]},
        messages[-1],
    ]
    for path, fields in [
        (CHAT, {"messages": opening + messages}),
        (RESPONSES, {"input": opening + items}),
        (RESPONSES, {"instructions": "a\nb", "input": HELLO + items}),
    ]:
        assert front.post(path, **fields).status_code == 200
        assert script.requests[-1].chat == pb.Chat(messages=expected)


def test_tool_choice_names_one_or_allows_some(http):
    tools = [{"type": "function", "function": {"name": name}} for name in "abc"]

    def called(tool_choice, **fields):
        fields |= {"tools": tools, "tool_choice": tool_choice, "reasoning_effort": "none"}
        reply = ChatCompletion.model_validate(http.post(CHAT, n=12, seed=1, **fields).json())
        assert {choice.message.content for choice in reply.choices} == {None}
        return {tuple(c.function.name for c in each.message.tool_calls) for each in reply.choices}

    assert called(tools[1]) == {("b",)}
    some = {"type": "allowed_tools", "allowed_tools": {"mode": "required", "tools": tools[1:]}}
    assert called(some, parallel_tool_calls=False) <= {("b",), ("c",)}


def test_reasoning_comes_apart_from_the_answer_and_is_counted(http):
    fields = THINKS | {"reasoning_effort": "high", "max_tokens": 16}
    whole = http.post(CHAT, **fields).json()
    message = whole["choices"][0]["message"]
    assert 5 <= whole["usage"]["completion_tokens_details"]["reasoning_tokens"] <= 8
    chunks = events(http.post(CHAT, stream=True, **fields))[:-1]
    for part in ("reasoning_content", "content"):
        pieces = [chunk["choices"][0]["delta"].get(part, "") for chunk in chunks]
        assert "".join(pieces) == message[part] != ""
    off = http.post(CHAT, reasoning_effort="none", logit_bias={THINK: 100}, max_tokens=4).json()
    assert "reasoning_content" not in off["choices"][0]["message"]


def test_a_low_effort_bounds_the_reasoning(http):
    fields = THINKS | {"max_reasoning_tokens": None, "reasoning_effort": "minimal"}
    usage = http.post(CHAT, **fields, max_tokens=270).json()["usage"]
    assert 256 <= usage["completion_tokens_details"]["reasoning_tokens"] <= 259


def test_cached_tokens_are_reported_unless_cache_prompt_is_off(http):
    def cached(**fields):
        usage = http.post(COMPLETIONS, prompt=ids(50, 200), max_tokens=1, **fields).json()["usage"]
        return usage["prompt_tokens_details"]["cached_tokens"]

    assert [cached(), cached(), cached(cache_prompt=False), cached(cache_prompt=False)] == [
        0,
        48,
        0,
        0,
    ]


@pytest.mark.parametrize("prompts", [["Hello", "The user", "café"], [ids(3), ids(40), ids(9, 5)]])
def test_each_of_a_list_of_prompts_gets_what_it_would_alone(http, prompts):
    request = {"model": "any", "n": 2, "seed": 7, "extra_body": {"ignore_eos": True}}
    alone = [http.sdk.completions.create(prompt=prompt, **request) for prompt in prompts]
    texts = [choice.text for each in alone for choice in each.choices]
    raw = http.sdk.completions.with_raw_response.create(prompt=prompts, **request)
    whole = Completion.model_validate_json(raw.text)
    assert [(choice.index, choice.text) for choice in whole.choices] == list(enumerate(texts))
    assert whole.usage.completion_tokens == 6 * 16
    assert whole.usage.prompt_tokens == sum(each.usage.prompt_tokens for each in alone)
    streamed = [""] * 6
    for chunk in http.sdk.completions.create(prompt=prompts, **request, stream=True):
        [choice] = chunk.choices
        streamed[choice.index] += choice.text
        if choice.finish_reason:  # the SDK's type forgets that it is null until then
            Completion.model_validate(chunk.to_dict())
    assert streamed == texts


@pytest.mark.parametrize("as_ids", [False, True])
@pytest.mark.parametrize("max_tokens", [0, 3])
def test_echo_scores_the_prompt_as_transformers_does(
    http, grpc_client, tool_model, as_ids, max_tokens
):
    text = "The user asks ž of the assistant"
    prompt = grpc_client.tokenize(text)
    fields = {"prompt": prompt if as_ids else text, "echo": True, "logprobs": 1, "n": 2} | SEEDED
    whole = http.post(COMPLETIONS, max_tokens=max_tokens, **fields).json()
    model = AutoModelForCausalLM.from_pretrained(tool_model, dtype=torch.float32)
    with torch.no_grad():
        rows = model(torch.tensor([prompt])).logits[0].log_softmax(-1)
    expected = [row[token].item() for row, token in zip(rows, prompt[1:], strict=False)]
    assert whole["usage"]["completion_tokens"] == 2 * max_tokens
    chunks = events(http.post(COMPLETIONS, max_tokens=max_tokens, stream=True, **fields))[:-1]
    for choice in whole["choices"]:
        columns = choice["logprobs"]
        assert choice["text"].startswith(text)
        assert (choice["text"] == text, choice["finish_reason"]) == (max_tokens == 0, "length")
        assert {len(column) for column in columns.values()} == {len(prompt) + max_tokens}
        assert columns["token_logprobs"][0] is columns["top_logprobs"][0] is None
        assert columns["token_logprobs"][1 : len(prompt)] == pytest.approx(expected, abs=0.01)
        assert "bytes:\\xc5" in columns["tokens"]
        for token, offset in zip(
            columns["tokens"], columns["text_offset"][: len(prompt)], strict=False
        ):
            assert token.startswith("bytes:") or text.startswith(token, offset)
        own = [c["choices"][0] for c in chunks if c["choices"][0]["index"] == choice["index"]]
        assert {
            name: [x for part in own for x in part["logprobs"][name]] for name in columns
        } == columns


def test_a_response_is_the_same_streamed_or_not(http):
    fields = THINKS | {"reasoning": {"effort": "low"}, "max_output_tokens": 16, "top_logprobs": 1}
    fields |= {"instructions": "Be brief.", "metadata": {"a": "b"}}
    whole = Response.model_validate(http.post(RESPONSES, **fields).json())
    reasoning, message = whole.output
    assert (whole.status, whole.incomplete_details.reason) == ("incomplete", "max_output_tokens")
    assert (reasoning.status, message.status, whole.metadata) == (
        "completed",
        "incomplete",
        {"a": "b"},
    )
    assert whole.usage.output_tokens == 16 > whole.usage.output_tokens_details.reasoning_tokens > 0
    assert message.content[0].logprobs

    stream = response_events(http, **fields)
    kinds = [event.type.removeprefix("response.") for event in stream]
    item = "output_item.added content_part.added {0}.done content_part.done output_item.done"
    outline = f"created in_progress {item.format('reasoning_text')} {item.format('output_text')}"
    assert [kind for kind in kinds if "delta" not in kind] == [*outline.split(), "incomplete"]
    for part in (reasoning.content[0], message.content[0]):
        deltas = [event.delta for event in stream if event.type == f"response.{part.type}.delta"]
        assert "".join(deltas) == part.text
    assert stream[-1].response.output_text == whole.output_text


@pytest.mark.parametrize("is_streamed", [False, True])
def test_a_tool_loop_and_parse_in_responses(http, is_streamed):
    def ask(effort, **options):
        options |= {"model": "any", "input": items, "reasoning": {"effort": effort}}
        options |= {"tools": [openai.pydantic_function_tool(Weather)], "extra_body": extra}
        if not is_streamed:
            return http.sdk.responses.parse(**options)
        with http.sdk.responses.stream(**options) as stream:
            return stream.get_final_response()

    items, extra = [*HELLO], THINKS
    asking = ask("low", tool_choice={"type": "function", "name": "Weather"})
    reasoning, call = asking.output
    assert (asking.status, reasoning.type) == ("completed", "reasoning")
    assert isinstance(call.parsed_arguments, Weather)
    items += [
        *asking.output,
        {"type": "function_call_output", "call_id": call.call_id, "output": "17"},
    ]
    extra = {"seed": 1}
    answer = ask("none", tool_choice="none", text_format=Weather)
    assert isinstance(answer.output_parsed, Weather)
    items += [*answer.output, *HELLO]
    assert ask("none", tool_choice="required", max_tool_calls=1).output[0].type == "function_call"


def test_the_events_of_calls_fit_the_sdk_s_types(http):
    tool = {"type": "function", "name": "w", "parameters": Weather.model_json_schema()}
    fields = {"tools": [tool], "tool_choice": "required", "max_tool_calls": 2, "seed": 1}
    fields |= {"reasoning": {"effort": "none"}, "logit_bias": {CALL: 100}}
    stream = response_events(http, **fields, text={"format": {"type": "json_object"}})
    calls = stream[-1].response.output
    assert len({call.call_id for call in calls}) == 2
    for call in calls:
        deltas = [e.delta for e in stream if e.type.endswith("delta") and e.item_id == call.id]
        assert "".join(deltas) == call.arguments
        Weather(**json.loads(call.arguments))


@pytest.mark.parametrize("is_streamed", [False, True])
@pytest.mark.parametrize(
    ("fields", "keywords"),
    [
        ({}, {}),
        ({"seed": -5, "top_k": -1}, {"seed": 2**64 - 5, "top_k": 0}),
        (same := {"temperature": 0.7, "top_p": 0.9, "top_k": 40, "min_p": 0.02, "n": 2}, same),
        (same := {"repetition_penalty": 1.5, "presence_penalty": 1, "frequency_penalty": -1}, same),
        (same := {"logit_bias": {EOS_ID: 100}, "min_tokens": 4}, same),
        (same := {"logit_bias": {EOS_ID: 100}, "ignore_eos": True}, same),
        (same := {"stop": "e", "stop_token_ids": [70]}, same),
        (same := {"regex": "[a-z]{3,9}", "priority": 3, "cache_salt": "s"}, same),
        ({"cfg_scale": 3, "negative_prompt": "No"}, {"guidance_scale": 3, "negative_prompt": "No"}),
        ({"cfg_scale": 3, "negative_prompt": [5]}, {"guidance_scale": 3, "negative_ids": [5]}),
        (same := {"rolling": {"window": 32, "keep_tokens": 2}, "ignore_eos": True}, same),
        ({"cfg_scale": 1, "negative_prompt": ""}, {}),
    ],
)
def test_a_request_and_seed_give_the_tokens_that_grpc_gives(
    http, grpc_client, fields, keywords, is_streamed
):
    common = {"seed": 11, "max_tokens": 24}
    for path, given in [
        (CHAT, {"chat": HELLO, "split_reasoning": True}),
        (COMPLETIONS, {"prompt": "Hello"}),
    ]:
        expected = grpc_client.complete(**given, **common | keywords).choices
        reply = http.post(path, **common | fields, return_token_ids=True, stream=is_streamed)
        found = [[] for _ in expected]
        for part in events(reply)[:-1] if is_streamed else [reply.json()]:
            for choice in part["choices"]:
                found[choice["index"]] += choice.get("token_ids", [])
        assert found == [choice.token_ids for choice in expected]
    if "n" not in fields:
        reply = http.post(RESPONSES, **{"seed": 11} | fields, max_output_tokens=24).json()
        expected = grpc_client.complete(chat=HELLO, split_reasoning=True, **common | keywords)
        assert Response.model_validate(reply).output_text == expected.text


def test_a_chat_s_own_options_give_the_prompt_that_grpc_gives(http, grpc_client):
    begun = [*HELLO, {"role": "assistant", "content": "The capital"}]
    cut = {"truncation": "drop_oldest_turns_in_steps"}
    long = [*HELLO, {"role": "assistant", "content": "x" * 600}, *HELLO]
    for fields, keywords in [
        (
            {"messages": begun, "continue_final_message": True},
            {"chat": begun, "continue_last": True},
        ),
        ({"messages": long, **cut}, {"chat": long, **cut}),
        ({"chat_template_kwargs": {"enable_thinking": True}}, {"chat": HELLO, "thinking": True}),
        (
            {"messages": long, "truncation": "auto"},
            {"chat": long, "truncation": "drop_oldest_turns"},
        ),
        (
            {"cfg_scale": 2, "negative_prompt": begun},
            {"chat": HELLO, "guidance_scale": 2, "negative_chat": begun},
        ),
    ]:
        reply = http.post(CHAT, **fields, **SEEDED, max_tokens=9, return_token_ids=True).json()
        expected = grpc_client.complete(**keywords, **SEEDED, max_tokens=9)
        assert reply["choices"][0]["token_ids"] == expected.choices[0].token_ids
        assert reply["usage"].get("truncated_tokens", 0) == expected.usage.truncated_tokens


def test_a_rolling_answer_goes_on_past_the_window(http):
    usage = http.post(RESPONSES, rolling=True, max_output_tokens=600, **SEEDED).json()["usage"]
    assert (usage["output_tokens"], usage["rolls"]) == (600, 1)
