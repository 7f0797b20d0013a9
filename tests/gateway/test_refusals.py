"""What is refused, in which words, and how a stream fails."""

import copy
import json
import random

import grpc
import openai
import pytest
from google.rpc import error_details_pb2

from pagewarden.v1 import inference_pb2 as pb
from tests.client.scripted import piece, status
from tests.gateway.harness import BODIES, CHAT, COMPLETIONS, HELLO, RESPONSES, TRIALS, events
from tests.support import faults
from tests.support.server import wait_until
from tests.support.streams import ids

IMAGE = {"type": "image_url", "image_url": {"url": "data:,"}}
FUNCTION = {"name": "f", "parameters": {"type": "object", "properties": {"a": {"enum": [1]}}}}
TOOL = {"type": "function", "function": FUNCTION}
CALL = {"id": "1", "type": "function", "function": {"name": "f", "arguments": "{}"}}
BAD_CALL = {"id": "1", "function": {"name": "f", "arguments": "{"}}
BAD_SCHEMA = {"type": "object", "properties": {"a": {"type": "array", "uniqueItems": True}}}


@pytest.mark.parametrize(
    ("path", "fields", "param"),
    [
        (CHAT, {"messages": None}, "messages"),
        (CHAT, {"messages": []}, "messages"),
        (CHAT, {"messages": [{"role": "user", "content": [IMAGE]}]}, "messages[0].content[0].type"),
        (CHAT, {"messages": [*HELLO, {"role": "robot"}]}, "messages[1].role"),
        (
            CHAT,
            {"messages": [{"role": "assistant", "tool_calls": [BAD_CALL]}]},
            "messages[0].tool_calls[0].function.arguments",
        ),
        (CHAT, {"audio": {}}, "audio"),
        (CHAT, {"temperatur": 1}, "temperatur"),
        (CHAT, {"temperature": "1"}, "temperature"),
        (CHAT, {"top_p": 2}, "top_p"),
        (CHAT, {"n": 2**40}, "n"),
        (CHAT, {"stop": ["a", ""]}, "stop[1]"),
        (CHAT, {"logit_bias": {"a": 1}}, "logit_bias"),
        (CHAT, {"logit_bias": {"99999": 1}}, "logit_bias"),
        (CHAT, {"max_completion_tokens": 0}, "max_completion_tokens"),
        (CHAT, {"max_completion_tokens": 1, "max_tokens": 2}, "max_tokens"),
        (CHAT, {"logprobs": True, "top_logprobs": 21}, "top_logprobs"),
        (CHAT, {"top_logprobs": 2}, "top_logprobs"),
        (CHAT, {"tool_choice": "required"}, "tool_choice"),
        (CHAT, {"tools": [TOOL], "tool_choice": TOOL, "max_tool_calls": 0}, "max_tool_calls"),
        (CHAT, {"tools": [TOOL, TOOL]}, "tools[1].function.name"),
        (
            CHAT,
            {
                "tools": [
                    TOOL | {"function": {"name": "f", "parameters": BAD_SCHEMA, "strict": True}}
                ]
            },
            "tools[0].function.parameters",
        ),
        (
            CHAT,
            {"response_format": {"type": "json_schema", "json_schema": {"schema": BAD_SCHEMA}}},
            "response_format",
        ),
        (CHAT, {"response_format": {"type": "json_object"}, "regex": "a"}, "regex"),
        (CHAT, {"rolling": {"window": 1}, "max_tokens": 5}, "rolling.window"),
        (CHAT, {"rolling": {"size": 9}}, "rolling.size"),
        (CHAT, {"cfg_scale": 2}, "negative_prompt"),
        (CHAT, {"negative_prompt": "a", "cfg_scale": 101}, "cfg_scale"),
        (CHAT, {"chat_template_kwargs": {"messages": 1}}, "chat_template_kwargs"),
        (CHAT, {"continue_final_message": True}, "continue_final_message"),
        (COMPLETIONS, {"prompt": [5, "a"]}, "prompt[1]"),
        (COMPLETIONS, {"prompt": [[5], [10**6]]}, "prompt"),
        (COMPLETIONS, {"prompt": ["a"] * 129}, "prompt"),
        (COMPLETIONS, {"prompt": ["a"] * 128, "regex": "a" * 70_000}, "prompt"),
        (COMPLETIONS, {"suffix": "a"}, "suffix"),
        (COMPLETIONS, {"best_of": 3}, "best_of"),
        (COMPLETIONS, {"max_tokens": 0}, "max_tokens"),
        (RESPONSES, {"previous_response_id": "resp_1"}, "previous_response_id"),
        (RESPONSES, {"background": True}, "background"),
        (RESPONSES, {"tools": [{"type": "web_search"}]}, "tools[0].type"),
        (RESPONSES, {"input": [{"type": "item_reference", "id": "a"}]}, "input[0].type"),
        (RESPONSES, {"max_output_tokens": -1}, "max_output_tokens"),
        (
            RESPONSES,
            {"input": [*HELLO, {"type": "function_call", "call_id": "1", **BAD_CALL["function"]}]},
            "input[1].arguments",
        ),
    ],
)
def test_a_field_that_cannot_be_honoured_is_a_400_that_names_it(http, path, fields, param):
    error = http.refusal(path, stream=True, **fields)
    assert (error["code"], error["param"]) == ("invalid_request", param)
    assert error["message"].startswith(f"{param} ")


