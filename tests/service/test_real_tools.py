"""granite-4.0-350m asks for a tool, and answers from its result."""

import json
import subprocess

import pytest

from pagewarden import FinishReason
from tests.support.checkpoints import TOOL_MODEL
from tests.support.programs import require
from tests.support.server import ServerProcess

QUESTION = {"role": "user", "content": "What is the weather in Boston?"}


def get_weather(city: str):
    """Get the current weather in a city."""
    return {"celsius": {"Boston": 17}[city]}


@pytest.fixture(scope="module")
def granite():
    with ServerProcess(TOOL_MODEL, cache_pages=64, quantize="int8") as process:
        yield process.ready()


def test_the_loop_through_the_python_client(granite):
    chat, options = [QUESTION], {"tools": [get_weather], "temperature": 0, "max_tokens": 40}
    asking = granite.client.complete(chat=chat, **options)
    assert (asking.finish_reason, asking.text) == (FinishReason.FINISH_REASON_TOOL_CALLS, "")
    chat += [asking.message, *(c.result(get_weather(**c.arguments)) for c in asking.tool_calls)]
    answer = granite.client.complete(chat=chat, **options)
    assert "17" in answer.text
    assert answer.usage.cached_tokens > asking.usage.prompt_tokens


def test_the_loop_through_grpcurl(granite):
    schema = {
        "additionalProperties": False,
        "properties": {"city": {"type": "string"}},
        "required": ["city"],
        "type": "object",
    }
    tool = {
        "name": "get_weather",
        "description": get_weather.__doc__,
        "parameters": json.dumps(schema),
    }

    def generate(*messages):
        request = {"chat": {"messages": messages, "tools": [tool]}, "sampling": {"temperature": 0}}
        method = "pagewarden.v1.InferenceService/Generate"
        command = [require("grpcurl"), "-plaintext", "-d", json.dumps(request), granite.address]
        output = subprocess.check_output([*command, method], text=True)
        return json.loads("[" + output.replace("\n}\n{", "\n},{") + "]")

    pieces = [piece for message in generate(QUESTION) for piece in message.get("toolCalls", ())]
    call = pieces[0] | {"arguments": "".join(piece.get("arguments", "") for piece in pieces)}
    result = json.dumps(get_weather(**json.loads(call["arguments"])))
    answer = generate(
        QUESTION,
        {"role": "assistant", "tool_calls": [call]},
        {"role": "tool", "tool_call_id": call["id"], "content": result},
    )
    assert "17" in "".join(message.get("text", "") for message in answer)
