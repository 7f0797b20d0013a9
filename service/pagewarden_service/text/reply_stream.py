"""Turns one choice's tokens into its reasoning, its text and its calls."""

from collections.abc import Sequence

from pagewarden_service.text.codec import TextCodec
from pagewarden_service.text.formats.layout import Layout
from pagewarden_service.text.formats.parser import ReplyParser
from pagewarden_service.text.formats.reader import News
from pagewarden_service.text.stream import StopSearch, StopStrings


class ReplyStream:
    """Like TextStream, for the answer's text. The other parts gather until they are taken."""

    def __init__(
        self, codec: TextCodec, prompt_ids: Sequence[int] | None, stops: StopStrings, layout: Layout
    ) -> None:
        self.reasoning_tokens = 0
        self.waiting_characters = 0
        self._detokenizer = codec.detokenizer(prompt_ids)
        self._signs = layout.formats.tokens.signs
        self._parser = ReplyParser(layout)
        self._search = StopSearch(stops)
        self._others = News()

    @property
    def stopped(self) -> bool:
        return self._search.stopped

    @property
    def calls(self) -> int:
        return self._parser.calls

    def push(self, token_id: int, may_stop: bool = True) -> str:
        sign, was_reasoning = self._signs.get(token_id), self._parser.is_reasoning
        text = self._detokenizer.flush() + sign if sign else self._detokenizer.push(token_id)
        news = self._parser.push(text)
        self.reasoning_tokens += was_reasoning and self._parser.is_reasoning
        return self._search.release(self._set_aside(news), may_stop)

    def flush(self) -> str:
        if self.stopped:
            return ""
        news = self._parser.push(self._detokenizer.flush(), is_last=True)
        return self._search.flush(self._set_aside(news))

    def take_others(self) -> News:
        others, self._others, self.waiting_characters = self._others, News(), 0
        return others

    def _set_aside(self, news: News) -> str:
        self._others.reasoning += news.reasoning
        self.waiting_characters += len(news.reasoning)
        for piece in news.calls:
            self.waiting_characters += len(piece.arguments)
            if self._others.calls and not piece.name:
                self._others.calls[-1].arguments += piece.arguments
            else:
                self._others.calls.append(piece)
        return news.text