@pytest.mark.parametrize(
    "body", [b"", b"[]", b'{"a": NaN}', b"\xff", b'{"prompt": "\\ud800"}', b"[" * 9999]
)
def test_a_body_that_is_no_json_object_is_a_400(http, body):
    response = http.raw.post(COMPLETIONS, content=body)
    assert (response.status_code, response.json()["error"]["param"]) == (400, None)


@pytest.mark.parametrize("path", BODIES)
def test_null_is_unset_and_what_changes_no_answer_passes(http, path):
    def answer(**fields):
        limit = "max_output_tokens" if path == RESPONSES else "max_tokens"
        reply = http.post(path, seed=1, **{limit: 5}, **fields).json()
        return reply["output"][0]["content"] if path == RESPONSES else reply["choices"]

    nulls = dict.fromkeys(
        ["temperature", "stop", "stream", "tools", "audio", "previous_response_id"]
    )
    assert answer() == answer(**nulls, user="u", metadata={"a": "b"}, store=False, model="gpt-4o")


def test_logprobs_too_many_to_hold_are_refused_before_any_work(http):
    many = {"n": 16, "logprobs": 20, "echo": True, "prompt": [ids(400)] * 16, "max_tokens": 1}
    computed = http.process.assert_idle().prompt_tokens
    error = http.refusal(COMPLETIONS, **many)
    assert error["message"].startswith(f"logprobs may come to {16 * 16 * 401 * 21} entries")
    assert http.process.assert_idle().prompt_tokens == computed
    at_the_window = {"prompt": ids(510), "logprobs": 20, "max_tokens": 2**30}
    assert http.post(COMPLETIONS, **at_the_window).status_code == 200


def test_unknown_routes_get_errors_of_the_same_form(http):
    for path, expected in [("/", 404), ("/v1/embeddings", 404), (f"{CHAT}/", 404), (CHAT, 405)]:
        response = http.raw.get(path)
        assert response.status_code == expected
        assert CHAT in response.json()["error"]["message"]


def test_a_full_cache_is_a_real_429_with_its_figures(http, grpc_client, switches):
    with switches.on("hold_step"), grpc_client.generate(prompt_ids=ids(5), n=4, max_tokens=490):
        wait_until(lambda: grpc_client.cache_stats().running_requests)
        response = http.post(CHAT, max_tokens=400, max_queue_time=0, stream=True)
    error = response.json()["error"]
    assert (response.status_code, error["code"], error["cause"]) == (429, "cache_busy", "no_wait")
    assert error["required_pages"] > error["available_pages"] == 4
    assert int(response.headers["retry-after"]) >= 1


def test_a_fault_in_mid_stream_is_raised_by_the_sdk_with_its_incident(http):
    extra = {"extra_body": {"seed": faults.RAISES, "ignore_eos": True}, "model": "any"}
    for create, given in [
        (http.sdk.chat.completions.create, {"messages": HELLO}),
        (http.sdk.completions.create, {"prompt": "Hello"}),
        (http.sdk.responses.create, {"input": "Hello"}),
    ]:
        stream = create(**given, **extra, stream=True)
        with pytest.raises(openai.APIError) as failure:
            list(stream)
        assert failure.value.code == "internal"
        assert http.process.wait_for("incident", incident_id=failure.value.body["incident_id"])
    error = http.refusal(CHAT, 500, **extra["extra_body"])
    assert error["incident_id"] in error["message"]
    assert faults.MARKER not in str(error)


