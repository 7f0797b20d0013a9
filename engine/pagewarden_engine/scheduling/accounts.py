"""What a tenant is allowed, and what it has had."""

from dataclasses import dataclass

from pagewarden_engine.scheduling.ledger import Owner


@dataclass(frozen=True, slots=True)
class Terms:
    """Fields mean what those of the tenants file do."""

    weight: float = 1.0
    max_share: float = 1.0
    max_queue: int | None = None
    max_priority: int = 0
    max_running: int | None = None

    def max_pages(self, total: int) -> int:
        return max(int(round(self.max_share * total, 6)), 1)  # 0.29 * 100 falls short of 29


@dataclass(slots=True, eq=False)
class Account(Owner):
    terms: Terms = Terms()
    served: float = 0.0  # tokens charged to it, over its weight. Only differences mean anything.
    retries_due_at: float = 0.0  # when the last of its refused callers was told to come back
    running: int = 0  # requests
    sequences: int = 0
    prompt_tokens: int = 0
    completion_tokens: int = 0

    def charge(self, tokens: float) -> None:
        self.served += tokens / self.terms.weight
