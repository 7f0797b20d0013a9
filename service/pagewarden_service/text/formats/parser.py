"""Parts one choice's output into reasoning, text and calls, as it comes."""

from pagewarden_service.text.formats.layout import Layout
from pagewarden_service.text.formats.model_formats import Stage
from pagewarden_service.text.formats.reader import News, Reader, Reading, discard


class ReplyParser:
    """However the output is cut into pieces, the parts add up to the same."""

    def __init__(self, layout: Layout) -> None:
        self.is_reasoning = False
        self._layout, self._tokens = layout, layout.formats.tokens
        self._reader = Reader()
        # Line breaks beside a marker are its layout, so they wait to see what follows them.
        self._breaks = ""
        self._is_after_marker = False
        self._parsing = self._parse()
        next(self._parsing)

    @property
    def calls(self) -> int:
        return self._reader.calls

    def push(self, text: str, *, is_last: bool = False) -> News:
        """Takes text in which each marker is as MarkerTokens.read gives it."""
        reader = self._reader
        reader.unread += text
        reader.has_ended = is_last
        next(self._parsing)
        if is_last and not (self.is_reasoning or self._is_after_marker):
            reader.news.text += self._breaks
        news, reader.news = reader.news, News()
        return news

    def _parse(self) -> Reading[None]:
        reader, layout, read = self._reader, self._layout, self._tokens.read
        if layout.reasoning:
            yield from self._read_reasoning()
        tools, openings = layout.formats.tools, []
        if tools and layout.may_call:
            openings = [read(*phrase) for phrase in tools.openings(layout.calling.allowed)]
            if opening := (yield from reader.take(*openings)):
                yield from self._read_calls(opening)
        if layout.answer_header:
            yield from reader.until(read(layout.answer_header[-1]))
        # With a constraint there are calls or a text, and never both.
        later = (
            openings if tools and tools.opener and (self.calls or not layout.is_constrained) else []
        )
        sink = discard if layout.calling.required else self._add_text
        while True:
            yield from self._read_calls((yield from reader.until(*later, sink=sink, is_text=True)))

    def _read_reasoning(self) -> Reading[None]:
        reader, reasoning, read = self._reader, self._layout.reasoning, self._tokens.read
        assert reasoning
        opening = read(*reasoning.opening)
        if self._layout.stage == Stage.START and not (
            yield from reader.take(opening, f"\n{opening}")
        ):
            return
        self.is_reasoning = self._is_after_marker = True
        yield from reader.until(read(reasoning.closer), sink=self._add_reasoning)
        self.is_reasoning, self._is_after_marker, self._breaks = False, False, ""
        if gap := read(*reasoning.gap):
            yield from reader.take(gap, gap[0])  # a model that no grammar holds may write less

    def _read_calls(self, opening: str) -> Reading[None]:
        assert self._layout.formats.tools
        self._is_after_marker, self._breaks = True, ""
        yield from self._layout.formats.tools.read_calls(
            self._reader, opening, self._layout.json_starts
        )

    def _add_reasoning(self, text: str) -> None:
        self._reader.news.reasoning += self._settled(
            text.lstrip("\n") if self._is_after_marker else text
        )

    def _add_text(self, text: str) -> None:
        self._reader.news.text += (
            self._settled(text) if self._layout.may_call else self._tokens.reveal(text)
        )

    def _settled(self, text: str) -> str:
        """All that has come, but for the line breaks at its end."""
        if not (body := text.rstrip("\n")):
            self._breaks += text
            return ""
        settled, self._breaks = self._breaks + body, text[len(body) :]
        self._is_after_marker = False
        return self._tokens.reveal(settled)
