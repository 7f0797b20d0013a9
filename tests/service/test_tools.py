"""Tools and reasoning through the real server, on a random model that logit_bias steers."""

import json
import os
import signal
import urllib.request

import jsonschema
import pytest

from pagewarden import Completion, FinishReason, InvalidRequestError, ToolsNotSupportedError
from pagewarden_service import limits
from tests.client.terminal import run, start
from tests.support.checkpoints import EOS_ID, TOKENIZER_SIZE
from tests.support.faults import Switches
from tests.support.gguf_files import convert
from tests.support.schemas import record, short
from tests.support.server import ServerProcess
from tests.support.streams import bits, finish
from tests.support.tool_checkpoint import (
    CALL,
    END_CALL,
    END_THINK,
    THINK,
    write_tool_checkpoint,
)

CHAT = [{"role": "user", "content": "Hello"}]
SCHEMAS = {"secret_add": record(a={"enum": [1, 2]}), "secret_say": record(text=short(maxLength=4))}
TOOLS = [{"name": name, "parameters": schema, "strict": True} for name, schema in SCHEMAS.items()]
CALLING = {"chat": CHAT, "tools": TOOLS, "tool_choice": "required", "max_tool_calls": 2}
THINKING = {"chat": CHAT, "logit_bias": {THINK: 100, END_THINK: -100}}


@pytest.fixture(scope="module")
def switches(tmp_path_factory):
    return Switches(tmp_path_factory.mktemp("switches"))


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_tool_checkpoint(tmp_path_factory.mktemp("tools"))


@pytest.fixture(scope="module")
def served(folder, switches):
    flags = {"cache_pages": 256, "metrics_listen": "127.0.0.1:0"}
    with ServerProcess(folder, **flags, **switches.server_options) as process:
        yield process.ready()


@pytest.fixture
def tooled(served):
    yield served.client
    served.assert_idle()


def test_model_info_names_the_formats_and_a_model_with_none_refuses_tools(tooled, client):
    info = tooled.model_info()
    assert (info.tool_format, info.reasoning_format) == ("hermes", "think")
    assert info.limits.max_tools == limits.MAX_TOOLS
    assert client.model_info().tool_format == ""
    assert (info.has_thinking_switch, client.model_info().has_thinking_switch) == (True, False)
    with pytest.raises(ToolsNotSupportedError, match="--tool-format"):
        client.complete(chat=CHAT, tools=TOOLS)
    with pytest.raises(InvalidRequestError, match="has no such switch"):
        client.complete(chat=CHAT, thinking=False)


def test_every_choice_calls_within_its_schema_and_ids_come_once(tooled):
    messages = list(tooled.generate(**CALLING, thinking=False, n=8, seed=1, max_tokens=300))
    choices = Completion.of(messages).choices
    calls = [call for choice in choices for call in choice.tool_calls]
    assert {choice.finish_reason for choice in choices} == {FinishReason.FINISH_REASON_TOOL_CALLS}
    assert {(len(choice.tool_calls), choice.text) for choice in choices} == {(1, ""), (2, "")}
    for call in calls:
        jsonschema.validate(call.arguments, SCHEMAS[call.name])
    ids = [piece.id for message in messages for piece in message.tool_calls if piece.id]
    assert len(ids) == len(set(ids)) == len(calls)
    assert all(len(each) == 9 and each.isalnum() for each in ids)


def test_the_model_decides_or_is_told(tooled):
    def names(bias, **options):
        options |= {"tools": TOOLS, "thinking": False, "max_tool_calls": 1, "max_tokens": 100}
        return [c.name for c in tooled.complete(chat=CHAT, logit_bias=bias, **options).tool_calls]

    assert len(names({CALL: 100})) == 1
    assert names({EOS_ID: 100}) == names({CALL: 100}, tool_choice="none") == []
    assert names({EOS_ID: 100}, tool_name="secret_say") == ["secret_say"]


def test_a_call_cut_short_ends_with_length(tooled):
    options = CALLING | {"thinking": False, "max_tool_calls": 1, "seed": 2}
    whole = tooled.complete(**options)
    cut = tooled.complete(**options, max_tokens=whole.choices[0].token_ids.index(END_CALL) - 4)
    assert (cut.finish_reason, cut.text, cut.tool_calls) == (
        FinishReason.FINISH_REASON_LENGTH,
        "",
        [],
    )


@pytest.mark.parametrize("thinking", [None, True])
@pytest.mark.parametrize("budget", [0, 9])
def test_reasoning_is_closed_at_its_budget_and_a_schema_binds_the_answer(tooled, thinking, budget):
    ascii_only = {
        token: -100
        for token in range(3, TOKENIZER_SIZE)
        if not tooled.detokenize([token]).isascii()
    }
    options = THINKING | {"logit_bias": THINKING["logit_bias"] | ascii_only, "thinking": thinking}
    schema = SCHEMAS["secret_add"]
    answer = tooled.complete(**options, max_reasoning_tokens=budget, json_schema=schema, seed=3)
    ids = answer.choices[0].token_ids
    assert answer.usage.reasoning_tokens == budget == ids.index(END_THINK) - (THINK in ids)
    assert answer.reasoning == tooled.detokenize(ids[THINK in ids :][:budget]).strip("\n")
    jsonschema.validate(json.loads(answer.text), schema)


