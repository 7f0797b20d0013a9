"""Finds the formats of one model, from its template and its tokens."""

from collections.abc import Sequence
from enum import Enum, auto

from pagewarden_engine.errors import StartupError
from pagewarden_service.text.codec import TextCodec
from pagewarden_service.text.formats.gemma4 import Gemma4
from pagewarden_service.text.formats.harmony import Harmony
from pagewarden_service.text.formats.hermes import Hermes
from pagewarden_service.text.formats.llama3 import Llama3
from pagewarden_service.text.formats.marker_tokens import MarkerTokens
from pagewarden_service.text.formats.mistral import Mistral
from pagewarden_service.text.formats.qwen_xml import QwenXml
from pagewarden_service.text.formats.reasoning import REASONING_FORMATS, ReasoningFormat
from pagewarden_service.text.formats.tool_format import ToolFormat

TOOL_FORMATS: tuple[type[ToolFormat], ...] = (QwenXml, Hermes, Mistral, Gemma4, Harmony, Llama3)
_OPENING_TOKENS = 16  # more than any format's reasoning takes to open


class Stage(Enum):
    """Where a prompt leaves the reply."""

    START = auto()  # the model may reason
    REASONING = auto()
    REASONED = auto()  # it may not
    ANSWERING = auto()  # it goes on with a text


class ModelFormats:
    def __init__(
        self, codec: TextCodec, eos_ids: frozenset[int], tool_format: str = "auto"
    ) -> None:
        """Raises StartupError if the model cannot have the tool format that is asked for."""
        self._codec = codec
        template = codec.template.text if codec.template else ""
        ids = {text: token for text, token in codec.added_ids.items() if token not in eos_ids}
        self.reasoning = _find_reasoning(template, ids)
        kind = _find_tools(template, ids, tool_format)
        markers = [*(kind.markers if kind else ()), *(r.markers if (r := self.reasoning) else ())]
        self.tokens = MarkerTokens({m: ids[m] for m in markers if m in ids}, codec.control_tokens)
        self.tools = kind(self.tokens) if kind else None
        self.lead_id = self._token_for(self.reasoning.last_text) if self.reasoning else None
        self.gap_id = self._token_for("".join(self.reasoning.gap)) if self.reasoning else None
        written = codec.template.markers.aliases if codec.template else {}
        self._boundaries = {*codec.control_tokens, *(codec.added_ids[each] for each in written)}

    @property
    def tells_calls_by_token(self) -> bool:
        """Whether no text, however it goes on, can be the start of a call."""
        has_header = bool(self.reasoning and self.reasoning.answer_header)
        return has_header or bool(self.tools and self.tools.opener in self.tokens.ids)

    def _token_for(self, text: str) -> int | None:
        """The one token that a model would write this text with, if there is such."""
        ids = self._codec.encode_prompt(text)
        return ids[-1] if text and ids and self._codec.decode(ids[-1:]) == text else None

    def stage_after(self, prompt: Sequence[int]) -> Stage:
        """Read from the prompt's last markers, since its template may have begun the reasoning."""
        if (reasoning := self.reasoning) is None:
            return Stage.START
        ids, signs = self.tokens.ids, self.tokens.signs
        opener, closer = ids[reasoning.opening[0]], ids[reasoning.closer]
        inner = {ids[part] for part in reasoning.opening[1:] if part in ids}
        for index in reversed(range(len(prompt))):
            if (token := prompt[index]) == closer:
                return Stage.REASONED
            if token == opener:
                end = "".join(
                    signs.get(t) or self._codec.decode([t])
                    for t in prompt[index : index + _OPENING_TOKENS]
                )
                is_open = end.startswith(self.tokens.read(*reasoning.opening))
                return Stage.REASONING if is_open else Stage.ANSWERING
            if token in self._boundaries and token not in inner:
                break
        return Stage.START


def _find_reasoning(template: str, ids: dict[str, int]) -> ReasoningFormat | None:
    for each in REASONING_FORMATS:
        is_spelled = each.opening[0] in template or each.closer in template
        if is_spelled and all(marker in ids for marker in each.markers):
            return each
    return None


def _find_tools(template: str, ids: dict[str, int], name: str) -> type[ToolFormat] | None:
    for kind in TOOL_FORMATS:
        missing = [marker for marker in kind.needed_tokens if marker not in ids]
        if kind.name == name and missing:
            raise StartupError(
                f"--tool-format {name} needs the token {missing[0]}, which this model lacks."
            )
        if kind.name == name or (name == "auto" and not missing and kind.is_in(template)):
            return kind
    return None
