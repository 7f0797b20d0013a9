"""A model's settings, tokenizer and weights, whatever files they come from."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Protocol

from pagewarden_engine.checkpoint.config import GenerationDefaults, ModelConfig

if TYPE_CHECKING:
    from pagewarden_engine.checkpoint.stored import StoredTensor


@dataclass(frozen=True, slots=True)
class TemplateSource:
    text: str
    origin: str  # where it was read, for an error message
    for_tools: str | None = None  # the template named tool_use, which a chat with tools gets


@dataclass(frozen=True, slots=True)
class TokenizerSource:
    """A tokenizer, described as transformers' own files would describe it."""

    spec: str  # the text of tokenizer.json, which only the tokenizers library parses
    origin: str
    settings: Mapping[str, Any]  # as tokenizer_config.json
    settings_origin: str
    token_map: Mapping[str, Any]  # as special_tokens_map.json
    template: TemplateSource | None


class Checkpoint(Protocol):
    """Small, and sent to the worker. What its methods read is not kept. They raise StartupError."""

    @property
    def name(self) -> str:
        """Safe to show a client: never a whole path."""

    @property
    def config(self) -> ModelConfig: ...

    @property
    def defaults(self) -> GenerationDefaults: ...

    def tokenizer(self) -> TokenizerSource: ...

    def tensors(self) -> "dict[str, StoredTensor]":
        """By the names that the decoder asks for. Only the worker calls it, as it needs numpy."""
