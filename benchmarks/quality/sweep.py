"""Measure one method on one task, tuning its rate if it has one.

Rates lie on a half-decade grid, which grows until its best point is inside it. Where a run costs
milliseconds the grid is wide and has every seed. Elsewhere the search walks outward from a sensible
rate on the first seed, and the other seeds run at the best rate only; but Adam, the yardstick, is
searched on every seed unless the task is costly. Two rates are searched one at a time.
"""

import functools
import math
from collections.abc import Callable, Iterable

import numpy as np

from benchmarks.quality import records
from benchmarks.quality.methods import METHODS, two_rates
from benchmarks.quality.task import Task
from benchmarks.quality.training import Rate, train

Point = tuple[int, ...]  # Each integer k stands for the rate 10^(k/2).

WIDE_GRID = {"convex": range(-14, 5), "fit": range(-6, 3), "variational": range(-6, 2)}
LIMIT = 24


def rate_at(point: Point) -> Rate:
    rates = tuple(float(f"{10 ** (k / 2):.3g}") for k in point)
    return rates if len(rates) > 1 else rates[0]


def search(loss: Callable[[Point], float], points: Iterable[Point]) -> Point:
    """Add to `points` until the best has both its neighbours along every axis; return it."""
    losses = {point: loss(point) for point in points}
    while True:
        # Ties go to the lowest rate, which is the way out when every run overflows.
        best = min(sorted(losses), key=losses.__getitem__)
        around = [
            (*best[:axis], k + move, *best[axis + 1 :])
            for axis, k in enumerate(best)
            for move in (-1, 1)
            if abs(k + move) <= LIMIT
        ]
        missing = [point for point in around if point not in losses]
        if not missing:
            return best
        losses[missing[0]] = loss(missing[0])


def measure(task: Task, name: str) -> records.Record:
    """The chosen rate, every seed's curve at it, and the final scores at each rate tried."""
    method = METHODS[name]
    steps = method.steps(task)
    paired = method.tuned and len(task.rates) == 2
    factory = two_rates(method.factory) if paired else method.factory
    grid: dict[Rate, list[float | None]] = {}

    @functools.cache
    def curve(rate: Rate, seed: int) -> np.ndarray:
        return train(task, factory, steps, [rate], [seed], method.weights).curve[0, 0]

    rate = None
    if method.tuned:
        wide = [(k,) for k in WIDE_GRID.get(task.kind, ())]
        thorough = wide or (method.group == "adam" and not task.costly)
        seeds = task.seeds if thorough else task.seeds[:1]

        def loss(point: Point) -> float:
            finals = [curve(rate_at(point), seed)[-1] for seed in seeds]
            grid[rate_at(point)] = [records.encode(final) for final in finals]
            return float(np.mean(finals))

        first = tuple(round(2 * math.log10(rate)) for rate in task.rates)
        rate = rate_at(search(loss, wide or [first]))

    return {
        "task": task.name,
        "method": name,
        "kind": task.kind,
        "split": task.split,
        "steps": steps,
        "rate": rate,
        "curves": [[records.encode(loss) for loss in curve(rate or 1.0, s)] for s in task.seeds],
        "grid": sorted(grid.items()),
    }
