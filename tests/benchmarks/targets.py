"""The kinds of target. One with no bound only shows its figure."""

from dataclasses import dataclass
from typing import NamedTuple

from model import number


class Verdict(NamedTuple):
    measured: str
    target: str
    met: bool | None


@dataclass(frozen=True)
class Beats:
    """Ours is at least `factor` times as good as the figure labelled `other`."""

    other: str
    factor: float | None = None

    def judge(self, outcome):
        target = f">= {self.factor}x {self.other}" if self.factor else ""
        ratio = outcome.advantage_over(self.other)
        if ratio is None:
            return Verdict("", target, None)
        return Verdict(f"{number(ratio)}x {self.other}", target, ratio >= self.factor if self.factor else None)


@dataclass(frozen=True)
class CostsWithin:
    """Ours costs at most `factor` times as much as the figure labelled `other`."""

    other: str
    factor: float | None = None
    figure: str | None = None

    def judge(self, outcome):
        cost = f"{self.figure or ''} cost".strip()
        target = f"{cost} <= {self.factor}x" if self.factor else ""
        ratio = outcome.advantage_over(self.other, self.figure)
        if ratio is None:
            return Verdict("", target, None)
        met = 1 / ratio <= self.factor if self.factor else None
        return Verdict(f"{cost} {number(1 / ratio)}x {self.other}", target, met)


@dataclass(frozen=True)
class Bound:
    """One of our figures lies on the right side of a fixed number."""

    figure: str
    unit: str
    at_least: float | None = None
    under: float | None = None

    def judge(self, outcome):
        value = outcome.ours.figures.get(self.figure)
        measured = "" if value is None else self._describe("", value)
        if self.at_least is not None:
            return Verdict(measured, self._describe(">=", self.at_least), value >= self.at_least if measured else None)
        if self.under is not None:
            return Verdict(measured, self._describe("<", self.under), value < self.under if measured else None)
        return Verdict(measured, "", None)

    def _describe(self, relation, value):
        name = "" if self.figure == "value" else self.figure
        return " ".join(filter(None, (name, relation, number(value), self.unit)))
