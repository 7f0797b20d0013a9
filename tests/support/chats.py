"""Chats with tools, calls and reasoning, in a shape that transformers and the client take."""

from pagewarden._request import generate_request
from pagewarden_service.intake.chat_checks import validate_chat
from pagewarden_service.intake.checks import Checks


def tool(name, description, **properties):
    parameters = {"type": "object", "properties": properties, "required": list(properties)}
    function = {"name": name, "description": description, "parameters": parameters}
    return {"type": "function", "function": function}


def call(call_id, name, **arguments):
    return {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}


def chats(text="Zürich"):
    """Pairs of messages and the client's keywords. The text stands wherever a caller's can."""
    place = {"type": "string", "description": text}
    tools = [tool("weather", text, city=place, days={"type": "integer"}), tool("now", "The time")]
    question = {"role": "user", "content": text}
    calls = [call("a1b2c3d4e", "weather", city=text, days=2), call("f5g6h7i8j", "now")]
    results = [
        {"role": "tool", "tool_call_id": c["id"], "name": c["function"]["name"], "content": text}
        for c in calls
    ]
    asking = {"role": "assistant", "content": "", "reasoning": text, "tool_calls": calls[:1]}
    answer = {"role": "assistant", "content": f"In {text} ", "reasoning": text}
    system = {"role": "system", "content": text}
    documents = {"documents": [{"doc_id": 1, "title": text, "text": text}], "date_string": text}
    return [
        ([question], {"tools": tools}),
        ([system, question, asking, results[0]], {"tools": tools}),
        ([question, asking, results[0], answer, question], {"tools": tools}),
        (
            [question, {"role": "assistant", "content": text, "tool_calls": calls}, *results],
            {"tools": tools},
        ),
        ([question], {"thinking": True}),
        ([system, question, answer, question], {"thinking": False, "tools": tools}),
        ([question, answer], {"continue_last": True}),
        ([question], {"template_variables": documents}),
    ]


def conversation(messages, keywords):
    return validate_chat(Checks(), generate_request(None, {"chat": messages, **keywords}).chat, "")


def for_transformers(keywords, switch="enable_thinking"):
    continues = keywords.get("continue_last", False)
    return {
        "tools": keywords.get("tools"),
        "continue_final_message": continues,
        "add_generation_prompt": not continues,
        **({switch: keywords["thinking"]} if "thinking" in keywords else {}),
        **keywords.get("template_variables", {}),
    }
