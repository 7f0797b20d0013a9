"""The parts that one request's replies may have, and the grammar that holds them to it."""

from dataclasses import dataclass, field

from pagewarden_service.text.formats.marker_tokens import Phrase
from pagewarden_service.text.formats.model_formats import ModelFormats, Stage
from pagewarden_service.text.formats.reasoning import ReasoningFormat
from pagewarden_service.text.formats.tool_format import JsonStarts

_ANY = "/(?s:.*)/"


@dataclass(frozen=True, slots=True)
class Calling:
    """What a request says of calls."""

    offered: tuple[str, ...] = ()
    allowed: tuple[str, ...] = ()
    required: bool = False
    most: int | None = None


@dataclass(frozen=True, slots=True)
class Layout:
    formats: ModelFormats
    stage: Stage
    calling: Calling = Calling()
    is_constrained: bool = False  # the answer's text is
    json_starts: JsonStarts = field(default_factory=dict)  # once the grammar is compiled

    @property
    def reasoning(self) -> ReasoningFormat | None:
        """None if the reply can have none."""
        return self.formats.reasoning if self.stage in (Stage.START, Stage.REASONING) else None

    @property
    def answer_header(self) -> Phrase:
        reasoning = self.formats.reasoning
        return reasoning.answer_header if reasoning and self.stage != Stage.ANSWERING else ()

    @property
    def may_call(self) -> bool:
        tools = self.formats.tools
        in_time = self.stage != Stage.ANSWERING or bool(tools and tools.opener)
        return bool(self.calling.allowed) and in_time

    def outline(self) -> str:
        """Lark that leaves the allowed tools' arguments, and a constrained answer, undefined."""
        lark, first = self.formats.tokens.lark, ""
        if reasoning := self.reasoning:
            # A model that meant to write less would split the gap, and lose its way after that.
            gap_id = self.formats.gap_id
            gap = lark(*reasoning.gap) if gap_id is None else f"<[{gap_id}]>"
            first = f"TEXT {lark(reasoning.closer)} {gap}"
            if self.stage == Stage.START:
                first = f"({lark(*reasoning.opening)} {first})?"
        lines = [f"start: {first} body", f"TEXT: {_ANY}", f"ANSWER: {self._free_text()}"]
        text = f"{lark(*self.answer_header)} {'@answer' if self.is_constrained else 'ANSWER'}"
        return "\n".join(lines + (self._with_calls(text) if self.may_call else [f"body: {text}"]))

    def _with_calls(self, text: str) -> list[str]:
        tools, calling, tokens = self.formats.tools, self.calling, self.formats.tokens
        assert tools
        opener, most = tokens.lark(tools.opener) if tools.opener else "", calling.most
        if calling.required:
            body = [f"body: {opener} calls"]
        elif self.is_constrained or not opener:
            body = [f"body: {opener} calls | {text}"]
        else:
            is_token = tools.opener in tokens.ids
            body = [f"opening: TEXT {opener}" if is_token else f"opening[lazy]: TEXT {opener}"]
            if tools.text_may_follow and most is None:
                body, most = [*body, "body: (opening calls)* ANSWER"], 1
            else:
                body.append("body: opening calls | ANSWER")
        return body + tools.grammar(calling.allowed, most)

    def _free_text(self) -> str:
        """Any, but for what would begin a call."""
        tools, tokens = self.formats.tools, self.formats.tokens
        if not (tools and self.calling.offered) or self.answer_header:
            return _ANY
        openings = tools.openings(self.calling.offered)
        spelled = [tokens.lark(*each) for each in openings if not tokens.ids.keys() & set(each)]
        if not spelled:
            return _ANY
        return f"{_ANY} & ~({_ANY if tools.opener else ''} ({' | '.join(spelled)}) {_ANY})"
