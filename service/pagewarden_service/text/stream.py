"""Turns one choice's tokens into text that is safe to send, and finds its stop strings."""

from bisect import bisect_right
from collections.abc import Iterable, Sequence

from pagewarden_service.text.codec import TextCodec


class StopStrings:
    """A request's stop strings, none of them empty. Its choices share one instance."""

    __slots__ = ("_sorted", "first_chars")

    def __init__(self, strings: Iterable[str]) -> None:
        # An automaton for 64 KiB of stops would be slow to build. Sorting is all that this needs.
        self._sorted = sorted(set(strings))
        self.first_chars = frozenset(stop[0] for stop in self._sorted)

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


class TextStream:
    """Joined, its text is what a one-shot decode adds to the prompt's, up to the first stop."""

    __slots__ = ("_detokenizer", "_held", "_provisional", "_provisional_end", "_stops", "stopped")

    def __init__(self, codec: TextCodec, prompt_ids: Sequence[int], stops: StopStrings) -> None:
        self.stopped = False
        self._detokenizer = codec.detokenizer(prompt_ids)
        self._stops = stops
        self._held = ""  # Final text that could still become a stop.
        self._provisional: list[str] = []  # Follows _held, and is already searched.
        self._provisional_end = ""  # The end of those two that could still become a stop.

    def push(self, token_id: int, may_stop: bool = True) -> str:
        """Returns the text that is now safe to send.

        A stop string that this token completes counts only if `may_stop`.
        """
        first_chars = self._stops.first_chars
        if not first_chars:
            return self._detokenizer.push(token_id)
        if self.stopped:
            return ""
        text = self._detokenizer.push(token_id)
        if not text:
            provisional = self._detokenizer.provisional
            return self._search_provisional(provisional, may_stop) if provisional else ""
        if self._held or self._provisional or not first_chars.isdisjoint(text):
            return self._release(text, may_stop)
        return text

    def flush(self) -> str:
        """Returns what was held back, once the choice has ended. This too can set `stopped`."""
        if self.stopped:
            return ""
        text = self._release(self._detokenizer.flush(), may_stop=True)
        held, self._held = self._held, ""
        return text + held

    def _release(self, text: str, may_stop: bool) -> str:
        seen = len(self._held)
        if self._provisional:
            searched = "".join(self._provisional)
            self._provisional.clear()
            if text.startswith(searched):
                seen += len(searched)
        text = self._held + text
        if may_stop and (start := self._stops.find(text, seen)) is not None:
            self.stopped, self._held = True, ""
            return text[:start]
        self._held = self._stops.unfinished(text)
        return text[: len(text) - len(self._held)]

    def _search_provisional(self, text: str, may_stop: bool) -> str:
        """A stop here ends the choice, so no later token can change the text: it is final."""
        before = self._provisional_end if self._provisional else self._held
        window = before + text
        self._provisional.append(text)
        if may_stop and (start := self._stops.find(window, len(before))) is not None:
            self.stopped = True
            unsent = self._held + "".join(self._provisional)
            return unsent[: len(unsent) - len(window) + start]
        self._provisional_end = self._stops.unfinished(window)
        return ""
