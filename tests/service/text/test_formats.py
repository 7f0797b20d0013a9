"""Each format's grammar and parser. Most cases are failures that other servers' users reported."""

import json
import random
from itertools import islice

import jsonschema
import pytest

from pagewarden_engine.errors import StartupError
from pagewarden_service.settings import Settings
from pagewarden_service.text.formats.model_formats import TOOL_FORMATS, Stage
from tests.support.replies import KINDS, Model, Parts, Reply, model_of
from tests.support.schemas import SCHEMAS, record

TEXT, NUMBER = {"type": "string"}, {"type": "integer"}
TOOLS = {
    "edit": {"type": "object", "properties": {"a": TEXT, "b": NUMBER, "c": {}}, "required": ["a"]},
    "edit-all.v2": {"type": "object", "properties": {}},
}
Q = '<|"|>'


def json_call(name, arguments, key="arguments"):
    return f"«{json.dumps({'name': name, key: arguments}, ensure_ascii=False)}»"


def gemma_value(value):
    if isinstance(value, dict):
        return "{" + ",".join(f"{key}:{gemma_value(each)}" for key, each in value.items()) + "}"
    if isinstance(value, list):
        return f"[{','.join(map(gemma_value, value))}]"
    return f"{Q}«{value}»{Q}" if isinstance(value, str) else json.dumps(value)


def xml_call(name, arguments):
    values = {k: v if isinstance(v, str) else json.dumps(v) for k, v in arguments.items()}
    elements = "".join(f"<parameter={k}>\n«{v}»\n</parameter>\n" for k, v in values.items())
    return f"<tool_call>\n<function={name}>\n{elements}</function>\n</tool_call>"


def written(kind, *calls):
    """As the models write them."""
    match kind:
        case "hermes" | "hermes in text":
            return "\n".join(f"<tool_call>\n{json_call(*call)}\n</tool_call>" for call in calls)
        case "qwen-xml":
            return "\n".join(xml_call(*call) for call in calls)
        case "llama3":
            return "".join(json_call(*call, "parameters") for call in calls)
        case "mistral":
            return "".join(f"[TOOL_CALLS]{n}[ARGS]«{dumps(a)}»" for n, a in calls)
        case "mistral list":
            return f"[TOOL_CALLS][{', '.join(json_call(*call) for call in calls)}]"
        case "gemma4":
            return "".join(f"<|tool_call>call:{n}{gemma_value(a)}<tool_call|>" for n, a in calls)
    header = "<|channel|>commentary to=functions.{} <|constrain|>json<|message|>"
    return "".join(f"{header.format(name)}«{dumps(arguments)}»" for name, arguments in calls)


def dumps(value):
    return json.dumps(value, ensure_ascii=False)


def thought(kind, reasoning):
    return {
        "mistral": f"[THINK]{reasoning}[/THINK]",
        "gemma4": f"<|channel>thought\n{reasoning}\n<channel|>",
        "harmony": f"<|channel|>analysis<|message|>{reasoning}<|end|><|start|>assistant",
    }.get(KINDS[kind][0], f"<think>\n{reasoning}\n</think>\n\n")


def answer(kind, text):
    return "<|channel|>final<|message|>" * (kind == "harmony") + text


def reply(kind, tools=TOOLS, **options):
    return Reply(model_of(kind), tools, **options)


every_kind = pytest.mark.parametrize("kind", KINDS)
with_reasoning = pytest.mark.parametrize("kind", [k for k in KINDS if k != "llama3"])
with_several = pytest.mark.parametrize("kind", [k for k in KINDS if k not in ("llama3", "harmony")])
EDIT, EDIT_ALL = ("edit", {"a": "x", "b": -12}), ("edit-all.v2", {})


@every_kind
def test_whatever_the_grammar_allows_is_read_as_calls_that_fit_their_schemas(kind):
    tools = {
        f"t{i}": record(value=schema)
        for i, schema in enumerate(SCHEMAS.values())
        if "$ref" not in schema
    }
    tools |= {"list": SCHEMAS["linked list"], "union": SCHEMAS["shape"], "any": {}, **TOOLS}
    tools["mixed"] = record(x={"type": ["string", "integer", "array"], "minimum": 5, "maxItems": 0})
    chance = random.Random(kind)
    replies = [
        reply(kind, tools, allowed=(name,), required=True, most=2, stage=Stage.REASONED)
        for name in tools
    ]
    for each in [*replies, reply(kind, tools)]:
        ended = filter(None, (each.random_ids(chance) for _ in range(200)))
        for parts in [each.read_ids(next(ended)), *map(each.stream, islice(ended, 3))]:
            assert not each.layout.calling.required or (parts.calls and not parts.text)
            for name, arguments in parts.parsed.calls:
                jsonschema.validate(arguments, tools[name])


