"""What the engine is asked to generate. Everything here has already been validated."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from pagewarden_engine.protocol.rolling import Rolling


class Closing(NamedTuple):
    """Bounds a part of a grammar, which begins where the grammar first allows its closing token."""

    token: int
    after: int  # tokens of that part. The closing token then comes as soon as the grammar allows.
    lead: int | None = None  # the last of those, and one that the grammar allows throughout


@dataclass(frozen=True, slots=True)
class SamplingOptions:
    """How a request's tokens are chosen. The defaults are neutral."""

    seed: int = 0  # 64 bits
    temperature: float = 1.0  # 0 is greedy
    top_k: int = 0  # 0 is off
    top_p: float = 1.0
    min_p: float = 0.0
    repetition_penalty: float = 1.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    logit_bias: Mapping[int, float] = field(default_factory=dict)
    guidance_scale: float = 1.0  # used only with a negative prompt
    stop_ids: frozenset[int] = frozenset()
    min_tokens: int = 0  # none of a choice's first min_tokens is in stop_ids
    logprobs: int | None = None  # how many alternatives to report
    grammar: str | None = None  # for llguidance, and known to compile
    closing: Closing | None = None  # needs a grammar

    @property
    def depends_on_output(self) -> bool:
        """Whether the sampler must have seen a choice's every token before it draws the next."""
        return self.has_penalties or self.grammar is not None

    @property
    def has_penalties(self) -> bool:
        return bool(self.repetition_penalty != 1 or self.presence_penalty or self.frequency_penalty)


@dataclass(frozen=True, slots=True)
class RequestSpec:
    """One request, as the scheduler takes it."""

    prompts: tuple[Sequence[int], ...]  # the prompt, then the negative prompt if there is one
    budget: int  # the most tokens that one choice may generate
    choices: int = 1
    uncut_lengths: tuple[int, ...] = ()  # of the prompts, before any truncation
    sampling: SamplingOptions = SamplingOptions()
    tenant: str = ""  # it has no space in it
    cache_salt: str = ""
    adapter: int = 0  # its place among the server's, from 1. 0 is the base model.
    max_queue_time: float = 0.0  # seconds
    prompt_logprobs: bool = False
    priority: int = 0
    name: str = ""  # for the log
    has_stop_strings: bool = False  # so its caller may stop a choice before the budget
    rolling: Rolling | None = None
    # With these, nothing is drawn: each choice's output is given, and gets its log-probabilities.
    continuations: tuple[Sequence[int], ...] = ()

    @property
    def cache_scope(self) -> bytes:
        """Requests share pages only within one scope."""
        return f"{self.tenant} {self.adapter} {self.cache_salt}".encode()

    @property
    def sequences(self) -> int:
        return self.choices * len(self.prompts)

    @property
    def may_roll(self) -> bool:
        longest = max(map(len, self.prompts)) + self.budget
        return self.rolling is not None and longest > self.rolling.window
