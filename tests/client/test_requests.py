"""What the keywords put on the wire."""

import subprocess
import sys
from collections import Counter

import pytest
from google.protobuf import text_format
from opentelemetry import trace

import pagewarden
from pagewarden.v1 import inference_pb2 as pb


@pytest.fixture
def sent(scripted, connect):
    def send(*args, **options):
        with connect(scripted.address).generate(*args, **options) as stream:
            list(stream)
        request = scripted.requests[-1]
        assert request.request_id == stream.request_id != ""
        return request

    return send


def test_every_field_of_the_request_has_a_keyword():
    def names(message):
        return set(message.DESCRIPTOR.fields_by_name)

    fields = names(pb.GenerateRequest) | names(pb.Sampling) | names(pb.Guidance)
    fields |= names(pb.Constraint) | names(pb.Chat) - {"messages"}
    expected = fields - {"prompt", "sampling", "guidance", "scale", "constraint"} | {
        "guidance_scale"
    }
    assert set(pagewarden.GenerateOptions.__annotations__) == expected | {"affinity"}


def test_keywords_reach_their_fields(sent):
    request = sent(
        chat=[{"role": "user", "content": "Hi"}],
        request_id="mine",
        max_tokens=5,
        n=2,
        temperature=0.5,
        top_p=0.75,
        top_k=3,
        min_p=0.25,
        repetition_penalty=1.5,
        presence_penalty=-1,
        frequency_penalty=2,
        seed=2**64 - 1,
        logit_bias={7: -100},
        stop=("a", "b"),
        stop_token_ids=range(2),
        ignore_eos=True,
        min_tokens=4,
        guidance_scale=3,
        negative_chat=[{"role": "user", "content": "Bye"}],
        logprobs=6,
        max_queue_time=1.5,
        cache_salt="salt",
    )
    expected = """
        request_id: "mine"  chat { messages { role: "user" content: "Hi" } }  max_tokens: 5  n: 2
        sampling {
          temperature: 0.5  top_p: 0.75  top_k: 3  min_p: 0.25  repetition_penalty: 1.5
          presence_penalty: -1  frequency_penalty: 2  seed: 18446744073709551615
          logit_bias { key: 7 value: -100 }
        }
        stop: ["a", "b"]  stop_token_ids: [0, 1]  ignore_eos: true  min_tokens: 4
        guidance { scale: 3  negative_chat { messages { role: "user" content: "Bye" } } }
        logprobs: 6  max_queue_time { seconds: 1 nanos: 500000000 }  cache_salt: "salt"
    """
    assert request == text_format.Parse(expected, pb.GenerateRequest())


def test_zero_and_empty_are_sent(sent):
    zeros = dict.fromkeys(
        ["max_tokens", "temperature", "seed", "guidance_scale", "logprobs", "max_queue_time"], 0
    )
    expected = """
        request_id: "a"  prompt: ""  max_tokens: 0  sampling { temperature: 0  seed: 0 }
        guidance { scale: 0  negative_ids {} }  logprobs: 0  max_queue_time {}
    """
    request = sent("", request_id="a", negative_ids=[], **zeros)
    assert request == text_format.Parse(expected, pb.GenerateRequest())


def test_none_is_unset(sent):
    request = sent("Hi", **dict.fromkeys(pagewarden.GenerateOptions.__annotations__))
    assert request == pb.GenerateRequest(request_id=request.request_id, prompt="Hi")


def test_a_bare_string_is_one_stop_string(sent):
    assert sent("Hi", stop="END").stop == ["END"]


def test_each_request_gets_its_own_id(sent):
    assert sent("Hi").request_id != sent("Hi", request_id="").request_id


@pytest.mark.parametrize(
    ("options", "complaint"),
    [
        ({"prompt": "Hi", "max_token": None}, "max_token"),
        ({}, "exactly one"),
        ({"prompt": "", "prompt_ids": []}, "exactly one"),
        ({"prompt": "Hi", "negative_prompt": "", "negative_ids": [1]}, "at most one"),
        ({"prompt": "Hi", "max_tokens": 1.5}, "max_tokens"),
        ({"prompt": [{"role": "user", "content": "Hi"}]}, "Pass messages as chat="),
        ({"messages": [{"role": "user", "content": "Hi"}]}, "Pass messages as chat="),
        ({"prompt": [1, 2]}, "Pass ids as prompt_ids="),
        ({"chat": "Hi"}, "chat"),
        ({"chat": {"role": "user", "content": "Hi"}}, "chat"),
    ],
)
def test_misuse_is_a_type_error(connect, dead_address, options, complaint):
    with pytest.raises(TypeError, match=complaint):
        connect(dead_address).generate(**options)


@pytest.mark.parametrize(
    ("options", "path"),
    [
        ({"prompt": "\ud800"}, "prompt"),
        ({"prompt_ids": [2**31]}, "prompt_ids.ids"),
        ({"chat": [{"role": "user", "text": "Hi"}]}, "chat.messages"),
        ({"prompt": "Hi", "seed": -1}, "sampling.seed"),
        ({"prompt": "Hi", "max_queue_time": float("nan")}, "max_queue_time"),
        ({"prompt": "Hi", "max_queue_time": float("inf")}, "max_queue_time"),
    ],
)
def test_what_the_wire_cannot_carry_is_an_invalid_request(connect, dead_address, options, path):
    with pytest.raises(pagewarden.InvalidRequestError) as caught:
        connect(dead_address).generate(**options)
    assert list(caught.value.violations) == [path]


def test_the_client_and_its_commands_load_nothing_heavy():
    script = "import sys, pagewarden.cli; print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    assert "pagewarden.cli" in modules
    assert not {"torch", "numpy", "pagewarden_engine", "pagewarden_service"} & set(modules)


def test_the_largest_tokenize_response(scripted, connect):
    count = 8 * 2**20 // 5  # each of these ids takes five bytes
    assert len(connect(scripted.address).tokenize("a" * count)) == count


def test_the_trace_context_is_passed_on(scripted, other, connect):
    span = trace.NonRecordingSpan(trace.SpanContext(0xAB, 0xCD, False, trace.TraceFlags(1)))
    client = connect([scripted.address, other.address])
    with trace.use_span(span):
        list(client.generate("Hi"))
        client.cancel("x")
    list(client.generate("Hi"))
    parents = [headers.get("traceparent") for headers in scripted.headers + other.headers]
    assert Counter(parents) == {f"00-{0xAB:032x}-{0xCD:016x}-01": 3, None: 1}
