"""Arbitrary messages and bytes get success or a documented error, and harm no bystander."""

from contextlib import suppress

import pytest
from google.protobuf import message_factory
from google.protobuf.descriptor import FieldDescriptor
from grpc_health.v1 import health_pb2
from grpc_reflection.v1alpha import reflection_pb2
from hypothesis import given, settings
from hypothesis import strategies as st

import pagewarden
from pagewarden._transport import typed_errors
from pagewarden.v1 import inference_pb2 as pb
from tests.support.streams import bits, finish, ids

METHODS = {
    f"/{service.full_name}/{method.name}": method
    for module in (pb, health_pb2, reflection_pb2)
    for service in module.DESCRIPTOR.services_by_name.values()
    for method in service.methods
}
BYSTANDER = {"prompt_ids": ids(20), "max_tokens": 12, "seed": 2, "logprobs": 1, "ignore_eos": True}


def mostly(plausible, arbitrary):
    """Purely arbitrary values would nearly all stop at validation."""
    return st.integers(0, 11).flatmap(lambda roll: arbitrary if roll == 11 else plausible)


def integers(low, high):
    return mostly(st.integers(1, 4) | st.integers(0, 16), st.integers(low, high))


SCALARS = {
    FieldDescriptor.TYPE_BOOL: st.booleans(),
    FieldDescriptor.TYPE_ENUM: st.integers(0, 3),
    FieldDescriptor.TYPE_INT32: integers(-(2**31), 2**31 - 1),
    FieldDescriptor.TYPE_INT64: integers(-(2**63), 2**63 - 1),
    FieldDescriptor.TYPE_UINT64: integers(0, 2**64 - 1),
    FieldDescriptor.TYPE_FLOAT: mostly(st.floats(2**-6, 1, width=32), st.floats(width=32)),
    FieldDescriptor.TYPE_STRING: mostly(
        st.sampled_from(["user", "Hello", "e", "<|im_end|>", "{{7*7}}"]), st.text(max_size=40)
    ),
}


def field_values(field):
    kind = field.message_type
    if kind and kind.GetOptions().map_entry:
        return st.dictionaries(*map(field_values, kind.fields), max_size=3)
    one = messages(kind) if kind else SCALARS[field.type]
    return st.lists(one, max_size=4) if field.is_repeated else one


def messages(descriptor):
    """Usually with one member of each oneof, since most of those are required."""
    options = {field.name: field_values(field) for field in descriptor.fields}
    oneofs = [
        st.one_of(*(st.fixed_dictionaries({f.name: options[f.name]}) for f in oneof.fields))
        for oneof in descriptor.oneofs
        if len(oneof.fields) > 1
    ]
    make = message_factory.GetMessageClass(descriptor)
    return st.builds(
        lambda fields, chosen: make(**fields | chosen),
        st.fixed_dictionaries({}, optional=options),
        mostly(st.one_of(*oneofs), st.just({})) if oneofs else st.just({}),
    )


@st.composite
def payloads(draw, descriptor):
    data = draw(messages(descriptor)).SerializeToString()
    cut, noise = draw(st.integers(0, len(data))), draw(st.binary(max_size=12))
    return draw(st.sampled_from([data] * 4 + [noise, data[:cut], data[:cut] + noise + data[cut:]]))


@pytest.mark.parametrize("path", METHODS)
def test_any_payload_gets_success_or_a_documented_error(server, client, channel, path):
    method, alone = METHODS[path], bits(client.complete(**BYSTANDER))
    call = channel.stream_stream(path)
    successes = 0

    @settings(max_examples={"Generate": 300, "Score": 200}.get(method.name, 50))
    @given(payloads(method.input_type))
    def check(payload):
        nonlocal successes
        bystander = client.generate(**BYSTANDER)
        replies = call(iter([payload]), timeout=120)
        try:
            with typed_errors(), suppress(StopIteration):
                for _ in range(1 if method.name == "Watch" else 20):
                    next(replies)
            successes += 1
        except pagewarden.TransportError as error:
            # The health protocol's own answer to a name that it does not know.
            assert (method.name, error.code.name) == ("Check", "NOT_FOUND")  # noqa: PT017
        except pagewarden.PagewardenError as error:
            assert type(error) not in (pagewarden.InternalError, pagewarden.PagewardenError)  # noqa: PT017
        replies.cancel()
        assert bits(finish(bystander)) == alone

    check()
    assert successes > 0
    assert not server.logged("incident")