@pytest.mark.parametrize(
    ("reason", "code", "expected", "name"),
    [
        ("NO_CHAT_TEMPLATE", "FAILED_PRECONDITION", 400, "no_chat_template"),
        ("UNAUTHENTICATED", "UNAUTHENTICATED", 401, "invalid_api_key"),
        ("PERMISSION_DENIED", "PERMISSION_DENIED", 403, "permission_denied"),
        ("REQUEST_CANCELLED", "ABORTED", 499, "cancelled"),
        ("DUPLICATE_REQUEST_ID", "ALREADY_EXISTS", 409, "duplicate_request_id"),
        ("CACHE_BUSY", "RESOURCE_EXHAUSTED", 429, "cache_busy"),
        ("STARTING", "UNAVAILABLE", 503, "starting"),
        ("DRAINING", "UNAVAILABLE", 503, "draining"),
        ("ENGINE_UNAVAILABLE", "UNAVAILABLE", 503, "engine_unavailable"),
        ("INTERNAL", "INTERNAL", 500, "internal"),
    ],
)
def test_each_reason_has_its_status_and_code(front, script, reason, code, expected, name):
    retry = error_details_pb2.RetryInfo(retry_delay={"seconds": 2, "nanos": 500_000_000})
    script.error = status(reason, grpc.StatusCode[code], retry, replica_id="private-host")
    response = front.post(CHAT, stream=True)
    assert (response.status_code, response.json()["error"]["code"]) == (expected, name)
    assert response.headers.get("retry-after") == ("3" if expected in (429, 503) else None)
    assert "private-host" not in response.text


@pytest.mark.parametrize("path", BODIES)
@pytest.mark.parametrize(
    ("reason", "expected", "code"),
    [("FINISH_REASON_CANCELLED", 499, "cancelled"), (None, 503, "unavailable")],
)
def test_an_unfinished_answer_is_never_a_short_success(front, script, path, reason, expected, code):
    script.messages = [piece("a"), pb.GenerateResponse(finish_reason=reason)]
    assert front.refusal(path, expected)["code"] == code
    stream = events(front.post(path, stream=True))
    assert "[DONE]" not in stream
    assert [event["error"]["code"] for event in stream if event.get("error")] == [code]


@pytest.mark.parametrize(
    ("path", "fields", "name"),
    [
        (CHAT, {"reasoning_effort": "low"}, "reasoning_effort"),
        (RESPONSES, {"reasoning": {"effort": "low"}}, "reasoning.effort"),
        (CHAT, {"reasoning_effort": "low", "max_reasoning_tokens": 5}, "max_reasoning_tokens"),
    ],
)
def test_a_bound_on_reasoning_is_named_by_the_field_that_set_it(http, path, fields, name):
    error = http.refusal(path, **fields, ignore_eos=True)
    assert error["message"] == f"ignore_eos cannot be used with {name}."


def test_a_model_that_does_not_reason_takes_no_effort_but_none(front, script):
    script.messages = [piece("a", last=True)]
    assert front.refusal(CHAT, reasoning_effort="low")["param"] == "reasoning_effort"
    assert front.post(CHAT, reasoning_effort="none").status_code == 200
    assert not script.requests[-1].chat.HasField("thinking")


