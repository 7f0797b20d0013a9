"""The tokens that a GGUF file lists."""

from dataclasses import dataclass

from pagewarden_engine.checkpoint.fields import Fields, quote
from pagewarden_engine.checkpoint.gguf.header import read_list
from pagewarden_engine.errors import StartupError

PREFIX = "tokenizer.ggml."
NORMAL, UNKNOWN, CONTROL, USER_DEFINED, UNUSED, BYTE = range(1, 7)
ADDED = (UNKNOWN, CONTROL, USER_DEFINED)  # the kinds that are matched whole, before any merge

# A file has room for one id of each name, and many models end their text in more ways than that.
# llama.cpp knows those by their spelling too.
_END_KEYS = ("eos_token_id", "eot_token_id", "eom_token_id")
_END_SPELLINGS = {
    *("</s>", "<eos>", "<end_of_turn>", "<|end|>", "<|im_end|>", "<|endoftext|>"),
    *("<|end_of_text|>", "<|eot_id|>", "<|eom_id|>", "<turn|>", "<|tool_response>"),
}
_HARMONY_ENDS = {"<|return|>", "<|call|>"}  # with these, <|end|> only parts a reply's messages
_HTML_TAG = ("</s>", USER_DEFINED)  # as Gemma has it, beside <s> and </b>


@dataclass(frozen=True, slots=True)
class Tokens:
    fields: Fields
    spellings: list[str]
    kinds: list[int]

    def id_of(self, key: str) -> int | None:
        return self.fields.integer(key, 0, len(self.spellings) - 1)

    def added(self) -> list[int]:
        return [token for token, kind in enumerate(self.kinds) if kind in ADDED]

    def ids_by_spelling(self, end: int) -> dict[str, int]:
        """Of the tokens below an id, but for those that only pad the list."""
        used = [token for token in range(end) if self.kinds[token] != UNUSED]
        ids = dict(zip(map(self.spellings.__getitem__, used), used, strict=True))
        if len(ids) < len(used):
            first = next(token for token in used if ids[self.spellings[token]] != token)
            raise self.twice(self.spellings[first])
        return ids

    def merges(self) -> tuple[list[str], set[str]]:
        """Those that the file lists, and the spellings that they give."""
        merges = read_list(self.fields, "merges", str)
        return merges, {merge.replace(" ", "") for merge in merges}

    def check_merged(self, merged: set[str], vocabulary: dict[str, int]) -> None:
        if strays := merged.difference(vocabulary):  # The library would panic on a long one.
            problem = f"one gives {quote(min(strays))}, which is no token"
            raise self.fields.refusal("merges", problem)

    def twice(self, spelling: str) -> StartupError:
        return self.fields.refusal("tokens", f"has {quote(spelling)} twice")


def read_tokens(metadata: Fields) -> Tokens:
    fields = metadata.under(PREFIX)
    if not (spellings := read_list(fields, "tokens", str)):
        raise fields.refusal("tokens", "the model needs some")
    kinds = read_list(fields, "token_type", int, len(spellings))
    if not set(kinds) <= {NORMAL, UNUSED, BYTE, *ADDED}:
        raise fields.refusal("token_type", f"each must be from {NORMAL} to {BYTE}")
    if any(not spellings[token] for token, kind in enumerate(kinds) if kind in ADDED):
        raise fields.refusal("tokens", "a control token among them is empty")
    return Tokens(fields, spellings, kinds)


def read_end_ids(metadata: Fields) -> frozenset[int]:
    tokens = read_tokens(metadata)
    named = (token for token in map(tokens.id_of, _END_KEYS) if token is not None)
    added, ends = tokens.added(), _END_SPELLINGS
    if _HARMONY_ENDS.issubset(map(tokens.spellings.__getitem__, added)):
        ends = ends - {"<|end|>"} | _HARMONY_ENDS
    spelled = (
        token
        for token in added
        if (spelling := tokens.spellings[token]) in ends
        and (spelling, tokens.kinds[token]) != _HTML_TAG
    )
    return frozenset((*named, *spelled))
