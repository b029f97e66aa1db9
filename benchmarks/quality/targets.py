"""The library's quality targets, each as a function from the results to a verdict."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from benchmarks.quality.methods import ADAM, MUON, PRESETS
from benchmarks.quality.scores import Scores, spread
from benchmarks.quality.task import KINDS, NETWORKS, Kind, Split

LEARNING: tuple[Kind, ...] = (*NETWORKS, "fine-tuning", "reinforcement")


class Verdict(NamedTuple):
    """The tasks that a target covers, by outcome."""

    met: list[str]
    missed: list[str]
    unmeasured: list[str]


class Target(NamedTuple):
    """A claim about each of some tasks."""

    claim: str
    needs: Sequence[str]  # The methods that it compares.
    holds: Callable[[Scores, str], bool]
    covers: Callable[[Scores, Split], list[str]]

    def judge(self, scores: Scores, split: Split) -> Verdict:
        verdict = Verdict([], [], [])
        for task in self.covers(scores, split):
            if any((task, method) not in scores.records for method in self.needs):
                verdict.unmeasured.append(task)
            else:
                (verdict.met if self.holds(scores, task) else verdict.missed).append(task)
        return verdict


def _families(kinds: Sequence[Kind]) -> Callable[[Scores, Split], list[str]]:
    return lambda scores, split: scores.tasks(split, kinds)


def _from_scratch(scores: Scores, split: Split) -> list[str]:
    return [task for task in scores.tasks(split, NETWORKS) if not task.startswith("finetune")]


def _level(claim: str, method: str, baseline: str, kinds: Sequence[Kind]) -> Target:
    def holds(s: Scores, task: str) -> bool:
        # The baseline's spread alone, so that an erratic method cannot widen its own margin.
        margin = np.nan_to_num(spread(s.finals(task, baseline)))
        return s.loss(task, method) <= s.loss(task, baseline) + margin

    return Target(claim, [method, baseline], holds, _families(kinds))


def _within_a_tenth(method: str) -> Target:
    return Target(
        f"`{method}` is at most 10% behind strong Adam on networks, fine-tuning and RL",
        [method],
        lambda s, task: s.ratio([task], method) <= 1.1,
        _families(LEARNING),
    )


TARGETS = [
    _level("`auto(T)` is as good as strong Adam, within the spread", "auto(T)", ADAM, KINDS),
    Target(
        "Every run of the four presets is finite",
        PRESETS,
        lambda s, task: all(np.isfinite(s.curves(task, method)).all() for method in PRESETS),
        _families(KINDS),
    ),
    *map(_within_a_tenth, ("auto()", "kt_adam(T)", "kt_adam()")),
    _level(
        "`auto(T)` is as good as tuned Muon on networks, within the spread",
        "auto(T)",
        MUON,
        NETWORKS,
    ),
    Target(
        "`auto(T/2)` reaches strong Adam's loss at T on networks trained from scratch",
        ["auto(T/2)"],
        lambda s, task: s.ratio([task], "auto(T/2)") <= 1,
        _from_scratch,
    ),
]
