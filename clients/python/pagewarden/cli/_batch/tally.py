"""Counts what the output holds, and sums it up."""

from collections import Counter
from dataclasses import dataclass, field
from typing import Any

from pagewarden.cli._batch.records import Record
from pagewarden.cli._output import one_line


@dataclass
class Tally:
    total: int  # the input's requests
    answered: int = 0
    resumed: int = 0  # records that earlier runs on this output made
    reused: int = 0  # answers that this run copied
    generated_tokens: int = 0  # for this run's answers
    failures: Counter[str] = field(default_factory=Counter)  # by reason
    _first_failures: dict[str, tuple[int, str]] = field(default_factory=dict)  # line and message

    @property
    def failed(self) -> int:
        return self.failures.total()

    @property
    def done(self) -> int:
        return self.answered + self.failed

    def count(self, record: Record) -> None:
        if record.error is None:
            self.answered += 1
            return
        reason, example = record.error["reason"], (record.line, record.error["message"])
        self.failures[reason] += 1
        self._first_failures[reason] = min(example, self._first_failures.get(reason, example))

    def as_dict(self) -> dict[str, Any]:
        return {
            "total": self.total,
            "answered": self.answered,
            "failed": self.failed,
            "left": self.total - self.done,
            "resumed": self.resumed,
            "reused": self.reused,
            "generated_tokens": self.generated_tokens,
            "failures": dict(self.failures),
        }

    def as_text(self) -> str:
        lines = [f"Of {self.total:,} requests, {self.answered:,} answered, {self.failed:,} failed."]
        for reason, count in self.failures.most_common():
            number, message = self._first_failures[reason]
            lines.append("  " + one_line(f"{count:,} {reason}, first on line {number}: {message}"))
        if self.resumed:
            lines.append(f"{self.resumed:,} were done before this run.")
        if self.reused:
            lines.append(f"{self.reused:,} answers were reused.")
        if left := self.total - self.done:
            lines.append(f"{left:,} are left. The same command resumes.")
        elif self.failed:
            lines.append("To run the failed lines again, name a new output and --reuse this one.")
        return "".join(f"{line}\n" for line in lines)
