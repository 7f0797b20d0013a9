"""A line of tokens and the pages that hold its keys and values."""

from array import array
from collections.abc import Iterable, Iterator
from hashlib import sha256
from typing import Self

from pagewarden_engine.protocol.cache import CacheSpec
from pagewarden_engine.protocol.step import int32s


class TokenSequence:
    __slots__ = (
        "_digests",
        "_root",
        "cache",
        "page_size",
        "pages",
        "planned",
        "takes_hits",
        "tokens",
    )

    def __init__(self, tokens: Iterable[int], cache_scope: bytes, cache: CacheSpec) -> None:
        self.tokens = array("i", tokens)
        self.pages = int32s()
        self.planned = 0  # tokens that are in the pages, or will be when the steps in flight return
        self.cache = cache
        self.page_size = cache.page_size
        self.takes_hits = True
        # The tag keeps a crafted scope from hashing to the digest of another scope's page.
        self._root = sha256(b"scope" + cache_scope).digest()
        self._digests: list[bytes] = []

    def digest(self, index: int) -> bytes:
        """Names full page `index` by the scope and every token up to the page's end."""
        while len(self._digests) <= index:
            start = len(self._digests) * self.page_size
            parent = self._digests[-1] if self._digests else self._root
            content = self.tokens[start : start + self.page_size].tobytes()
            self._digests.append(sha256(b"page:" + parent + content).digest())
        return self._digests[index]

    def wanted_digests(self) -> Iterator[bytes]:
        """The digests of the pages after its own that could come from the cache, in order.

        The last token's page is never one: that token must be computed for its logits, and a
        shared page must not be written.
        """
        end = (len(self.tokens) - 1) // self.page_size if self.takes_hits else 0
        return map(self.digest, range(len(self.pages), end))

    def extend_from_cache(self, hits: list[int]) -> None:
        self.pages.extend(hits)
        self.planned += len(hits) * self.page_size

    def branch(self) -> Self:
        """A copy that shares the full pages, and will compute the rest in pages of its own."""
        common = self.planned // self.page_size
        twin = type(self)(self.tokens, b"", self.cache)
        twin._root = self._root
        twin._digests = self._digests[:common]
        twin.extend_from_cache(self.pages[:common].tolist())
        return twin