_SHARED = {
    "temperature": 1,
    "top_p": 0.9,
    "top_k": 5,
    "min_p": 0.1,
    "seed": 1,
    "logit_bias": {"5": 1},
    "stop": ["ab"],
    "cfg_scale": 2,
    "negative_prompt": HELLO,
    "truncation": "keep_end",
    "stream": False,
    "stream_options": {"include_usage": True},
    "max_queue_time": 1,
    "rolling": {"window": 400, "keep_tokens": 1},
    "priority": 1,
    "cache_salt": "s",
    "cache_prompt": True,
    "metadata": {"a": "b"},
}
_TURNS = [
    {"role": "user", "content": [{"type": "text", "text": "Hi"}]},
    {"role": "assistant", "tool_calls": [CALL], "reasoning_content": "Hm"},
    {"role": "tool", "tool_call_id": "1", "content": "2"},
]
_ITEMS = [
    {"role": "user", "content": [{"type": "input_text", "text": "Hi"}]},
    {"type": "reasoning", "content": [{"type": "reasoning_text", "text": "Hm"}]},
    {"type": "function_call", "call_id": "1", **CALL["function"]},
    {"type": "function_call_output", "call_id": "1", "output": "2"},
]
_FORMAT = {"type": "json_schema", "name": "n", "schema": FUNCTION["parameters"]}
GOOD_BODIES = [
    (CHAT, _SHARED | {"messages": _TURNS, "tools": [TOOL], "tool_choice": TOOL, "max_tokens": 3}),
    (
        CHAT,
        {
            "messages": HELLO,
            "response_format": {"type": "json_schema", "json_schema": _FORMAT},
            "max_tokens": 3,
            "n": 2,
            "logprobs": True,
            "top_logprobs": 2,
            "chat_template_kwargs": {"a": 1},
            "reasoning_effort": "low",
        },
    ),
    (
        COMPLETIONS,
        _SHARED
        | {
            "prompt": [[5, 6], [7]],
            "max_tokens": 3,
            "n": 2,
            "min_tokens": 1,
            "stop_token_ids": [9],
        },
    ),
    (
        COMPLETIONS,
        {"prompt": ["Hello", "a"], "echo": True, "logprobs": 2, "max_tokens": 2, "stream": True},
    ),
    (
        RESPONSES,
        _SHARED
        | {
            "input": _ITEMS,
            "tools": [{"type": "function", **FUNCTION}],
            "max_output_tokens": 3,
            "tool_choice": {"type": "function", "name": "f"},
        },
    ),
    (
        RESPONSES,
        {
            "input": "Hi",
            "text": {"format": _FORMAT},
            "reasoning": {"effort": "low"},
            "max_output_tokens": 3,
            "top_logprobs": 1,
            "stream": True,
        },
    ),
]
ODD_VALUES = [
    *(None, True, False, 0, 1, -1, 2**31, 2**64, -(10**400), 0.5, 1e308, 1e-320, "", "a", "\0"),
    *("\ud800", "🙂" * 300, "{{ 1/0 }}", "none", [], [[]], [None], [{}], ["a", 1], [2**63]),
    *(
        {},
        {"": None},
        {"type": []},
        {"type": "function"},
        {"9" * 10: 1},
        json.loads("[" * 90 + "]" * 90),
    ),
]


def _places(value):
    keys = (
        value if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ()
    )
    for key in keys:
        yield value, key
        yield from _places(value[key])


def _mutated(body, rng):
    body = json.loads(json.dumps(body))
    for _ in range(rng.choice([1, 1, 1, 2, 3])):
        places = list(_places(body))
        (holder, key), (other, other_key) = rng.choice(places), rng.choice(places)
        if (draw := rng.random()) < 0.15:
            del holder[key]
        else:
            holder[key] = copy.deepcopy(other[other_key] if draw < 0.3 else rng.choice(ODD_VALUES))
    data = bytearray(json.dumps(body).encode())
    if rng.random() < 0.1:
        data[rng.randrange(len(data))] = rng.randrange(256)
    return bytes(data)


def test_fuzzed_bodies_give_no_500_and_leak_nothing(http):
    for path, body in GOOD_BODIES:
        assert (response := http.raw.post(path, json=body)).status_code == 200, response.text
    rng, seen = random.Random(0), set()
    for _ in range(200 * TRIALS):
        path, body = rng.choice(GOOD_BODIES)
        response = http.raw.post(path, content=(data := _mutated(body, rng)))
        seen.add(response.status_code)
        assert response.status_code in (200, 400, 429), (data, response.text)
        if response.status_code == 200:
            assert '"code":"internal"' not in response.text, data
            continue
        error = response.json()["error"]
        assert error.keys() >= {"message", "type", "param", "code"}
        for secret in ("Traceback", ".py", "pydantic", "127.0.0.1", "unix:", "Error", "sampling."):
            assert secret not in error["message"], (data, error)
        assert not (error["param"] or "").startswith(("chat.", "guidance", "constraint")), error
    assert seen >= {200, 400}
