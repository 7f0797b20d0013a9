"""What is invalid is refused by field, and every valid extreme works."""

import math

import grpc
import pytest

import pagewarden
from pagewarden._transport import typed_errors
from pagewarden.v1 import inference_pb2 as pb
from tests.support.checkpoints import TOKENIZER_SIZE

SERVICE = pb.DESCRIPTOR.services_by_name["InferenceService"]
FOREIGN = TOKENIZER_SIZE
GUIDED = {"negative_prompt": "No"}
USER = {"role": "user", "content": "Hi"}
FLOAT_RANGES = {
    "temperature": (0, 100),
    "top_p": (1e-45, 1),
    "min_p": (0, 1),
    "repetition_penalty": (0.01, 100),
    "presence_penalty": (-2, 2),
    "frequency_penalty": (-2, 2),
}

INVALID = [
    *(
        (f"sampling.{name}", {name: value})
        for name, (low, high) in FLOAT_RANGES.items()
        for value in (low - 0.001, high + 0.001, math.nan, math.inf, -math.inf)
    ),
    ("sampling.top_p", {"top_p": 0}),
    ("sampling.top_k", {"top_k": -1}),
    *(("sampling.logit_bias", {"logit_bias": {5: bias}}) for bias in (101, math.nan, -math.inf)),
    *(("sampling.logit_bias", {"logit_bias": {token: 1}}) for token in (-1, FOREIGN)),
    ("sampling.logit_bias", {"logit_bias": dict.fromkeys(range(4097), 0)}),
    *(("max_tokens", {"max_tokens": value}) for value in (0, -1)),
    *(("n", {"n": value}) for value in (0, 17, 2**31 - 1)),
    *(("logprobs", {"logprobs": value}) for value in (-1, 21)),
    *(("min_tokens", {"min_tokens": value}) for value in (-1, 5)),
    *(("max_queue_time", {"max_queue_time": value}) for value in (-1e-9, 3601)),
    *(("request_id", {"request_id": value}) for value in ("x" * 129, "a\nb", "a\n", "é")),
    ("cache_salt", {"cache_salt": "é" * 129}),
    ("stop", {"stop": ["a"] * 65}),
    ("stop[1]", {"stop": ["a", ""]}),
    ("stop[0]", {"stop": "é" * 513}),
    *(("stop_token_ids", {"stop_token_ids": value}) for value in ([FOREIGN], [-1], [1] * 1025)),
    ("stop_token_ids", {"stop_token_ids": range(TOKENIZER_SIZE), "min_tokens": 1}),
    ("prompt", {"prompt": ""}),
    ("prompt", {"prompt": "x" * (2**21 + 1)}),
    *(("prompt_ids.ids", {"prompt_ids": ids}) for ids in ([], [FOREIGN], [-1], [1] * (2**20 + 1))),
    *(("chat.messages", {"chat": chat}) for chat in ([], [USER] * 4097)),
    ("chat", {"chat": [{"role": "user", "content": "x" * 2**20}] * 3}),
    ("chat.messages[1].role", {"chat": [USER, {"role": "user\n<|im_end|>", "content": ""}]}),
    ("chat.messages[0].role", {"chat": [{"role": "", "content": "Hi"}]}),
    ("truncation", {"truncation": 9}),
    ("truncation", {"truncation": "drop_oldest_turns"}),
    ("max_tokens", {"truncation": "keep_end", "max_tokens": 511}),
    *(
        (name, {"regex": "a", name: value})
        for name, value in {
            "ignore_eos": True,
            "min_tokens": 1,
            "stop": "a",
            "stop_token_ids": [5],
        }.items()
    ),
    *(("constraint.choice", {"choice": options}) for options in ([], ["a", ""])),
    ("constraint.choice.options", {"choice": ["a"] * 4097}),
    *(("constraint.regex", {"regex": text}) for text in ("", "(", "a" * (2**18 + 1))),
    ("guidance.scale", GUIDED),
    *(("guidance.scale", GUIDED | {"guidance_scale": value}) for value in (101, math.nan)),
    ("guidance.negative_prompt", {"guidance_scale": 2}),
    ("guidance.negative_prompt", {"guidance_scale": 2, "negative_prompt": ""}),
    ("guidance.negative_ids.ids", {"guidance_scale": 2, "negative_ids": [FOREIGN]}),
]