@every_kind
@pytest.mark.parametrize(
    "text",
    [
        "",
        "    if x:\n        return 1\n",
        'say "hi" \\ {a: [1, "}]"]}, \t привет 🙂\\',
        '</tool_call><tool_call></parameter> [TOOL_CALLS][ARGS] <|"|><tool_call|><|call|></think>',
        "10",
        "null",
    ],
)
def test_a_string_comes_out_as_it_went_in(kind, text):
    call = "edit", {"a": text, "b": 7}
    assert reply(kind).read(written(kind, call)) == Parts(calls=[call])


@every_kind
def test_nested_values_and_no_values(kind):
    each = reply(kind)
    for call in [("edit", {"a": "", "c": {"k": [1.5, {"e": {}}, None, "}"], "l": True}}), EDIT_ALL]:
        assert each.read(written(kind, call)) == Parts(calls=[call])


@every_kind
def test_a_call_that_breaks_its_schema_or_names_no_tool_cannot_be_written(kind):
    each = reply(kind, required=True)
    assert each.allows(written(kind, EDIT))
    for call in [
        ("edit", {}),
        ("edit", {"a": "", "b": "x"}),
        ("edit", {"a": "", "z": 1}),
        ("ed", {}),
    ]:
        assert not each.allows(written(kind, call))
    assert not each.allows(answer(kind, "No."))


@with_several
def test_parallel_calls_after_text_and_their_limit(kind):
    calls = [EDIT, EDIT_ALL, EDIT]
    output = "Let me see.\n\n" + written(kind, *calls)
    assert (
        reply(kind).read(output)
        == reply(kind, most=3).read(output)
        == Parts("", "Let me see.", calls)
    )
    assert not reply(kind, most=2).allows(output)


@pytest.mark.parametrize("kind", ["hermes", "hermes in text", "qwen-xml"])
def test_text_between_and_after_calls(kind):
    call = written(kind, EDIT)
    output = f"a <tool\n{call}\nb{call}\n\nc <tool_\n"
    assert reply(kind).read(output) == Parts("", "a <tool\nb\n\nc <tool_\n", [EDIT, EDIT])
    assert reply(kind).read(f"{call}\n").text == ""


@every_kind
def test_a_call_cut_short_leaks_no_markup(kind):
    each, ids = reply(kind, required=True), model_of(kind).ids(written(kind, EDIT))
    [(_, whole)] = each.stream(ids).calls
    for length in range(len(ids)):
        parts = each.stream(ids[:length])
        assert parts.text == ""
        assert all(name == "edit" and whole.startswith(text) for name, text in parts.calls)


@every_kind
def test_text_is_text(kind):
    each = reply(kind)
    for text in ['{"name": "Alice", "parameters": {}}', '{"name": "edit"', "\n a\n\n", "<", ""]:
        assert each.read(answer(kind, text)) == Parts("", text, [])


def test_the_spelling_of_a_marker_begins_no_call():
    spelled = written("hermes", EDIT).replace("«", "").replace("»", "")
    assert reply("hermes").read(f"«{spelled}»") == Parts("", spelled, [])


@every_kind
def test_a_model_that_may_not_call_cannot(kind):
    each = reply(kind, allowed=())
    assert not each.allows(written(kind, EDIT))
    assert each.read(answer(kind, "No.")) == Parts("", "No.", [])


@with_reasoning
def test_reasoning_comes_apart_from_a_text_and_from_a_call(kind):
    each, first = reply(kind), thought(kind, "Hm.\n\nSo «</think>» it is.")
    reasoning = "Hm.\n\nSo </think> it is."
    assert each.read(first + answer(kind, "Yes.")) == Parts(reasoning, "Yes.", [])
    assert each.read(first + written(kind, EDIT)) == Parts(reasoning, "", [EDIT])


@pytest.mark.parametrize("kind", ["hermes", "qwen-xml", "mistral", "gemma4"])
def test_no_call_and_no_end_inside_reasoning(kind):
    assert not reply(kind).allows(thought(kind, written(kind, EDIT)))
    assert not reply(kind, stage=Stage.REASONING).allows("Hm.")


@with_reasoning
def test_a_prompt_may_leave_the_reasoning_open_and_a_schema_binds_the_answer_only(kind):
    model, (opening, closing) = model_of(kind), thought(kind, "|~|").split("|~|")

    def stage(prompt):
        return model.formats.stage_after(model.ids(prompt))

    assert stage(f"<s>{opening}") == Stage.REASONING
    assert stage(f"{opening}a</s>b") == stage(f"«{opening}»") == Stage.START
    assert stage(opening + closing) != Stage.REASONING
    each = reply(kind, {}, stage=Stage.REASONING, answer=NUMBER)
    assert each.read("Hm" + closing + answer(kind, "12")) == Parts("Hm", "12", [])
    assert not each.allows("Hm" + closing + answer(kind, "twelve"))


