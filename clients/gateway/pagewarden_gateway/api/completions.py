"""/v1/completions."""

from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Annotated, Any, Literal, TypeAlias

from pydantic import PlainValidator, TypeAdapter
from pydantic_core import to_json

from pagewarden import AsyncClient, FinishReason, GenerateResponse
from pagewarden.v1.inference_pb2 import ModelInfoResponse, TokenLogprobs, Usage
from pagewarden_gateway import errors, limits
from pagewarden_gateway.api.chat import ResponseFormat
from pagewarden_gateway.api.conversation import PlainFormat
from pagewarden_gateway.api.fields import TOKEN_IDS, Items, TokenIds, fault
from pagewarden_gateway.api.options import Keywords, Options
from pagewarden_gateway.api.reply import FINISH_REASONS, ChoicesReply
from pagewarden_gateway.field_names import FieldNames

_Prompt: TypeAlias = str | list[int]
_TEXTS: TypeAdapter[list[Any]] = TypeAdapter(Items[str], config={"strict": True})
_ID_LISTS: TypeAdapter[list[Any]] = TypeAdapter(Items[TokenIds], config={"strict": True})


def _prompts(value: Any) -> list[_Prompt]:
    if isinstance(value, str):
        return [value]
    if not (isinstance(value, list) and value):
        raise fault("must be a string, an array of token ids, or an array of either")
    if not isinstance(value[0], str | list):
        return [TOKEN_IDS.validate_python(value)]
    if len(value) > limits.MAX_PROMPTS:
        raise fault(f"must have at most {limits.MAX_PROMPTS} prompts")
    return (_TEXTS if isinstance(value[0], str) else _ID_LISTS).validate_python(value)


class CompletionBody(Options):
    prompt: Annotated[list[_Prompt], PlainValidator(_prompts)]
    max_tokens: int = 16
    n: int | None = None
    best_of: int | None = None
    echo: bool = False
    logprobs: int | None = None
    suffix: Literal[""] = ""
    response_format: ResponseFormat = PlainFormat(type="text")
    return_token_ids: bool = False

    @property
    def only_echoes(self) -> bool:
        return self.echo and self.max_tokens == 0

    def requests(self, names: FieldNames) -> list[Keywords]:
        names["constraint"] = "response_format"
        if self.best_of not in (None, self.n or 1):
            raise errors.invalid("best_of", "must equal n")
        shared = self.keywords(names, self.response_format.document) | {
            "max_tokens": 1 if self.only_echoes else self.max_tokens,  # the server's least
            "n": self.n,
            "logprobs": self.logprobs,
            "prompt_logprobs": self.echo and self.logprobs is not None,
        }
        if self.truncation == "auto":
            shared["truncation"] = "keep_end"
        if self.echo and shared["truncation"]:
            raise errors.invalid("truncation", "cannot be used with echo")
        if len(self.prompt) > 1 and len(to_json(shared)) * len(self.prompt) > limits.MAX_BODY_BYTES:
            raise errors.invalid("prompt", "has too many prompts to repeat such large options for")
        return [shared | {"prompt" if isinstance(p, str) else "prompt_ids": p} for p in self.prompt]


@dataclass(slots=True)
class _Echo:
    text: str
    ids: list[int]
    scores: list[TokenLogprobs] = field(default_factory=list)  # of all the ids but the first


class CompletionReply(ChoicesReply):
    id_prefix, whole_object, chunk_object = "cmpl-", "text_completion", "text_completion"

    def __init__(self, body: CompletionBody, model: ModelInfoResponse, names: FieldNames) -> None:
        super().__init__(body, model, names)
        self.requests = body.requests(names)
        self._body = body
        self._echoes: list[_Echo] = []
        self._echoed: set[int] = set()
        self._offsets: Counter[int] = Counter()  # of each choice's next token

    async def prepare(self, client: AsyncClient) -> None:
        is_scored = self._body.logprobs is not None
        for prompt in self._body.prompt if self._body.echo else ():
            if isinstance(prompt, str):
                self._echoes.append(
                    _Echo(prompt, await client.tokenize(prompt) if is_scored else [])
                )
            else:
                self._echoes.append(_Echo(await client.detokenize(prompt), prompt))
        if is_scored:
            await self.spellings.learn_ids(client, {echo.ids[0] for echo in self._echoes})

    def events(self, message: GenerateResponse) -> bytes:
        if message.prompt_logprobs:  # they come before any token, in messages of their own
            self._echoes[message.index // self.choices].scores += message.prompt_logprobs
            return b""
        return self.chunk(self.whole_choice(message))

    def whole_choice(self, message: GenerateResponse) -> dict[str, Any]:
        index, text, columns = message.index, "", None
        if self._echoes and index not in self._echoed:
            self._echoed.add(index)
            echo = self._echoes[index // self.choices]
            echo.scores += message.prompt_logprobs
            text, self._offsets[index] = echo.text, len(echo.text)
            columns = None if self._body.logprobs is None else self._echo_columns(echo)
        if self._body.only_echoes:
            reason = message.finish_reason and FinishReason.FINISH_REASON_LENGTH
            message = GenerateResponse(index=index, finish_reason=reason)
        if self._body.logprobs is not None:
            new = self._columns(message)
            columns = {name: columns[name] + new[name] for name in new} if columns else new
        choice = {"index": index, "text": text + message.text, "logprobs": columns}
        if self._body.return_token_ids:
            choice["token_ids"] = list(message.token_ids)
        return choice | {"finish_reason": FINISH_REASONS[message.finish_reason]}

    def usage(self, usage: Usage) -> dict[str, Any]:
        if self._body.only_echoes:
            usage.completion_tokens = 0
        return super().usage(usage)

    def _columns(self, message: GenerateResponse) -> dict[str, list[Any]]:
        offsets = []
        for token in message.token_ids:
            offsets.append(self._offsets[message.index])
            self._offsets[message.index] += _characters(self.spellings[token])
        return self.spellings.as_columns(message.logprobs) | {"text_offset": offsets}

    def _echo_columns(self, echo: _Echo) -> dict[str, list[Any]]:
        rest = self.spellings.as_columns(echo.scores)
        return {
            "tokens": [self.spellings.text(echo.ids[0]), *rest["tokens"]],
            "token_logprobs": [None, *rest["token_logprobs"]],
            "top_logprobs": [None, *rest["top_logprobs"]],
            "text_offset": list(_offsets_in(echo.text, (self.spellings[t] for t in echo.ids))),
        }


def _characters(data: bytes) -> int:
    """Those that begin in it."""
    return sum(byte & 0xC0 != 0x80 for byte in data)


def _offsets_in(text: str, spellings: Iterable[bytes]) -> Iterator[int]:
    """A tokenizer may add tokens, such as BOS, and a first space, which the text does not have."""
    data, position, offset = text.encode(), 0, 0
    for spelling in spellings:
        yield offset
        for form in (spelling, spelling.removeprefix(b" ")):
            if data.startswith(form, position):
                position, offset = position + len(form), offset + _characters(form)
                break
