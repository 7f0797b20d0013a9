"""Turns one choice's tokens into text that is safe to send, and finds its stop strings."""

from bisect import bisect_right
from collections.abc import Iterable, Sequence

from pagewarden_service.text.codec import TextCodec

_HIDDEN = "\ud800"  # half a surrogate pair, which decoded text never holds


class StopStrings:
    """A request's stop strings, none of them empty. Its choices share one instance."""

    __slots__ = ("_sorted", "first_chars")

    def __init__(self, strings: Iterable[str]) -> None:
        # An automaton for 64 KiB of stops would be slow to build. Sorting is all that this needs.
        self._sorted = sorted(set(strings))
        self.first_chars = frozenset(stop[0] for stop in self._sorted)

    def mention(self, spelling: str) -> bool:
        return any(spelling in stop for stop in self._sorted)

    def find(self, text: str, seen: int) -> int | None:
        """Where the earliest stop starts, of those that end past the first `seen` characters."""
        starts = [
            start
            for stop in self._sorted
            if stop in text and (start := text.find(stop, max(0, seen - len(stop) + 1))) >= 0
        ]
        return min(starts) if starts else None

    def unfinished(self, text: str) -> str:
        """The longest end of the text that more text could turn into a stop.

        Callers drop what comes before it, so each character is passed over only once.
        """
        stops = self._sorted
        for start, char in enumerate(text):
            if char in self.first_chars:
                end = text[start:]
                # The strings that extend `end` sort directly after it.
                after = bisect_right(stops, end)
                if after < len(stops) and stops[after].startswith(end):
                    return end
        return ""


class StopSearch:
    """Holds back the end of a text while it could become a stop string."""

    __slots__ = ("_shown", "_stops", "held", "stopped")

    def __init__(self, stops: StopStrings) -> None:
        self.stopped = False
        self.held = ""
        self._stops = stops
        self._shown = ""  # the same, with _HIDDEN for each character of a control token

    def release(self, text: str, may_stop: bool, control_token: str = "") -> str:
        """Returns the text that is now safe to send."""
        searched = self.held + text + control_token
        shown = self._shown + text + _HIDDEN * len(control_token)
        if may_stop and (end := self._stops.find(searched, len(self.held))) is not None:
            self.stopped, self.held, self._shown = True, "", ""
        else:
            self.held = self._stops.unfinished(searched)
            end = len(searched) - len(self.held)
            self._shown = shown[end:]
        return shown[:end].replace(_HIDDEN, "")

    def flush(self, last_text: str) -> str:
        text = self.release(last_text, may_stop=True)
        shown, self.held, self._shown = self._shown, "", ""
        return text + shown.replace(_HIDDEN, "")


class TextStream:
    """Joined, its text is what a one-shot decode adds to the prompt's, up to the first stop.

    A control token has no text, but a stop that spells it in full can match it.
    """

    __slots__ = ("_control_tokens", "_detokenizer", "_search", "_stops")

    def __init__(
        self, codec: TextCodec, prompt_ids: Sequence[int] | None, stops: StopStrings
    ) -> None:
        self._detokenizer = codec.detokenizer(prompt_ids)
        self._control_tokens = codec.control_tokens
        self._stops = stops
        self._search = StopSearch(stops)

    @property
    def stopped(self) -> bool:
        return self._search.stopped

    def push(self, token_id: int, may_stop: bool = True) -> str:
        """Returns the text that is now safe to send.

        A stop string that this token completes counts only if `may_stop`.
        """
        first_chars = self._stops.first_chars
        if not first_chars:
            return self._detokenizer.push(token_id)
        if self.stopped:
            return ""
        if (spelling := self._control_tokens.get(token_id)) and self._stops.mention(spelling):
            return self._search.release(self._detokenizer.flush(), may_stop, spelling)
        text = self._detokenizer.push(token_id)
        if self._search.held or not first_chars.isdisjoint(text):
            return self._search.release(text, may_stop)
        return text

    def flush(self) -> str:
        """Returns what was held back, once the choice has ended. This too can set `stopped`."""
        return "" if self.stopped else self._search.flush(self._detokenizer.flush())
