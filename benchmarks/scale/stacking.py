"""Trains the language models with their layers stacked for `scan`, and apart."""

import dataclasses

import jax

from benchmarks.markdown import table, write
from benchmarks.quality.methods import METHODS
from benchmarks.quality.task import Task
from benchmarks.quality.tasks import TASKS
from benchmarks.quality.training import train
from tests.problems.loops import Params


def unstacked(task: Task) -> Task:
    """The same weights and batches."""

    def init(key: jax.Array) -> Params:
        params = task.problem.init(key)
        leaves, structure = jax.tree.flatten(params.pop("stack"))
        return params | {"blocks": list(map(structure.unflatten, zip(*leaves, strict=True)))}

    return dataclasses.replace(task, build=lambda: task.problem._replace(init=init))


def main() -> None:
    rows = []
    for task in (task for task in TASKS.values() if task.kind == "language"):
        finals = (train(form, METHODS["auto(T)"].factory).final for form in (task, unstacked(task)))
        rows.append([task.name, *(f"{x.mean():.3f} ±{x.std(ddof=1):.3f}" for x in finals)])
    write("scale_stacking", table(["Held-out loss of `auto(T)`", "Stacked", "Apart"], rows))


if __name__ == "__main__":
    main()
