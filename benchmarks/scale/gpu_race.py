"""Races `auto` against tuned Adam and Muon on an NVIDIA GPU. It resumes where it stopped.

Each optimizer is compiled once. Its one setting is traced: a rate, or for ours `total_steps`.
"""

import bisect
import functools
import time
from pathlib import Path

import jax
import numpy as np
import optax

from benchmarks.markdown import table, write
from benchmarks.quality import data, records
from benchmarks.quality.methods import METHODS, RECIPES
from benchmarks.quality.sweep import rate_at, search
from benchmarks.scale import gpu_model
from tests.problems.layers import hold_out
from tests.problems.training import step

STEPS, BATCH, HELD_OUT, WEIGHT_DECAY = 500, 64, 512, 0.1
LENGTHS = range(STEPS // 5, STEPS + 1, STEPS // 20)
FIRST_RATE = {"adam": (-6,), "muon": (-5,)}  # Points of the half-decade grid.
RESULTS = Path(__file__).parents[1] / "results" / "scale_gpu.jsonl"


@functools.cache
def text() -> tuple[jax.Array, jax.Array]:
    """The training batches, no passage twice, and the held-out ones."""
    (train,), (test,) = hold_out(HELD_OUT, data.library_source(gpu_model.CONTEXT + 1))
    parts = train[: STEPS * BATCH].reshape(STEPS, BATCH, -1), test.reshape(-1, BATCH, test.shape[1])
    return jax.device_put(parts)


class Program:
    def __init__(self, name: str) -> None:
        def optimizer(setting: jax.Array) -> optax.GradientTransformation:
            steps = STEPS if METHODS[name].tuned else setting
            return METHODS[name].factory(setting, steps, weight_decay=WEIGHT_DECAY)

        def begin(setting: jax.Array) -> tuple:
            params = gpu_model.init(jax.random.key(0))
            return params, optimizer(setting).init(params)

        def advance(
            carry: tuple, batches: jax.Array, index: jax.Array, setting: jax.Array
        ) -> tuple:
            gradients = jax.grad(gpu_model.loss)(carry[0], batches[index])
            return step(optimizer(setting), *carry, gradients)

        self.begin = jax.jit(begin)
        arguments = jax.eval_shape(begin, 1.0), text()[0], 0, 1.0
        start = time.perf_counter()
        self.advance = jax.jit(advance, donate_argnums=0).lower(*arguments).compile()
        self.compile_seconds = time.perf_counter() - start
        self.train(1.0, 8)  # Loads the kernels.

    def train(self, setting: float, steps: int) -> tuple[tuple, float]:
        carry = jax.block_until_ready(self.begin(setting))
        start = time.perf_counter()
        for index in range(steps):
            carry = self.advance(carry, text()[0], index, setting)
        return jax.block_until_ready(carry), time.perf_counter() - start


program = functools.cache(Program)
held_out_loss = jax.jit(gpu_model.loss)


def run(name: str, setting: float) -> records.Record:
    """One run of a method, from the results file if it is there."""
    if (key := (f"{setting:g}", name)) not in records.load(RESULTS):
        steps = STEPS if METHODS[name].tuned else int(setting)
        (params, _), seconds = program(name).train(float(setting), steps)
        loss = np.mean([held_out_loss(params, batch) for batch in text()[1]])
        record = {"task": key[0], "method": name, "steps": steps, "loss": records.encode(loss)}
        times = {"seconds": seconds, "compile_seconds": program(name).compile_seconds}
        records.append(RESULTS, record | {k: round(v, 2) for k, v in times.items()})
    return records.load(RESULTS)[key]


def loss_of(record: records.Record) -> float:
    return records.decode(record["loss"])


def tuned(name: str) -> records.Record:
    first = FIRST_RATE[METHODS[name].group]
    return run(name, rate_at(search(lambda point: loss_of(run(name, rate_at(point))), [first])))


def shortest(goal: float) -> records.Record:
    """The shortest run of `auto` that reaches the goal, by bisection; or else its longest."""
    place = bisect.bisect_left(LENGTHS, True, key=lambda n: loss_of(run("auto(T)", n)) <= goal)
    return run("auto(T)", LENGTHS[min(place, len(LENGTHS) - 1)])


def row(label: str, record: records.Record) -> list[str]:
    steps, seconds = record["steps"], record["seconds"]
    figures = f"{loss_of(record):.3f}", f"{seconds:.1f}", f"{1e3 * seconds / steps:.1f}"
    return [label, str(steps), *figures, f"{record['compile_seconds']:.0f}"]


def main() -> None:
    rows = [row(f"`{name}`", run(name, STEPS)) for name in ("auto(T)", "kt_adam(T)")]
    for label, names in RECIPES.items():
        rival = min(map(tuned, names), key=loss_of)
        rows.append(row(f"{label}: `{rival['method']}` at {rival['task']}", rival))
        rows.append(row(f"`auto(T)` against {label}", shortest(loss_of(rival))))
    header = [jax.devices()[0].device_kind, "Steps", "Held-out loss", "Seconds", "Step, ms"]
    write("scale_gpu", table([*header, "Compile, s"], rows))


if __name__ == "__main__":
    main()
