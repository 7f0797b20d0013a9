"""A stand-in worker that records what each slot of each page holds.

A slot holds a hash of every token up to its own, as real keys and values depend on them all. So a
sequence that reads a page written for other tokens is caught, and draws a wrong token too.
"""

from array import array

from pagewarden_engine.protocol.step import NO_SPAN, StepResult, TokenLogprobs, pending_token

VOCABULARY = 3  # small, so that drafts are found and are often right
SLOW = "a grammar that is known to be slow"
_START = 0


class PoisonedStepError(Exception):
    pass


def _state(tokens):
    state = _START
    for token in tokens:
        state = hash((state, token))
    return state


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


class StandInWorker:
    def __init__(self, page_size):
        self._page_size = page_size
        self._slots = {}  # (page, offset): (the state before its token, the state after)
        self._last_tokens = []
        self.open_requests = {}
        self._steps = 0
        self._late = []

    def tables(self, plan):
        """Each span's start, end and page table."""
        spans, offset = plan.spans, 0
        for start, length in zip(spans.starts, spans.lengths, strict=True):
            count = -(-(start + length) // self._page_size)
            yield start, start + length, spans.pages[offset : offset + count]
            offset += count
        assert offset == len(spans.pages)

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
        tokens = (t if t >= 0 else self._last_tokens[pending_token(t)] for t in plan.spans.tokens)
        states = [self._compute(tokens, *span) for span in self.tables(plan)]
        assert next(tokens, None) is None

        result, draws = StepResult(array("i")), plan.draws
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

    def _compute(self, tokens, start, end, table):
        """Returns the state after each of the span's tokens."""
        state, states = _START, []
        for position in range(end):
            index, offset = divmod(position, self._page_size)
            slot = table[index], offset
            if position >= start:
                self._slots[slot] = state, hash((state, next(tokens)))
            assert slot in self._slots, "a sequence reads a slot that was never written"
            before, after = self._slots[slot]
            assert before == state, "a sequence reads a page written for other tokens"
            states.append(state := after)
        return states[start:]
