"""Structured output, on a random model that knows nothing of it."""

import json
import re
import subprocess
import sys

import jsonschema
import psutil
import pydantic
import pytest
from tokenizers import Tokenizer, normalizers

import pagewarden
from pagewarden import FinishReason
from tests.support.checkpoints import TOKENIZER_SIZE, write_tiny_checkpoint
from tests.support.schemas import SCHEMAS
from tests.support.server import has_ended, wait_until
from tests.support.streams import bits, finish

STOP = FinishReason.FINISH_REASON_STOP


def texts(client, **options):
    choices = client.complete("Hi", **{"n": 6, "max_tokens": 200, "seed": 1} | options).choices
    assert all(choice.finish_reason == STOP for choice in choices)
    return [choice.text for choice in choices]


@pytest.mark.parametrize(
    "sampling",
    [
        {},
        {"temperature": 0},
        {"top_k": 1},
        {"top_p": 1e-6, "logit_bias": {2: 100}},
        {"temperature": 100, "repetition_penalty": 5},
        {"negative_prompt": "No", "guidance_scale": 9},
    ],
    ids=str,
)
def test_a_regex_holds_under_every_way_of_sampling(client, sampling):
    pattern = "[a-f]{3}-(é|日本)[0-9]{2,4}"
    assert all(re.fullmatch(pattern, text) for text in texts(client, regex=pattern, **sampling))


def test_a_choice_is_taken_as_literal_text(client):
    options = ["a.*", 'say "hi"\\', "line\nbreak", "<|im_end|>", "🙂", "a", "\x7f"]
    found = texts(client, choice=options, n=16, temperature=100)
    assert len(set(found)) > 2
    assert set(found) <= set(options)


@pytest.mark.parametrize("text", ["<|im_end|>", "a <|im_start|> b", "a/b\\"])
def test_the_only_possible_text_is_spelled_out(client, text):
    assert texts(client, choice=[text], n=1) == [text]
    assert texts(client, regex=re.escape(text).replace("\\ ", " "), n=1) == [text]
    assert json.loads(*texts(client, json_schema={"const": text}, n=1)) == text


def test_a_constraint_on_a_tokenizer_that_normalizes_and_outgrows_the_model(launch, tmp_path):
    folder = write_tiny_checkpoint(tmp_path)
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.normalizer = normalizers.NFC()
    tokenizer.add_tokens(["<think>"])
    tokenizer.save(str(folder / "tokenizer.json"))
    client = launch(folder).ready().client
    for text in ("e\u0301", "<think>a"):
        assert texts(client, choice=[text], n=1) == [text]
    with pytest.raises(pagewarden.InvalidRequestError, match="partway"):
        client.complete("Hi", grammar=f"start: <[{TOKENIZER_SIZE}]>")


def test_an_object_may_have_400_optional_properties_and_no_more(client):
    properties = {f"k{index}": {"type": "boolean"} for index in range(400)}
    properties["needed"] = {"type": "boolean"}
    schema = {"type": "object", "properties": properties, "required": ["needed"]}
    assert client.complete("Hi", json_schema=schema, max_tokens=30, seed=1).text.startswith('{"')
    properties["more"] = {}
    with pytest.raises(pagewarden.InvalidRequestError, match="400 optional properties"):
        client.quote("Hi", json_schema=schema)


def test_the_number_that_a_model_wants_is_written_if_it_is_in_range(client):
    [nine], [point], [zero] = (client.tokenize(text)[-1:] for text in "9.0")
    schema = {"type": "number", "exclusiveMinimum": 0, "exclusiveMaximum": 1}
    bias = {zero: 40, nine: 60, point: 80, 2: 100}
    assert texts(client, n=1, temperature=0, json_schema=schema, logit_bias=bias) == ["0.9"]


