"""A stand-in worker that records what each slot of each page holds.

A slot holds a hash of every token up to its own, as real keys and values depend on them all. So a
sequence that reads a page written for other tokens is caught, and draws a wrong token too. A
recurrent state is such a hash in every slot of its pages.
"""

from array import array
from functools import reduce
from itertools import accumulate, pairwise
from typing import NamedTuple

from pagewarden_engine.protocol.step import NO_SPAN, StepResult, TokenLogprobs, pending_token

VOCABULARY = 3  # small, so that drafts are found and are often right
SLOW = "a grammar that is known to be slow"
_START = 0


class PoisonedStepError(Exception):
    pass


def _after(state, token):
    return hash((state, token))


def _state(tokens):
    return reduce(_after, tokens, _START)


def _draw(states, sampling, choice, position):
    return hash((*states, sampling.seed, choice, position)) % VOCABULARY


def expected_output(spec, choice):
    """What a choice says, worked out with no pages at all."""
    seen, output = [list(prompt) for prompt in spec.prompts], []
    while len(output) < spec.budget and not (output and output[-1] in spec.sampling.stop_ids):
        for tokens in seen:
            if spec.rolling and len(tokens) == spec.rolling.window:
                rest = tokens[spec.rolling.keep :]
                tokens[spec.rolling.keep :] = rest[-(len(rest) // 2) :]
        output.append(_draw(map(_state, seen), spec.sampling, choice, len(output)))
        seen = [[*tokens, output[-1]] for tokens in seen]
    return output


def expected_scores(prompt):
    return [TokenLogprobs(_state(prompt[:end]), [], []) for end in range(2, len(prompt) + 1)]


class Span(NamedTuple):
    start: int
    end: int
    tables: list  # each a list of pages
    state_read: list
    state_written: list

    def slots(self, cache, table, positions):
        return [
            (self.tables[table][at // cache.page_size], at % cache.page_size) for at in positions
        ]

    def seen(self, cache, table):
        """The positions before its own that a table's layers read."""
        window = cache.layout.windows[table]
        return range(max(self.start + 1 - window, 0) if window else 0, self.start)


def spans_in(spans, cache):
    offset, width, size = 0, cache.tables, cache.state_pages
    for index, (start, length) in enumerate(zip(spans.starts, spans.lengths, strict=True)):
        count = -(-(start + length) // cache.page_size) * width
        tables = [spans.pages[offset + table : offset + count : width] for table in range(width)]
        states = spans.states[2 * size * index : 2 * size * (index + 1)]
        yield Span(start, start + length, tables, states[:size] if start else [], states[size:])
        offset += count
    assert offset == len(spans.pages)


class StandInWorker:
    def __init__(self, cache):
        self._cache = cache
        self._slots = {}  # (page, offset): (whose it is, the state before its token, and after)
        self._draft_slots = {}  # (page, offset): the state after its token
        self._last_tokens = []
        self.open_requests = {}
        self._steps = 0
        self._late = []

    def receive(self, plan):
        for key in plan.closed:
            self.open_requests.pop(key, None)
        for opening in plan.opened:
            assert opening.key not in self.open_requests
            self.open_requests[opening.key] = opening.sampling

    def run(self, plan, poisons):
        """`poisons` maps a request's key to "raise" or "nan", which strikes its second token."""
        self.receive(plan)
        opened = [opening.key for opening in plan.opened]
        result, draws = StepResult(array("i")), plan.draws
        spans = list(spans_in(plan.spans, self._cache))
        guesses = self._guess(plan, spans) if plan.drafting else {}
        result.guesses = list(guesses.values())
        tokens = (t if t >= 0 else self._last_tokens[pending_token(t)] for t in plan.spans.tokens)
        states = []
        for index, span in enumerate(spans):
            own = [next(tokens) for _ in range(span.start, span.end)]
            states.append(self._compute([guesses[index]] if index in guesses else own, span))
        assert next(tokens, None) is None

        for span, targets, rows_after, _ in plan.scorings:
            rows = states[span][: len(states[span]) - rows_after][-len(targets) :]
            scores = map(hash, zip(rows, targets, strict=True))
            result.scores.append([TokenLogprobs(score, [], []) for score in scores])
        for draw, key in enumerate(draws.requests):
            spans = [s for s in (draws.spans[draw], draws.negative_spans[draw]) if s != NO_SPAN]
            choice, position = draws.choices[draw], draws.positions[draw]
            if position == 1 and poisons.get(key) == "raise":
                raise PoisonedStepError
            if position == 1 and poisons.get(key) == "nan":
                result.broken.append(draw)
            sampling = self.open_requests[key]
            assert key not in self._late or sampling.grammar != SLOW, "a step waits for a grammar"
            result.tokens.append(_draw([states[s][-1] for s in spans], sampling, choice, position))
        self._last_tokens = result.tokens
        self._steps += 1
        grammars = {key: each.grammar for key, each in self.open_requests.items() if each.grammar}
        working = [key for key in grammars if key in {*draws.requests, *self._late, *opened}]
        result.late_grammars = self._late = [k for k in working if hash((k, self._steps)) % 3 == 0]
        result.slow_grammars = [key for key, grammar in grammars.items() if grammar == SLOW]
        return result

    def _compute(self, tokens, span):
        """Returns the state after each of the span's tokens."""
        cache = self._cache
        found = {self._read_table(span, table) for table in range(cache.tables)}
        found |= {self._read_state(span)} if span.state_read else set()
        assert len(found) <= 1, "a sequence reads pages written for other tokens"
        states = list(accumulate(tokens, _after, initial=found.pop() if found else _START))
        for table in range(cache.tables):
            slots = span.slots(cache, table, range(span.start, span.end))
            for slot, pair in zip(slots, pairwise(states), strict=True):
                self._slots[slot] = (table, *pair)
        for part, page in enumerate(span.state_written):
            for offset in range(cache.page_size):
                self._slots[page, offset] = ("state", part, span.end), None, states[-1]
        return states[1:]

    def _read_table(self, span, table):
        seen = span.seen(self._cache, table)
        state = None if seen.start else _START
        for slot in span.slots(self._cache, table, seen):
            assert slot in self._slots, "a sequence reads a slot that was never written"
            owner, before, after = self._slots[slot]
            assert owner == table, "a sequence reads a page of another table"
            assert state in (None, before), "a sequence reads a page written for other tokens"
            state = after
        return state

    def _read_state(self, span):
        found = set()
        for part, page in enumerate(span.state_read):
            for offset in range(self._cache.page_size):
                owner, _, state = self._slots.get((page, offset), (None,) * 3)
                assert owner == ("state", part, span.start), "a sequence reads no state of its own"
                found.add(state)
        assert len(found) == 1, "a state is made of several sequences' pages"
        return found.pop()

    def _guess(self, plan, spans):
        """The draft model: its guesses by span. Its keys are in the first table's pages."""
        drafting, guesses = plan.drafting, {}
        tokens = iter(drafting.spans.tokens)
        reads = spans_in(drafting.spans, self._cache)
        for read, count, first in zip(reads, drafting.counts, drafting.first_spans, strict=True):
            state = _START
            for slot in read.slots(self._cache, 0, range(read.start)):
                state = self._draft_slots.get(slot)
                assert state == self._slots[slot][2], "a draft reads keys that it has not written"
            for slot in read.slots(self._cache, 0, range(read.start, read.end)):
                state = self._draft_slots[slot] = _after(state, next(tokens))
            for index in range(first, first + count):
                guesses[index] = state % VOCABULARY
                if index + 1 < first + count:
                    [slot] = spans[index].slots(self._cache, 0, [spans[index].start])
                    state = self._draft_slots[slot] = _after(state, guesses[index])
        return guesses
