"""Keeps a chat's control tokens apart from text that only spells them.

Escaping the messages cannot do that, since a template may trim, join or rewrite them into a
spelling afterwards. So the template's own control tokens are renamed instead, to aliases that no
caller can guess, and chats go through a twin tokenizer that knows them by those aliases alone.
The messages reach the template untouched, and the whole chat is still tokenized in one piece.
"""

import json
import re
import secrets
from collections.abc import Iterable
from typing import Any

from jinja2 import nodes
from tokenizers import Tokenizer

# A template may build a control token around a role, as in '<|' + role + '|>'. That works for
# these roles only: any other, such as "end", comes out as text.
_SPEAKERS = re.compile(
    "system|developer|user|human|assistant|model|tool|function|ipython|observation", re.IGNORECASE
)


class ControlAliases:
    """The secret names of one tokenizer's control tokens."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        # Digits and parentheses pass unchanged through JSON, format strings and changes of case.
        secret = f"{secrets.randbits(128):039d}"
        self._aliases = {
            token.content: f"({secret}{token_id})"
            for token_id, token in tokenizer.get_added_tokens_decoder().items()
            # Text has no other way to write a token of one character.
            if token.special and len(token.content) > 1
        }
        self._spellings = {alias: spelling for spelling, alias in self._aliases.items()}
        self._spelling_pattern = _any_of(self._aliases)
        self._alias_pattern = re.compile(rf"\({secret}\d*\)")

        # A seam marks the edge of a template's literal that could be part of a role's token.
        self._seam = f"({secret})"
        splits = {
            alias: (spelling[: role.start()], role[0], spelling[role.end() :])
            for spelling, alias in self._aliases.items()
            if (role := _SPEAKERS.search(spelling))
            and 0 < role.start() < role.end() < len(spelling)
        }
        self._before_role = tuple({before for before, _, _ in splits.values()})
        self._after_role = tuple({after for _, _, after in splits.values()})
        self._role_aliases = {self._seam.join(parts): alias for alias, parts in splits.items()}
        self._role_pattern = _any_of(self._role_aliases)

    def disguise(self, text: str) -> str:
        """Renames the control tokens in text that is the checkpoint's own."""
        return self._spelling_pattern.sub(lambda match: self._aliases[match[0]], text)

    def reveal(self, text: str) -> str:
        """Restores the real spellings, in text that a caller will see."""
        return self._alias_pattern.sub(lambda match: self._spellings.get(match[0], ""), text)

    def disguise_template(self, template: nodes.Template) -> None:
        for literal in template.find_all((nodes.Const, nodes.TemplateData)):
            if text := _text_of(literal):
                _set_text(literal, self.disguise(text))
        for joint in template.find_all((nodes.Add, nodes.Concat, nodes.Output)):
            for operand in joint.iter_child_nodes():
                if text := _text_of(operand):
                    head = self._seam if text.startswith(self._after_role) else ""
                    tail = self._seam if text.endswith(self._before_role) else ""
                    _set_text(operand, head + text + tail)

    def close_seams(self, rendered: str) -> str:
        """Turns what a disguised template wrote into input for the twin tokenizer."""
        joined = self._role_pattern.sub(lambda match: self._role_aliases[match[0]], rendered)
        return joined.replace(self._seam, "")

    def twin_of(self, tokenizer: Tokenizer) -> Tokenizer:
        """A tokenizer with the same ids, in which only an alias gives a control token."""
        spec = json.loads(tokenizer.to_str())
        for token in spec["added_tokens"]:
            if token["content"] in self._aliases:
                # An alias must match wherever it stands, or the model would read it as text.
                alias = self._aliases[token["content"]]
                token.update(content=alias, normalized=False, single_word=False)
        self._rename_in_model(spec["model"])
        twin: Tokenizer = Tokenizer.from_str(json.dumps(spec))
        return twin

    def _rename_in_model(self, model: dict[str, Any]) -> None:
        """Control tokens may be in the model's vocabulary too, where merges could reach them."""
        aliases = self._aliases
        if isinstance(model["vocab"], dict):
            model["vocab"] = {aliases.get(piece, piece): i for piece, i in model["vocab"].items()}
        else:
            model["vocab"] = [(aliases.get(piece, piece), score) for piece, score in model["vocab"]]
        if model.get("unk_token") in aliases:
            model["unk_token"] = aliases[model["unk_token"]]
        if "merges" in model:
            model["merges"] = [
                (left, right)
                for left, right in model["merges"]
                if aliases.keys().isdisjoint((left, right, left + right))
            ]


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
