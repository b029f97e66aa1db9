"""Times whole steps of fine-tuning MiniLM, and a refresh of the bases on a busy CPU."""

import os
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optax

import optax_kt
from benchmarks.markdown import table, write
from tests.problems import fortunes, minilm
from tests.problems.finetuning import LENGTH
from tests.problems.layers import cross_entropy, dense, init_layer
from tests.problems.training import step

TOKENS = 384
WARM_UP, STEPS = 64, 32  # The timed steps have two refreshes; from step 256 on, one in 64 has.
CLASSES = len(fortunes.HELD_OUT)


def seconds(call: Callable[..., Any], *args: Any) -> tuple[float, Any]:
    start = time.perf_counter()
    result = jax.block_until_ready(call(*args))
    return time.perf_counter() - start, result


def fine_tuning(optimizers: dict[str, optax.GradientTransformation]) -> dict[str, float]:
    """The mean time of a step. The optimizers take turns."""
    texts, labels = fortunes.load(fortunes.HELD_OUT)
    body, tokens = minilm.load(texts, LENGTH)
    start = {"body": body, "head": init_layer(jax.random.key(0), [minilm.WIDTH], [CLASSES])}

    def loss(params: Any, x: jax.Array, y: jax.Array) -> jax.Array:
        return cross_entropy(dense(params["head"], minilm.encode(params["body"], x)), y)

    def program(opt: optax.GradientTransformation) -> Callable:
        def advance(carry: tuple, *batch: jax.Array) -> tuple:
            return step(opt, *carry, jax.grad(loss)(carry[0], *batch))

        return jax.jit(advance, donate_argnums=0)

    steps = {name: program(opt) for name, opt in optimizers.items()}
    carries = {
        n: (jax.tree.map(jnp.array, start), opt.init(start)) for n, opt in optimizers.items()
    }
    times: dict[str, list[float]] = {name: [] for name in optimizers}
    for key in jax.random.split(jax.random.key(1), WARM_UP + STEPS):
        rows = jax.random.randint(key, (TOKENS // LENGTH,), 0, len(labels))
        for name, advance in steps.items():
            taken, carries[name] = seconds(advance, carries[name], tokens[rows], labels[rows])
            times[name].append(taken)
    return {name: statistics.mean(taken[WARM_UP:]) for name, taken in times.items()}


def refresh() -> float:
    """The median time of a step that refreshes the bases of a 384 by 384 layer."""
    opt, gradient = optax_kt.kronecker_direction(), jax.random.normal(jax.random.key(0), (384, 384))
    state = opt.init(gradient)
    for _ in range(4):
        _, state = opt.update(gradient, state)
    return statistics.median(seconds(opt.update, gradient, state)[0] for _ in range(9))


def refresh_when_busy() -> float:
    """With a spinning process for each core."""
    command = [sys.executable, "-c", "while True: pass"]
    spinners = [subprocess.Popen(command) for _ in os.sched_getaffinity(0)]
    try:
        return refresh()
    finally:
        for spinner in spinners:
            spinner.kill()


def main() -> None:
    idle, busy = refresh(), refresh_when_busy()
    times = fine_tuning(
        {
            "adamw": optax.adamw(1e-4),
            "kt_adam(T)": optax_kt.kt_adam(total_steps=1000, weight_decay=1e-4),
            "auto(T)": optax_kt.auto(total_steps=1000, weight_decay=1e-4),
        }
    )
    rows = [[f"`{n}`", f"{1e3 * t:.0f}", f"{t / times['adamw']:.2f}"] for n, t in times.items()]
    write(
        "scale_stepping",
        table([f"MiniLM, {TOKENS} tokens", "Step, ms", "Over AdamW's"], rows)
        + f"\nA refresh of a 384 by 384 layer takes {1e3 * idle:.0f} ms, and {1e3 * busy:.0f} ms "
        "while other processes keep every core busy.\n",
    )


if __name__ == "__main__":
    main()