def test_splitting_changes_no_token_and_without_it_the_text_has_the_markers(tooled):
    options = {"chat": CHAT, "logit_bias": {THINK: 8, END_THINK: 5}, "seed": 4, "max_tokens": 30}
    options |= {"n": 8, "presence_penalty": 2, "frequency_penalty": 2}
    plain, split = tooled.complete(**options), tooled.complete(**options, split_reasoning=True)
    assert any(choice.reasoning and choice.text for choice in split.choices)
    for before, after in zip(plain.choices, split.choices, strict=True):
        assert (before.token_ids, before.reasoning) == (after.token_ids, "")
        if after.reasoning:
            assert before.text.startswith("<think>")
            assert after.reasoning in before.text
            assert before.text.endswith(after.text)


def test_a_stop_string_ends_the_answer_and_not_the_reasoning(tooled):
    [letter] = tooled.tokenize("a")
    options = {"thinking": True, "max_reasoning_tokens": 5, "logit_bias": {letter: 100}}
    answer = tooled.complete(chat=CHAT, stop="aa", **options)
    assert (answer.reasoning, answer.text) == ("aaaa", "")  # the fifth is a line break
    assert answer.finish_reason == FinishReason.FINISH_REASON_STOP


def test_an_answer_is_continued(served, tooled):
    chat = [*CHAT, {"role": "assistant", "content": "It is"}]
    assert tooled.detokenize(tooled.tokenize(chat=chat, continue_last=True)).endswith("\nIt is")
    options = THINKING | {"chat": chat, "continue_last": True, "max_tokens": 3}
    assert tooled.complete(**options, split_reasoning=True).reasoning == ""
    quoted = run(served.address, "quote", "Hello", "--continue=It is", "--json").stdout
    assert json.loads(quoted)["prompt_tokens"] == tooled.quote(**options).prompt_tokens


def test_the_same_bits_across_a_worker_kill(served, tooled, switches):
    options = CALLING | THINKING | {"max_reasoning_tokens": 40, "seed": 5, "n": 2, "logprobs": 1}
    expected = tooled.complete(**options)
    with switches.on("slow"):
        stream = tooled.generate(**options)
        read = [next(stream) for _ in range(8)]
        os.kill(served.worker_pid, signal.SIGKILL)
    found = finish(stream, *read)
    assert served.logged("worker_restarted")
    assert bits(found) == bits(expected)
    assert [each.message for each in found.choices] == [each.message for each in expected.choices]
    assert expected.tool_calls
    assert expected.reasoning


def test_a_rolling_reply_keeps_its_budget_its_schemas_and_its_bits(served, tooled, switches):
    options = CALLING | THINKING | {"max_reasoning_tokens": 60, "seed": 5, "n": 2, "logprobs": 1}
    options |= {"rolling": {"window": 64}, "max_tokens": 400}
    expected, worker = tooled.complete(**options), served.worker_pid
    for choice in expected.choices:
        assert choice.finish_reason == FinishReason.FINISH_REASON_TOOL_CALLS
        assert 60 <= choice.usage.reasoning_tokens <= 63  # it finishes a character
        assert choice.usage.rolls > 2
        for call in choice.tool_calls:
            jsonschema.validate(call.arguments, SCHEMAS[call.name])

    with switches.on("slow"):
        stream, read = tooled.generate(**options), []
        while sum(len(message.token_ids) for message in read) < 2 * 40:  # past the first roll
            read.append(next(stream))
        os.kill(worker, signal.SIGKILL)
    assert bits(finish(stream, *read)) == bits(expected)
    assert served.worker_pid != worker


def test_a_gguf_file_brings_its_formats_and_its_switch(folder, tooled, tmp_path):
    options = CALLING | {"thinking": True, "max_reasoning_tokens": 5, "seed": 1}
    with ServerProcess(convert(folder).write(tmp_path / "tools.gguf"), cache_pages=64) as process:
        answer = process.ready().client.complete(**options)
    assert answer.tool_calls
    assert answer.reasoning
    assert answer.message == tooled.complete(**options).message


def test_calls_and_reasoning_are_counted_and_their_text_is_kept_nowhere(served, tooled):
    def metrics():
        address = served.wait_for("listening")["metrics_address"]
        with urllib.request.urlopen(f"http://{address}/metrics") as response:
            return response.read().decode()

    def count(name):
        lines = metrics().splitlines()
        return float(next(line for line in lines if line.startswith(name)).split()[-1])

    names = ("pagewarden_tool_calls_total", "pagewarden_reasoning_tokens_total")
    before = list(map(count, names))
    answer = tooled.complete(**CALLING | THINKING, max_reasoning_tokens=20, request_id="counted")
    line = served.wait_for("request", request_id="counted")
    counts = [len(answer.tool_calls), answer.usage.reasoning_tokens]
    assert [line["tool_calls"], line["reasoning_tokens"]] == counts
    assert [count(name) - old for name, old in zip(names, before, strict=True)] == counts
    assert "secret_" not in served.log_text + metrics()


