"""Turns one choice's tokens into response messages."""

import hashlib
import string
from array import array
from collections.abc import Iterator, Sequence
from functools import cached_property

from pagewarden.v1 import inference_pb2 as pb
from pagewarden_engine.api import Choice, Finish, Request, TokenLogprobs
from pagewarden_service.intake.preparation import Job
from pagewarden_service.text.codec import TextCodec
from pagewarden_service.text.reply_stream import ReplyStream
from pagewarden_service.text.stream import TextStream

# Together these keep a message far below limits.MAX_RESPONSE_BYTES, with any logprobs.
MAX_MESSAGE_TOKENS = 256
MAX_MESSAGE_CHARACTERS = 32_768
MAX_MESSAGE_SCORES = 1024

# Mistral's templates take no other kind of id.
_ID_CHARACTERS, _ID_LENGTH = string.ascii_letters + string.digits, 9

_FINISH_REASONS = {
    Finish.STOP: pb.FINISH_REASON_STOP,
    Finish.LENGTH: pb.FINISH_REASON_LENGTH,
    Finish.CANCELLED: pb.FINISH_REASON_CANCELLED,
}


class ChoiceStream:
    """Reads a choice at its own pace. The engine never waits for it."""

    def __init__(self, choice: Choice, job: Job, codec: TextCodec) -> None:
        self.choice = choice
        self.sent_tokens = 0
        self.was_cut_short = False  # the last message had no room for all that was waiting
        self.finish_reason = pb.FINISH_REASON_UNSPECIFIED
        self._job = job
        # Constrained text is exactly what its grammar matched, even a space at the very start.
        prompt_ids = None if job.spec.sampling.grammar else job.spec.prompts[0]
        self.reply = ReplyStream(codec, prompt_ids, job.stops, job.layout) if job.layout else None
        self._text = self.reply or TextStream(codec, prompt_ids, job.stops)

    @property
    def waiting_tokens(self) -> int:
        return len(self.choice.output) - self.sent_tokens

    @property
    def rolls(self) -> int:
        """Those before its last token that was sent. The engine may have gone further."""
        spec = self._job.spec
        return (
            spec.rolling.rolls(len(spec.prompts[0]) + self.sent_tokens - 1) if spec.rolling else 0
        )

    def take(self) -> pb.GenerateResponse | None:
        """All that is waiting, as one message. Tokens past a stop string are never taken."""
        choice, start = self.choice, self.sent_tokens
        if start == len(choice.output) and choice.finish is None:
            return None
        text = self._decode_waiting()
        end = self.sent_tokens
        self.was_cut_short = end < len(choice.output)
        if self._text.stopped or (choice.finish and end == len(choice.output)):
            text += self._text.flush()
            finish = Finish.STOP if self._text.stopped or not choice.finish else choice.finish
            self.finish_reason = _FINISH_REASONS[finish]
            if finish == Finish.STOP and self.reply and self.reply.calls:
                self.finish_reason = pb.FINISH_REASON_TOOL_CALLS

        token_ids = choice.output[start:end]
        response = pb.GenerateResponse(index=choice.index, text=text, token_ids=token_ids)
        if self.reply:
            self._add_other_parts(self.reply, response)
        if choice.logprobs:
            response.logprobs.extend(_entries(token_ids, choice.logprobs[: end - start]))
            del choice.logprobs[: end - start]  # they take many times the memory of their tokens
        if self.finish_reason:
            response.finish_reason = self.finish_reason
            response.usage.completion_tokens = end
            response.usage.truncated_tokens = self._job.truncated_tokens
            response.usage.rolls = self.rolls
            if self.finish_reason == pb.FINISH_REASON_LENGTH:
                response.length_limit = self._job.length_limit
        return response

    def _decode_waiting(self) -> str:
        sampling, text = self._job.spec.sampling, ""
        for token in self.choice.output[self.sent_tokens : self.sent_tokens + MAX_MESSAGE_TOKENS]:
            self.sent_tokens += 1
            if token not in sampling.stop_ids:
                text += self._text.push(token, self.sent_tokens >= sampling.min_tokens)
            others = self.reply.waiting_characters if self.reply else 0
            if self._text.stopped or len(text) + others > MAX_MESSAGE_CHARACTERS:
                break
        return text

    def _add_other_parts(self, reply: ReplyStream, response: pb.GenerateResponse) -> None:
        others = reply.take_others()
        response.reasoning = others.reasoning
        for piece in others.calls:
            call_id = self._call_id(piece.index) if piece.name else ""
            response.tool_calls.add(
                index=piece.index, id=call_id, name=piece.name, arguments=piece.arguments
            )
        if self.finish_reason:
            response.usage.reasoning_tokens = reply.reasoning_tokens

    def _call_id(self, index: int) -> str:
        """A replay gives the same. The prompt counts, since every turn may have one seed."""
        place = f"{self._job.spec.sampling.seed} {self.choice.index} {index}".encode()
        digest = hashlib.blake2b(self._prompt_digest + place, digest_size=_ID_LENGTH).digest()
        return "".join(_ID_CHARACTERS[byte % len(_ID_CHARACTERS)] for byte in digest)

    @cached_property
    def _prompt_digest(self) -> bytes:
        return hashlib.blake2b(array("i", self._job.spec.prompts[0])).digest()


def prompt_logprob_messages(request: Request) -> Iterator[pb.GenerateResponse]:
    targets, scores = request.spec.prompts[0][1:], request.prompt_logprobs
    for start in range(0, len(scores), MAX_MESSAGE_SCORES):
        part = slice(start, start + MAX_MESSAGE_SCORES)
        yield pb.GenerateResponse(prompt_logprobs=_entries(targets[part], scores[part]))


def _entries(token_ids: Sequence[int], found: Sequence[TokenLogprobs]) -> list[pb.TokenLogprobs]:
    entries = []
    for token_id, (logprob, top_ids, top_logprobs) in zip(token_ids, found, strict=True):
        entries.append(entry := pb.TokenLogprobs(token_id=token_id, logprob=logprob))
        for top_id, top_logprob in zip(top_ids, top_logprobs, strict=True):
            entry.top.add(token_id=top_id, logprob=top_logprob)
    return entries
