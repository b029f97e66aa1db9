"""Steps and seconds that `auto` needs to reach a rival's final loss. Run on an idle machine.

`auto` gets ever longer runs, each with its own `total_steps`, until its mean loss over the seeds is
no higher than any rival's. A rival is timed at its best rate alone, as if tuning were free. The
runs that count are then timed in turns. Seconds are the median and include one evaluation;
compilation is timed apart.
"""

import time
from typing import Any

import numpy as np

from benchmarks.quality import records
from benchmarks.quality.methods import METHODS, Method
from benchmarks.quality.task import Task
from benchmarks.quality.training import program

FRACTIONS = (0.25, 0.3, 0.35, 0.4, 0.45, 0.5, 0.55, 0.6, 0.7, 0.8, 1.0)
TURNS = 3


class _Runner:
    def __init__(self, task: Task, method: Method, steps: int, rate: float) -> None:
        start = time.perf_counter()
        run = program(task, method.factory, steps, method.weights, checkpoints=(1.0,))
        self.run, self.steps, self.rate = run.lower(rate, 0).compile(), steps, rate
        self.compile_seconds = time.perf_counter() - start
        self.loss = np.mean([self.run(rate, seed).item() for seed in task.seeds])
        self.seconds: list[float] = []

    def take_turn(self) -> None:
        start = time.perf_counter()
        self.run(self.rate, 0).block_until_ready()
        self.seconds.append(time.perf_counter() - start)

    def summary(self) -> dict[str, Any]:
        return {
            "steps": self.steps,
            "loss": records.encode(self.loss),
            "seconds": float(f"{np.median(self.seconds):.4g}"),
            "compile_seconds": round(self.compile_seconds, 2),
        }


def race(
    task: Task, tuned: dict[str, records.Record], method: Method = METHODS["auto(T)"]
) -> records.Record:
    """For each rival, its best run, and the method's shortest that wins or else its longest."""
    task.problem  # noqa: B018  Loading the data is not part of compiling.
    rivals = {
        name: _Runner(task, METHODS[best["method"]], task.steps, best["rate"])
        for name, best in tuned.items()
    }
    winners: dict[str, _Runner] = {}
    for fraction in FRACTIONS:
        attempt = _Runner(task, method, round(fraction * task.steps), 1.0)
        winners = {
            n: attempt for n, rival in rivals.items() if attempt.loss <= rival.loss
        } | winners
        if len(winners) == len(rivals):
            break
    pairs = {name: (rival, winners.get(name, attempt)) for name, rival in rivals.items()}
    for _ in range(TURNS):
        for pair in pairs.values():
            for runner in pair:
                runner.take_turn()
    heats = {
        name: {"rival": rival.summary(), "ours": ours.summary(), "reached": name in winners}
        for name, (rival, ours) in pairs.items()
    }
    return {"task": task.name, "method": records.RACE, "heats": heats}
