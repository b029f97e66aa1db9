"""From records to comparisons.

A method's loss on a task is its mean score over the seeds; a convex task's is floored at `FLOOR`.
Strong Adam and tuned Muon are the better of their recipes on each task. A run has diverged if it
overflowed or ended above its starting score; it still counts in every mean. NaN stands for "not
measured".
"""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
from scipy.stats import gmean

from benchmarks.quality import records
from benchmarks.quality.methods import ADAM, METHODS, RECIPES
from benchmarks.quality.task import KINDS, Kind, Split

FLOOR = 1e-3

_decode = np.vectorize(records.decode, otypes=[float])


class Scores:
    """The results file, on the tasks for which it has a recipe of Adam."""

    def __init__(self, path: Path) -> None:
        self.records = records.load(path)
        for task in {task for task, _ in self.records}:
            for name, recipes in RECIPES.items():
                if measured := [m for m in recipes if (task, m) in self.records]:
                    best = min(measured, key=lambda method: self.loss(task, method))
                    self.records[task, name] = self.records[task, best]
        self._adam = {task: r for (task, method), r in self.records.items() if method == ADAM}
        measured = {method for _, method in self.records}
        others = [name for name, method in METHODS.items() if method.group not in ("adam", "muon")]
        self.methods = [method for method in (*RECIPES, *others) if method in measured]

    def tasks(self, split: Split | None = None, kinds: Sequence[Kind] = KINDS) -> list[str]:
        """In the order of `kinds`, then by name."""
        chosen = [task for task, r in sorted(self._adam.items()) if split in (None, r["split"])]
        return [task for kind in kinds for task in chosen if self.kind(task) == kind]

    def kind(self, task: str) -> Kind:
        return self._adam[task]["kind"]

    def measured(self, tasks: Sequence[str], method: str) -> list[str]:
        return [task for task in tasks if (task, method) in self.records]

    def grid(self, task: str, method: str) -> dict[float, np.ndarray]:
        """The final losses at each rate tried. Of two rates, the body's, at the head's best."""
        record = self.records[task, method]
        grid = record["grid"]
        if isinstance(record["rate"], list):
            grid = [(body, losses) for (body, head), losses in grid if head == record["rate"][1]]
        return {rate: _floored(record, losses) for rate, losses in grid}

    def curves(self, task: str, method: str) -> np.ndarray:
        """Losses of shape (seeds, checkpoints)."""
        if record := self.records.get((task, method)):
            return _floored(record, record["curves"])
        return np.full(np.shape(self._adam[task]["curves"]), np.nan)

    def finals(self, task: str, method: str) -> np.ndarray:
        """Each seed's final loss."""
        return self.curves(task, method)[:, -1]

    def loss(self, task: str, method: str) -> float:
        return float(self.finals(task, method).mean())

    def diverged(self, task: str, method: str) -> int:
        """How many runs diverged."""
        curves = self.curves(task, method)
        return int(np.sum(np.isinf(curves[:, -1]) | (curves[:, -1] > curves[:, 0])))

    def ratio(self, tasks: Sequence[str], method: str, baseline: str = ADAM) -> float:
        """The geometric mean of loss over the baseline's; NaN unless every task is measured."""
        if not tasks:
            return np.nan
        with np.errstate(invalid="ignore", divide="ignore"):
            return float(gmean([self.loss(t, method) / self.loss(t, baseline) for t in tasks]))


def spread(per_seed: np.ndarray) -> float:
    """The sample standard deviation."""
    return float(np.std(per_seed, ddof=1)) if np.isfinite(per_seed).all() else np.nan


def _floored(record: records.Record, losses: list) -> np.ndarray:
    return np.maximum(_decode(np.array(losses, object)), FLOOR if record["kind"] == "convex" else 0)