def test_a_grammar_can_recurse(client):
    found = texts(client, grammar='start: "(" start ")" | "x"', temperature=100)
    assert all(text == "(" * (len(text) // 2) + "x" + ")" * (len(text) // 2) for text in found)


@pytest.mark.parametrize("name", SCHEMAS)
def test_an_answer_that_stops_is_valid_in_its_schema(client, name):
    completion = client.complete("Hi", json_schema=SCHEMAS[name], n=8, max_tokens=200, seed=1)
    stopped = [choice.text for choice in completion.choices if choice.finish_reason == STOP]
    assert stopped
    for text in stopped:
        jsonschema.validate(json.loads(text), SCHEMAS[name])


def test_a_pydantic_model_is_a_schema(client):
    class Verdict(pydantic.BaseModel, extra="forbid"):
        spam: bool
        score: int = pydantic.Field(ge=0, le=9)

    assert all(Verdict.model_validate_json(text) for text in texts(client, json_schema=Verdict))


def test_the_command_line_reads_a_schema_from_a_file(server, tmp_path):
    (tmp_path / "schema").write_text('{\n"const": [1]\n}\n', "utf-8-sig", newline="\r\n")
    flags = ["--server", server.address, f"--json-schema=@{tmp_path / 'schema'}"]
    flags += ["--truncation=keep-end", "--max-tokens=9"]
    command = [sys.executable, "-m", "pagewarden", "generate", *flags, "Hi " * 600]
    assert subprocess.check_output(command, text=True) == "[1]\n"


def chain_of_references(length):
    links = {f"d{i}": {"allOf": [{"$ref": f"#/$defs/d{i + 1}"}] * 2} for i in range(length)}
    return {"$defs": links | {f"d{length}": {"type": "null"}}, "$ref": "#/$defs/d0"}


@pytest.mark.parametrize(
    ("constraint", "message"),
    [
        ({"json_schema": {"type": "array", "uniqueItems": True}}, "uniqueItems"),
        ({"json_schema": {"name": "x", "strict": True, "schema": {}}}, "the inner schema"),
        ({"json_schema": {"type": "string", "format": "klingon"}}, "klingon"),
        ({"json_schema": {"$ref": "file:///etc/hostname"}}, "cannot be enforced"),
        ({"json_schema": {"type": "integer", "minimum": 2, "maximum": 1}}, "minimum"),
        ({"json_schema": {"required": ["a"], "minProperties": 3}}, "minProperties"),
        ({"json_schema": {"$ref": "#"}}, "leads back to itself"),
        ({"json_schema": {"pattern": "[z-a]"}}, "pattern fails: invalid character class range"),
        ({"json_schema": '{"const": "\\ud800"}'}, "surrogate"),
        ({"grammar": "start: start"}, r"enforced: it matches no text\.$"),
        # llguidance panics when it cuts this value short for its own message.
        ({"grammar": 'start: %json {"minimum": "' + "é" * 99 + '"}'}, r"on it\. Simplify it\.$"),
        ({"json_schema": '{"const": 1' + "0" * 5000 + "}"}, "too long"),
        ({"regex": "abc\\"}, "backslash"),
        ({"regex": "("}, r"enforced: invalid regex.*unclosed group\.$"),
        ({"grammar": 'start: x\nx[temperature=2.0]: "a"'}, "temperature"),
        ({"json_schema": '{"a":\n'}, "not JSON at line 2"),
        ({"json_schema": '{"const": NaN}'}, "not strict JSON"),
        ({"json_schema": "[]"}, "must be a JSON object"),
        ({"json_schema": '{"items":' * 65 + "1" + "}" * 65}, "nested more than 64"),
        ({"json_schema": "[" * 100_000}, "nested more than 64"),
        ({"json_schema": chain_of_references(3000)}, "constraint.json_schema"),
        ({"regex": "(?=a)b"}, "look-around"),
        ({"regex": "(" * 50_000 + ")" * 50_000}, "constraint.regex"),
        ({"grammar": "start: missing"}, "missing"),
        ({"grammar": "start: " + "(" * 50_000 + '"a"' + ")" * 50_000}, "constraint.grammar"),
        ({"grammar": "start: " + "é\x1b" * 9000}, "constraint.grammar"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_constraint_is_refused_by_name_and_harms_nobody(client, constraint, message):
    request = {"prompt": "Hi", "regex": "[a-z]{40}", "max_tokens": 50, "seed": 4, "logprobs": 1}
    bystander = client.generate(**request)
    with pytest.raises(pagewarden.InvalidRequestError, match=message) as raised:
        client.complete("Hi", **constraint)
    assert raised.value.message.isprintable()
    assert len(raised.value.message.encode()) < 300
    assert bits(finish(bystander)) == bits(client.complete(**request))


def test_a_constraint_that_compiles_too_slowly_is_cut_off(client):
    rules = "\n".join(f"r{i}: /.{{{i + 900}}}{i}/ r{i + 1}?" for i in range(6000))
    with pytest.raises(pagewarden.InvalidRequestError, match="too complex to compile"):
        client.complete("Hi", grammar=f'start: r0\n{rules}\nr6000: "x"')
    assert texts(client, choice=["again"], n=1) == ["again"]


def test_a_grammar_that_grows_too_slow_to_follow_ends_its_own_request(client):
    ambiguous = 'start: "a" s\ns: s s | s s s | "b"'
    # llguidance's own limits would let it run for all of these tokens.
    with pytest.raises(pagewarden.InvalidRequestError, match="partway"):
        client.complete("Hi", grammar=ambiguous, logit_bias={2: -100}, max_tokens=360)


def checker_of(server):
    children = psutil.Process(server.process.pid).children()
    [checker] = [child for child in children if child.cmdline()[-1].endswith("checker")]
    return checker


def test_a_stopped_checker_is_replaced_and_does_not_hold_up_shutdown(launch):
    server = launch().ready()
    texts(server.client, choice=["a"])
    (first := checker_of(server)).suspend()
    # More than a socket holds, so that it is the write that would wait.
    options = ["b", *(f"{index:060}" for index in range(4000))]
    assert server.client.quote("Hi", choice=options, timeout=60)
    assert has_ended(first.pid)

    (second := checker_of(server)).suspend()
    server.process.terminate()
    assert server.process.wait(60) == 0
    wait_until(lambda: has_ended(second.pid))


def test_the_checker_has_a_memory_limit(server):
    texts(server.client, choice=["a"])
    checker = checker_of(server)
    most, _ = checker.rlimit(psutil.RLIMIT_AS)
    assert 0 < most - checker.memory_info().vms <= 600 * 2**20


def test_the_checker_does_not_outlive_the_server(launch):
    server = launch().ready()
    texts(server.client, choice=["a"])
    children = psutil.Process(server.process.pid).children()
    assert len(children) == 2
    server.process.kill()
    for child in children:
        wait_until(lambda child=child: has_ended(child.pid))
