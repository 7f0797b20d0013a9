"""Plans the work of a draft model, whose keys are in the same pages as its target's.

It reads a sequence only when that is about to be guessed at, so drafts that are not made cost
nothing. It may so write its own part of a published page, which no output depends on.
"""

from array import array

from pagewarden_engine.protocol.step import Drafting, Plan
from pagewarden_engine.scheduling.config import SchedulerConfig
from pagewarden_engine.scheduling.draft_length import DraftLength
from pagewarden_engine.scheduling.ledger import Ledger
from pagewarden_engine.scheduling.sequence import TokenSequence

_USUAL_LAG = 2  # the last guess, and the token after it
_LAG_PER_TOKEN_LEFT = 16  # to read more would cost more than guessing the rest of an answer saves


class ModelDrafts:
    """Only one step is ever in flight while drafting, so it keeps that step's notes itself."""

    def __init__(self, config: SchedulerConfig, ledger: Ledger) -> None:
        self._config = config
        self._ledger = ledger
        self._lengths = DraftLength(config.speculate)

    def begin(self, streams: int) -> None:
        self._streams, self._length = streams, self._lengths.choose(streams)
        self._room = self._config.step_tokens
        self._read_from: dict[TokenSequence, int] = {}
        self._is_typical = True  # so its time says what drafts of this length cost

    def plan(self, plan: Plan, sequence: TokenSequence, most: int, left: int) -> "array[int]":
        """Returns a blank for each token that the worker will guess, in the plan's next spans."""
        count, end = min(most, self._length), len(sequence.tokens)
        if not (count and self._room):
            return array("i")
        self._skip_what_others_drafted(sequence)
        if end - sequence.drafted > _LAG_PER_TOKEN_LEFT * left:
            return array("i")
        start = self._read_from[sequence] = sequence.drafted
        tokens = sequence.tokens[start : start + self._room]
        self._room -= len(tokens)
        self._is_typical &= count == self._length and end - start <= _USUAL_LAG
        count *= start + len(tokens) == end
        sequence.drafted += len(tokens) + max(count - 1, 0)

        drafting = plan.drafting = plan.drafting or Drafting()
        drafting.spans.add(start, tokens, sequence.pages_up_to(start + len(tokens)))
        drafting.counts.append(count)
        drafting.first_spans.append(len(plan.spans.starts))
        return array("i", [0]) * count

    def conclude(self, seconds: float | None, right: int, wrong: int) -> None:
        """`seconds` is None if the step did more than decode. Each draft has one wrong at most."""
        for sequence, start in self._read_from.items():
            sequence.drafted = min(sequence.drafted, len(sequence.tokens) - 1)
            for entry in range(start // sequence.page_size, sequence.drafted // sequence.page_size):
                self._ledger.drafted.update(sequence.lasting_pages(entry))
        self._lengths.observe_guesses(right, wrong)
        if seconds is not None and self._is_typical and (self._read_from or not self._length):
            self._lengths.observe_time(self._streams, self._length, seconds)

    def _skip_what_others_drafted(self, sequence: TokenSequence) -> None:
        size = sequence.page_size
        for entry in range(sequence.drafted // size, (len(sequence.tokens) - 1) // size):
            if not self._ledger.drafted.issuperset(sequence.lasting_pages(entry)):
                return
            sequence.drafted = (entry + 1) * size
