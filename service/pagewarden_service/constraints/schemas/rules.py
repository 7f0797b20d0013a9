"""A grammar under construction, from which rules that match nothing are dropped."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass, field

from pagewarden_service.constraints.schemas.terminals import Terminal, definitions


@dataclass(eq=False, slots=True)
class Rule:
    name: str
    key: Hashable
    options: list["Option"] = field(default_factory=list)
    live: bool = False  # whether any text matches it


Option = tuple[Rule | Terminal | str, ...]  # a string is Lark as it stands


class Rules:
    def __init__(self, name: str) -> None:
        """Its first rule has this name, and the others' names begin with it."""
        self._name = name
        self._by_key: dict[Hashable, Rule] = {}
        self._unwritten: list[tuple[Rule, Callable[[], Iterable[Option]]]] = []

    def rule(self, key: Hashable, options: Callable[[], Iterable[Option]]) -> Rule:
        """The one rule for this key. `options` is called later, so rules can refer in a circle."""
        if key not in self._by_key:
            self._by_key[key] = Rule(f"{self._name}_{len(self._by_key)}", key)
            self._unwritten.append((self._by_key[key], options))
        return self._by_key[key]

    def finish(self) -> None:
        while self._unwritten:
            rule, options = self._unwritten.pop()
            rule.options = list(dict.fromkeys(options()))

        # A model that entered a rule which matches nothing would be at a dead end.
        waiting: dict[Rule, list[tuple[Rule, set[Rule]]]] = defaultdict(list)
        proven = []
        for rule in self._by_key.values():
            for needs in map(set, map(rules_in, rule.options)):
                for need in needs:
                    waiting[need].append((rule, needs))
                if not needs:
                    proven.append(rule)
        while proven:
            (rule := proven.pop()).live = True
            for user, needs in waiting.pop(rule, ()):
                needs.remove(rule)
                if not needs:
                    proven.append(user)

    def lark(self, start: Rule) -> str:
        lines, terminals = [f"{self._name}: {start.name}"], []
        for rule in self._by_key.values():
            live = [option for option in rule.options if all(r.live for r in rules_in(option))]
            if live:
                lines.append(f"{rule.name}: {' | '.join(map(_spelled, live))}")
            terminals += [part for option in live for part in option if type(part) is Terminal]
        return "\n".join(lines + definitions(terminals))


def rules_in(option: Option) -> list[Rule]:
    return [part for part in option if type(part) is Rule]


def _spelled(option: Option) -> str:
    return " ".join(p if isinstance(p, str) else p.name for p in option).strip() or '""'
