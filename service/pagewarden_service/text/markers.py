"""Keeps the markers that a chat template writes apart from text that only spells them.

Escaping the messages cannot do that, since a template may trim, join or rewrite them into a
spelling afterwards. So the template's own markers are renamed instead, to aliases that no caller
can guess, and ChatTokenizer knows them by those aliases alone.
"""

import re
import secrets
from collections.abc import Collection, Iterable, Iterator
from typing import Any

from jinja2 import nodes

# The methods and filters that look for their first argument in a string.
SEARCHES = frozenset(
    {"count", "endswith", "find", "index", "partition", "replace", "split", "startswith", "strip"}
    | {"lstrip", "removeprefix", "removesuffix", "rfind", "rindex", "rpartition", "rsplit"}
    | {"rstrip"}
)

# A template may build a marker around a role, as in '<|' + role + '|>'. That works for these
# roles only: any other, such as "end", comes out as text.
_AROUND_SPEAKER = re.compile(
    "(.+?)(system|developer|user|human|assistant|model|tool|function|ipython|observation)(.+)",
    re.IGNORECASE | re.DOTALL,
)
_FORMAT_FIELD = re.compile(r"(\{\w*\}|%s)")


class Markers:
    """The tokens that one template writes, and their secret names."""

    def __init__(
        self, template: nodes.Template, variables: Iterable[str], candidates: Collection[str]
    ) -> None:
        """Finds which of the candidates the template or its variables spell, and renames them."""
        # Digits and parentheses pass unchanged through JSON, format strings and changes of case.
        secret = f"{secrets.randbits(128):039d}"
        self._seam = f"({secret})"  # where a literal meets what may be a role

        written = {*variables, *map(_text_of, _written_literals(template))}
        pieces = [piece for text in written for piece in _FORMAT_FIELD.split(text)]
        built = {
            spelling: parts
            for spelling in candidates
            if (parts := _AROUND_SPEAKER.fullmatch(spelling))
            and any(piece.endswith(parts[1]) for piece in pieces)
            and any(piece.startswith(parts[3]) for piece in pieces)
        }
        frames = {(parts[1], parts[3]) for parts in built.values()}
        all_written = "\0".join(written)

        def a_role_could_build(spelling: str) -> bool:
            return any(
                spelling.startswith(before)
                and spelling.endswith(after)
                and spelling[len(before) : -len(after)] not in written  # not the template's own
                for before, after in frames
            )

        spellings = [
            s for s in candidates if s in all_written or s in built or a_role_could_build(s)
        ]

        self.aliases = {spelling: f"({secret}{rank})" for rank, spelling in enumerate(spellings)}
        self._spellings = {alias: spelling for spelling, alias in self.aliases.items()}
        self._spelling_pattern = _any_of(spellings)
        self._alias_pattern = re.compile(rf"\({secret}\d*\)")
        self._before_role = tuple(parts[1] for parts in built.values())
        self._after_role = tuple(parts[3] for parts in built.values())
        self._built = {self._seam.join(p.groups()): self.aliases[s] for s, p in built.items()}
        self._built_pattern = _any_of(self._built)

        for literal in template.find_all((nodes.Const, nodes.TemplateData)):
            if text := _text_of(literal):
                _set_text(literal, self.disguise(text))
        for node in _written_literals(template):
            _set_text(node, self._open_seams(_text_of(node)))

    def disguise(self, text: str) -> str:
        """Renames the markers in text that is the checkpoint's own."""
        return self._spelling_pattern.sub(lambda match: self.aliases[match[0]], text)

    def reveal(self, value: Any) -> Any:
        """Restores the real spellings in a string, or in a list or tuple of them."""
        if isinstance(value, str):
            return self._alias_pattern.sub(lambda match: self._spellings.get(match[0], ""), value)
        return type(value)(map(self.reveal, value)) if type(value) in (list, tuple) else value

    def as_found_in(self, text: str, sought: Any) -> Any:
        """A template looks for a marker in its own text, or else for the spelling in a message."""
        if isinstance(sought, tuple):
            return tuple(self.as_found_in(text, each) for each in sought)
        return sought if isinstance(sought, str) and sought in text else self.reveal(sought)

    def close_seams(self, rendered: str) -> str:
        """Turns what the template wrote into input for ChatTokenizer."""
        joined = self._built_pattern.sub(lambda match: self._built[match[0]], rendered)
        return joined.replace(self._seam, "")

    def _open_seams(self, literal: str) -> str:
        return "".join(
            self._seam * piece.startswith(self._after_role)
            + piece
            + self._seam * piece.endswith(self._before_role)
            for piece in _FORMAT_FIELD.split(literal)
        )


def _written_literals(node: nodes.Node) -> Iterator[nodes.Node]:
    """The strings in a template, but for those that it only compares or searches for."""
    if _text_of(node):
        yield node
    sought = None
    match node:
        case nodes.Compare() | nodes.Test():
            return
        case nodes.Call(node=nodes.Getattr(attr=name)) | nodes.Filter(name=name):
            sought = node.args[0] if name in SEARCHES and node.args else None
    for child in node.iter_child_nodes():
        if child is not sought:
            yield from _written_literals(child)


def _any_of(strings: Iterable[str]) -> re.Pattern[str]:
    """Matches as the tokenizer does: leftmost, then longest."""
    longest_first = sorted(strings, key=len, reverse=True)
    return re.compile("|".join(map(re.escape, longest_first)) or "(?!)")


def _text_of(node: nodes.Node) -> str:
    if isinstance(node, nodes.TemplateData):
        return node.data
    return node.value if isinstance(node, nodes.Const) and isinstance(node.value, str) else ""


def _set_text(literal: nodes.Node, text: str) -> None:
    setattr(literal, literal.fields[0], text)
