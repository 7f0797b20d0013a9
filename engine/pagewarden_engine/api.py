"""All of the engine that the service may use, beside its errors."""

from pagewarden_engine.checkpoint.config import GenerationDefaults
from pagewarden_engine.checkpoint.interface import Checkpoint, TemplateSource, TokenizerSource
from pagewarden_engine.checkpoint.source import open_checkpoint
from pagewarden_engine.grammar import Grammars, Vocabulary
from pagewarden_engine.host.engine import Engine
from pagewarden_engine.host.policy import Policy
from pagewarden_engine.protocol.messages import Ready, Tokens, WorkerConfig
from pagewarden_engine.protocol.options import Closing, RequestSpec, SamplingOptions
from pagewarden_engine.protocol.rolling import Rolling
from pagewarden_engine.protocol.step import TokenLogprobs
from pagewarden_engine.scheduling.accounts import Terms
from pagewarden_engine.scheduling.request import Choice, Finish, Request

__all__ = [
    "Checkpoint",
    "Choice",
    "Closing",
    "Engine",
    "Finish",
    "GenerationDefaults",
    "Grammars",
    "Policy",
    "Ready",
    "Request",
    "RequestSpec",
    "Rolling",
    "SamplingOptions",
    "TemplateSource",
    "Terms",
    "TokenLogprobs",
    "TokenizerSource",
    "Tokens",
    "Vocabulary",
    "WorkerConfig",
    "open_checkpoint",
]
