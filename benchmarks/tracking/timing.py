"""Run `python -m benchmarks.tracking.timing`. It writes benchmarks/results/tracking_speed.md."""

import functools
import statistics
import timeit
from collections.abc import Callable

import jax
import jax.numpy as jnp
import optax

import optax_kt
from benchmarks.markdown import table
from benchmarks.quality.storage import ROOT
from tests.problems.training import step

OPTIMIZERS = {
    "Adam": optax.adam(1e-3),
    "`kt()`": optax_kt.kt(),
    "`tracking(kt())`": optax_kt.tracking(optax_kt.kt()),
    "`experts()`": optax_kt.experts(),
    "`tracking(experts())`": optax_kt.tracking(optax_kt.experts()),
}
SMALL, LARGE = 10, 100_000
# The steps in one call, the lanes of `vmap`, and the parameters in each.
LOOPS = {
    "eager": (1, 0, SMALL),
    "`jit`": (1, 0, SMALL),
    "`scan`": (1000, 0, SMALL),
    "`vmap` of `scan`, 256 lanes": (100, 256, SMALL),
    "`jit`, large": (1, 0, LARGE),
    "`scan`, large": (20, 0, LARGE),
}


def regress(opt: optax.GradientTransformation, carry: tuple, row: jax.Array) -> tuple:
    """One round of regression on `row`, whose label is 1."""
    return step(opt, *carry, (carry[0] @ row - 1) * row)


def runner(opt: optax.GradientTransformation, loop: str) -> Callable[[], None]:
    steps, lanes, size = LOOPS[loop]
    start = jnp.full(size, 1 / size)
    carry, rows = (start, opt.init(start)), jax.random.normal(jax.random.key(0), (steps, size))

    def scanned(carry: tuple, rows: jax.Array) -> tuple:
        return jax.lax.scan(lambda carry, row: (regress(opt, carry, row), None), carry, rows)[0]

    function, rows = (functools.partial(regress, opt), rows[0]) if steps == 1 else (scanned, rows)
    if lanes:
        function = jax.vmap(function)
        carry, rows = jax.tree.map(lambda leaf: jnp.stack([leaf] * lanes), (carry, rows))
    if loop != "eager":
        function = jax.jit(function, donate_argnums=0)

    def run() -> None:
        nonlocal carry
        carry = jax.block_until_ready(function(carry, rows))

    run()
    return run


def microseconds(loop: str) -> list[float]:
    """Each optimizer's median time for a step, over turns of about 50 ms."""
    timers = [timeit.Timer(runner(opt, loop)) for opt in OPTIMIZERS.values()]
    calls = [int(0.05 / timer.timeit(1)) + 1 for timer in timers]
    turns = [[t.timeit(n) / n for t, n in zip(timers, calls, strict=True)] for _ in range(5)]
    return [1e6 * statistics.median(times) / LOOPS[loop][0] for times in zip(*turns, strict=True)]


def state_bytes(opt: optax.GradientTransformation) -> float:
    state = jax.eval_shape(opt.init, jnp.zeros(LARGE))
    return sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(state)) / LARGE


def main() -> None:
    rows = [[loop, *(f"{time:,.1f}" for time in microseconds(loop))] for loop in LOOPS]
    rows.append(
        ["Bytes of state a weight", *(f"{state_bytes(o):.0f}" for o in OPTIMIZERS.values())]
    )
    report = table(["Microseconds a step", *OPTIMIZERS], rows) + (
        f"\nLinear regression on {SMALL} weights, or {LARGE:,} if large, gradient included. "
        f"JAX {jax.__version__} on {jax.devices()[0].device_kind}.\n"
    )
    (ROOT / "benchmarks" / "results" / "tracking_speed.md").write_text(report, "utf-8")
    print(report)


if __name__ == "__main__":
    main()
