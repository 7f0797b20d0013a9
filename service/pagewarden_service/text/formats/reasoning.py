"""How models set their reasoning apart. It comes first in a reply, or not at all."""

from dataclasses import dataclass

from pagewarden_service.text.formats.marker_tokens import Phrase


@dataclass(frozen=True, slots=True)
class ReasoningFormat:
    name: str
    markers: tuple[str, ...]  # each must be a token
    opening: Phrase  # the template spells this, or the closer
    closer: str
    gap: Phrase = ()  # between the closer and what follows it
    last_text: str = ""  # before the closer. Cut off without it, a model goes on reasoning.
    answer_header: Phrase = ()  # before an answer's text, but not before a call


REASONING_FORMATS = (
    ReasoningFormat("think", ("<think>", "</think>"), ("<think>",), "</think>", ("\n\n",), "\n"),
    ReasoningFormat("mistral", ("[THINK]", "[/THINK]"), ("[THINK]",), "[/THINK]"),
    ReasoningFormat(
        "gemma4", ("<|channel>", "<channel|>"), ("<|channel>", "thought"), "<channel|>", (), "\n"
    ),
    ReasoningFormat(
        "harmony",
        ("<|start|>", "<|channel|>", "<|message|>", "<|end|>"),
        opening=("<|channel|>", "analysis", "<|message|>"),
        closer="<|end|>",
        gap=("<|start|>", "assistant"),
        answer_header=("<|channel|>", "final", "<|message|>"),
    ),
)