def one_tool(**fields):
    return {"tools": [{"name": "f", **fields}]}


def history(*calls):
    return {"chat": [*CHAT, {"role": "assistant", "tool_calls": list(calls)}]}


DEEP = '{"a": ' * 65 + "1" + "}" * 65
LONG = "x" * limits.MAX_PROMPT_BYTES


@pytest.mark.parametrize(
    ("options", "field", "rule"),
    [
        ({"tools": [{"name": f"f{i}"} for i in range(129)]}, "chat.tools", "limit is 128"),
        (one_tool(description="x" * 2**18), "chat.tools", "limit is 262144"),
        (one_tool(name="a b"), "chat.tools[0].name", "letters"),
        ({"tools": TOOLS * 2}, "chat.tools[2].name", "earlier"),
        (one_tool(parameters=DEEP), "chat.tools[0].parameters", "64 deep"),
        (one_tool(parameters="[" * 10**5), "chat.tools[0].parameters", "64 deep"),
        (one_tool(parameters="{"), "chat.tools[0].parameters", "not JSON"),
        (
            one_tool(parameters='{"type": "string"}', strict=True),
            "chat.tools[0].parameters",
            "no value",
        ),
        (
            one_tool(parameters='{"requried": []}', strict=True),
            "chat.tools[0].parameters",
            "requried",
        ),
        ({"tool_choice": "required"}, "chat.tool_choice", "needs tools"),
        (one_tool() | {"tool_name": "g"}, "chat.tool_name", "not among"),
        (one_tool() | {"max_tool_calls": 0}, "chat.max_tool_calls", "from 1"),
        (one_tool() | {"ignore_eos": True}, "ignore_eos", "with tools"),
        (one_tool() | {"grammar": 'start: "a"'}, "constraint.grammar", "with tools"),
        (one_tool() | {"regex": "("}, "constraint.regex", "cannot be enforced"),
        ({"max_reasoning_tokens": -1}, "max_reasoning_tokens", "at least 0"),
        ({"continue_last": True}, "chat.continue_last", "assistant's"),
        ({"template_variables": {"messages": []}}, "chat.template_variables", "replace messages"),
        ({"template_variables": {"eos_token": ""}}, "chat.template_variables", "replace eos_token"),
        ({"template_variables": "[]"}, "chat.template_variables", "JSON object"),
        ({"template_variables": '{"a": NaN}'}, "chat.template_variables", "NaN"),
        ({"template_variables": r'{"a": "\ud800"}'}, "chat.template_variables", "surrogate"),
        ({"template_variables": {"a": LONG}}, "chat", "bytes"),
        ({"chat": [{"role": "user", "content": "a", "reasoning": LONG}]}, "chat", "bytes"),
        (history({"name": "f", "arguments": {"a": LONG}}), "chat", "bytes"),
        (history(*[{"name": "f"}] * 4097), "chat.messages", "limit is 4096"),
        (history({"id": "a"}), "chat.messages[1].tool_calls", "name"),
        (
            history({"name": "f", "arguments": "1"}),
            "chat.messages[1].tool_calls[0].arguments",
            "object",
        ),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_refusal_names_its_field(tooled, options, field, rule):
    with pytest.raises(InvalidRequestError) as refusal:
        tooled.complete(**{"chat": CHAT} | options)
    assert rule in refusal.value.violations[field]


def test_the_most_tools_that_the_limits_allow_compile(tooled):
    def parameters(index):
        return record(**{f"key{index}_{n}": short(maxLength=n + 1) for n in range(8)})

    tools = [{"name": f"f{i}", "parameters": parameters(i)} for i in range(limits.MAX_TOOLS)]
    [call] = tooled.complete(
        **CALLING | {"tools": tools, "max_tool_calls": 1}, thinking=False, seed=1
    ).tool_calls
    jsonschema.validate(call.arguments, parameters(int(call.name[1:])))


def test_the_command_line_prints_calls_and_keeps_reasoning_off_stdout(served):
    flags = ["--thinking", "--max-reasoning-tokens=8", f"--logit-bias={END_THINK}=-100", "--seed=1"]
    calling = [f"--tools={json.dumps(TOOLS)}", "--tool-name=secret_add", "--max-tool-calls=1"]
    done = run(served.address, "generate", "Hello", *flags, *calling)
    assert done.stdout in ('secret_add {"a": 1}\n', 'secret_add {"a": 2}\n')
    assert done.stderr.strip()


def test_chat_dims_reasoning_on_a_terminal(served):
    [letter] = served.client.tokenize("a")
    flags = ['--template-variables={"enable_thinking": true}', f"--logit-bias={letter}=100"]
    screen, device = os.openpty()
    with start(
        served.address, "chat", "--max-tokens=1", *flags, stdout=device, stderr=device
    ) as chat:
        chat.communicate(b"Hello\n", 60)
    assert os.read(screen, 4096).startswith(b"\x1b[2ma\x1b[0m")
    os.close(screen)
    os.close(device)