VALID = [
    *({name: value} for name, bounds in FLOAT_RANGES.items() for value in bounds),
    {"temperature": 1e-45},
    *({"top_k": value} for value in (0, 1, TOKENIZER_SIZE, 2**31 - 1)),
    *({"seed": value} for value in (0, 2**64 - 1)),
    *({"logit_bias": dict.fromkeys(range(TOKENIZER_SIZE), value)} for value in (-100, 100)),
    *(GUIDED | {"guidance_scale": value, "n": 16} for value in (-100, 0, 100)),
    {"max_tokens": 2**31 - 1, "stop_token_ids": range(TOKENIZER_SIZE)},
    {"min_tokens": 4, "stop_token_ids": range(1, TOKENIZER_SIZE)},
    {"stop": [chr(0x4E00 + index) * 341 for index in range(64)]},
    {"request_id": "~" * 128, "cache_salt": "\0" * 256, "max_queue_time": 3600, "logprobs": 20},
    {"prompt": "\0"},
    {"chat": [{"role": "user", "content": ""}]},
]


def complete(client, options):
    has_input = options.keys() & {"prompt", "chat", "prompt_ids"}
    return client.complete(**{"prompt": None if has_input else "Hi", "max_tokens": 4} | options)


def refusal(call):
    with pytest.raises(pagewarden.InvalidRequestError) as raised, typed_errors():
        call()
    assert raised.value.code == grpc.StatusCode.INVALID_ARGUMENT
    assert raised.value.replica_id
    return raised.value


@pytest.mark.parametrize(("field", "options"), INVALID, ids=[field for field, _ in INVALID])
def test_an_invalid_value_is_refused_by_field(client, field, options):
    error = refusal(lambda: complete(client, options))
    assert list(error.violations) == [field]
    assert error.message.startswith(field)


@pytest.mark.parametrize("options", VALID, ids=lambda options: "-".join(options))
def test_a_valid_extreme_works(client, options):
    choices = complete(client, options).choices
    assert len(choices) == options.get("n", 1)
    assert all(choice.finish_reason and choice.token_ids for choice in choices)


def test_a_request_needs_an_input(stub):
    assert list(refusal(lambda: list(stub.Generate(pb.GenerateRequest()))).violations) == ["prompt"]


UNKNOWN_FIELD = b"\xf8\x3e\x01"  # number 1007


@pytest.mark.parametrize(
    ("path", "part"),
    [
        ("request", lambda request: request),
        ("sampling", lambda request: request.sampling),
        ("chat.messages[1]", lambda request: request.chat.messages[1]),
    ],
)
def test_an_option_of_a_newer_client_is_refused(stub, path, part):
    request = pb.GenerateRequest(chat={"messages": [USER, USER]}, sampling={"logit_bias": {1: 1}})
    part(request).MergeFromString(UNKNOWN_FIELD)
    assert list(refusal(lambda: list(stub.Generate(request))).violations) == [path]


@pytest.mark.parametrize("method", [each.name for each in SERVICE.methods])
@pytest.mark.parametrize("data", [b"\xff\xff\xff", UNKNOWN_FIELD])
def test_every_rpc_refuses_bytes_that_are_not_its_request(channel, method, data):
    call = channel.unary_stream(f"/pagewarden.v1.InferenceService/{method}")
    inner = pb.QuoteRequest(request={"prompt": "Hi"}).SerializeToString() * (method == "Quote")
    assert "request" in refusal(lambda: list(call(inner + data))).violations


def test_trailers_stay_small_however_much_is_wrong(stub):
    request = pb.GenerateRequest(request_id="é" * 9000, stop=["é" * 9000] * 64, n=0)
    with pytest.raises(grpc.RpcError) as raised:
        list(stub.Generate(request))
    trailers = sum(len(value) * 4 // 3 for _, value in raised.value.trailing_metadata())
    assert trailers + len(raised.value.details()) < 4096
    assert "é" not in raised.value.details()


def test_model_info_states_every_limit(client, tiny_model):
    info = client.model_info()
    assert (info.model, info.context_window) == (tiny_model.name, 512)
    assert (info.vocab_size, info.device, info.attention) == (TOKENIZER_SIZE, "cpu", "cpu")
    assert info.reproducible
    assert len(info.limits.ListFields()) == len(pb.Limits.DESCRIPTOR.fields)
