"""Steps and seconds that `auto` needs to reach strong Adam's final loss. Run on an idle machine.

`auto` gets ever longer runs, each with its own `total_steps`, until its mean loss over the seeds is
no higher than Adam's. Adam is timed at its best rate alone, as if tuning were free. Seconds are the
median over the seeds and include one evaluation; compilation is timed apart.
"""

import time
from typing import Any

import numpy as np

from benchmarks.quality import records
from benchmarks.quality.methods import METHODS, Method
from benchmarks.quality.task import Task
from benchmarks.quality.training import program

FRACTIONS = (0.25, 0.33, 0.4, 0.5, 0.6, 0.75, 1.0)


def race(task: Task, best: records.Record, method: Method = METHODS["auto(T)"]) -> records.Record:
    """The run recorded in `best`, and the method's attempts up to the first that wins."""
    task.problem  # noqa: B018  Loading the data is not part of compiling.
    adam = _timed(task, METHODS[best["method"]], task.steps, best["rate"])
    attempts = []
    for fraction in FRACTIONS:
        attempts.append(_timed(task, method, round(fraction * task.steps), 1.0))
        reached = records.decode(attempts[-1]["loss"]) <= adam["loss"]
        if reached:
            break
    return {
        "task": task.name,
        "method": records.RACE,
        "adam": adam,
        "attempts": attempts,
        "reached": reached,
    }


def _timed(task: Task, method: Method, steps: int, rate: float) -> dict[str, Any]:
    times = [time.perf_counter()]
    run = (
        program(task, method.factory, steps, method.weights, checkpoints=(1.0,))
        .lower(rate, 0)
        .compile()
    )
    times.append(time.perf_counter())
    losses = []
    for seed in task.seeds:
        losses.append(run(rate, seed).item())
        times.append(time.perf_counter())
    compiling, *running = np.diff(times)
    return {
        "steps": steps,
        "loss": records.encode(np.mean(losses)),
        "seconds": round(np.median(running), 4),
        "compile_seconds": round(compiling, 2),
    }
