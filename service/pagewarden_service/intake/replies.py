"""What a request asks of its reply's calls and reasoning, and the grammar that this takes."""

from collections.abc import Sequence
from dataclasses import dataclass

from pagewarden.v1 import inference_pb2 as pb
from pagewarden_engine.api import Closing
from pagewarden_service import errors
from pagewarden_service.constraints.compiler import Constraint, Parameters, Reply
from pagewarden_service.errors import Violation
from pagewarden_service.intake.checks import Checks
from pagewarden_service.text.conversation import Conversation
from pagewarden_service.text.formats.layout import Calling, Layout
from pagewarden_service.text.formats.model_formats import ModelFormats, Stage


@dataclass(frozen=True, slots=True)
class ReplyOptions:
    calling: Calling
    tools: tuple[Parameters, ...]  # of calling.allowed
    max_reasoning_tokens: int | None
    continues_text: bool


def validate_reply(
    check: Checks, request: pb.GenerateRequest, chat: Conversation | None, formats: ModelFormats
) -> ReplyOptions | None:
    """None if the whole reply is text."""
    tools = chat.tools if chat else ()
    budget = request.max_reasoning_tokens if request.HasField("max_reasoning_tokens") else None
    if (
        not (tools or request.split_reasoning or request.chat.HasField("thinking"))
        and budget is None
    ):
        return None
    check.that(budget is None or budget >= 0, "max_reasoning_tokens", "must be at least 0")
    if tools or budget is not None:
        # Each would end a reply, or keep it from ending, against the grammar's word.
        rule = f"cannot be used with {'tools' if tools else 'max_reasoning_tokens'}"
        for name in ("ignore_eos", "min_tokens", "stop_token_ids"):
            check.that(not getattr(request, name), name, rule)

    choice, name = request.chat.tool_choice, request.chat.tool_name
    allowed = {
        tool.name: Parameters(f"chat.tools[{index}].parameters", tool.parameters, tool.strict)
        for index, tool in enumerate(tools)
        if choice != pb.TOOL_CHOICE_NONE and name in ("", tool.name)
    }
    calling = Calling(
        offered=tuple(tool.name for tool in tools),
        allowed=tuple(allowed),
        required=choice == pb.TOOL_CHOICE_REQUIRED or bool(name),
        most=request.chat.max_tool_calls or None,
    )
    if allowed and formats.tools and request.HasField("constraint"):
        # Or an answer could be taken for a call, which no schema has held.
        has_grammar = request.constraint.HasField("grammar")
        check.that(not has_grammar, "constraint.grammar", "cannot be used with tools")
        rule = "cannot be used with tools on this model, which has no token that begins a call"
        check.that(formats.tells_calls_by_token, "constraint", rule)
    continues_text = bool(
        chat and chat.continue_last and chat.messages and chat.messages[-1].content
    )
    return ReplyOptions(calling, tuple(allowed.values()), budget, continues_text)


def lay_out(
    options: ReplyOptions, prompt: Sequence[int], formats: ModelFormats, *, is_constrained: bool
) -> Layout:
    stage = Stage.ANSWERING if options.continues_text else formats.stage_after(prompt)
    is_constrained &= not options.calling.required  # then there is no answer to bind
    layout = Layout(formats, stage, options.calling, is_constrained)
    if options.calling.required and not layout.may_call:
        rule = "cannot be used when a call is required: on this model, no call follows a text"
        raise errors.invalid_request(Violation("chat.continue_last", rule))
    return layout


def closing_for(options: ReplyOptions, layout: Layout) -> Closing | None:
    if layout.reasoning is None or options.max_reasoning_tokens is None:
        return None
    closer = layout.formats.tokens.ids[layout.reasoning.closer]
    return Closing(closer, options.max_reasoning_tokens, layout.formats.lead_id)


def grammar_for(
    options: ReplyOptions, layout: Layout, constraint: Constraint | None
) -> Constraint | Reply | None:
    """What must be compiled. Reasoning that nothing bounds or follows needs no grammar."""
    surrounds_answer = constraint and (layout.reasoning or layout.answer_header)
    if not (options.calling.offered or surrounds_answer or closing_for(options, layout)):
        return constraint
    path = constraint.path if constraint else "max_reasoning_tokens"
    return Reply(
        "chat.tools" if options.calling.offered else path,
        layout.outline(),
        layout.formats.tools.notation if layout.formats.tools else "",
        options.tools if layout.may_call else (),
        constraint if layout.is_constrained else None,
    )