@pytest.mark.parametrize(
    ("kind", "output"),
    [
        ("hermes", '<tool_call>{"name": "edit", "arguments": {"a": "x", "b": -12}}</tool_call>'),
        ("llama3", '<|python_tag|>{"type": "function", "name": "edit", "parameters": ARGUMENTS}'),
        ("mistral", "[TOOL_CALLS]edit[CALL_ID]a1b2c3d4e[ARGS]{}"),
        ("mistral list", '[TOOL_CALLS] [{"name": "edit", "arguments": {}, "id": "a1b2c3d4e"}]'),
        ("harmony", "<|channel|>analysis to=functions.edit code<|message|>{}"),
        ("harmony", " to=functions.edit<|channel|>commentary json<|message|>{}"),
        ("harmony", "<|channel|>commentary to=functions.edit<|constrain|>json<|message|>{}"),
    ],
)
def test_other_ways_in_which_models_write_a_call(kind, output):
    output = output.replace("{}", "ARGUMENTS").replace("ARGUMENTS", dumps(EDIT[1]))
    assert reply(kind).read(output) == Parts(calls=[EDIT])


@pytest.mark.parametrize(
    ("types", "text", "value"),
    [
        (["string", "null"], "123 Main St", "123 Main St"),
        (["string", "null"], "123", "123"),
        (["string", "null"], "None", None),
        (["string", "null"], "nullable", "nullable"),
        (["string", "number"], "2026-01-15", "2026-01-15"),
        (["string", "number"], "-1.5", -1.5),
        (["string", "integer"], "1" * 60, int("1" * 60)),
        (["string", "array"], '["a"]', ["a"]),
        (["string", "array"], "{a", "{a"),
        ("boolean", "True", True),
    ],
)
def test_the_schema_gives_a_bare_value_its_type(types, text, value):
    each = reply("qwen-xml", {"f": record(x={"type": types})})
    assert each.read(xml_call("f", {"x": text})).calls == [("f", {"x": value})]


def test_gemma_writes_keys_in_order_and_strings_only_between_its_tokens():
    each = reply("gemma4", {"f": record(z=NUMBER, **{"a:b": NUMBER}, M=TEXT)})
    call = "<|tool_call>call:f{{" + f"{Q}a:b{Q}" + ":1,M:{},z:2}}<tool_call|>"
    assert each.read(call.format(f"{Q}x{Q}")).calls == [("f", {"a:b": 1, "M": "x", "z": 2})]
    for wrong in (f"x{Q}", '"x"', f"{Q}a{Q}b{Q}"):
        assert not each.allows(call.format(wrong))


@pytest.mark.parametrize("kind", ["hermes", "qwen-xml", "gemma4"])
@pytest.mark.parametrize(
    ("schema", "named", "value"),
    [
        ({"type": "string", "format": "colour"}, "format", "red"),
        ({"type": "string", "pattern": "(?<=a)b"}, "pattern", "c"),
        ({"type": "array", "uniqueItems": True}, "uniqueItems", [1, 1]),
        ({"type": "string", "max_length": 1}, "max_length", "abc"),
        ({"type": "string", "required": True}, "required", "a"),
        ({"type": "string", "minItems": 3}, "minItems", "a"),
        ({"type": "object", "minProperties": 3}, "minProperties", {}),
        ({"$ref": "other.json"}, r"\$ref", 1),
        ({"$ref": "#/properties/x"}, r"\$ref", 1),
        ({"oneOf": [{"format": "date"}, TEXT]}, "oneOf", "a"),
        ("string", "a schema is", 1),
    ],
)
def test_a_keyword_that_cannot_be_enforced_is_refused_if_strict_and_else_alone_left_out(
    kind, schema, named, value
):
    tools = {"f": record(x=schema, y={"type": "integer", "maximum": 5})}
    with pytest.raises(ValueError, match=named):
        reply(kind, tools)
    lenient = reply(kind, tools, strict=False)
    assert lenient.allows(written(kind, ("f", {"x": value, "y": 5})))
    assert not lenient.allows(written(kind, ("f", {"x": value, "y": 6})))


def test_the_flag_names_every_format_and_one_that_lacks_its_tokens_is_refused():
    [flag] = [option for option in Settings.options() if option.name == "tool_format"]
    assert set(flag.type.choices) == {"auto", "none", *(kind.name for kind in TOOL_FORMATS)}
    with pytest.raises(StartupError, match="harmony needs the token"):
        Model("", [], "harmony")
