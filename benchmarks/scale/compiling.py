"""Compiles a step on shapes alone, and shows how its compile time grows with the leaves."""

import functools
import time
from typing import Any, NamedTuple

import jax
import optax

import optax_kt
from benchmarks.markdown import table, write
from benchmarks.scale.shapes import floats
from tests.problems.training import step


class Compiled(NamedTuple):
    """For one device."""

    seconds: float
    state: float  # Bytes for each of its parameters.
    temporary: float


def compiled(opt: optax.GradientTransformation, params: Any, devices: int = 1) -> Compiled:
    """An update and its application, with the parameters and the state donated."""

    def like(leaf: Any, param: Any = None) -> jax.ShapeDtypeStruct:
        sharding = getattr(param, "sharding", None)
        return jax.ShapeDtypeStruct(leaf.shape, leaf.dtype, sharding=sharding)

    state = optax.tree.map_params(
        opt,
        like,
        jax.eval_shape(opt.init, params),
        params,
        transform_non_params=lambda rest: jax.tree.map(like, rest),  # The compiler places these.
    )
    jax.clear_caches()
    start = time.perf_counter()
    program = (
        jax.jit(functools.partial(step, opt), donate_argnums=(0, 1))
        .lower(params, state, params)
        .compile()
    )
    seconds, memory = time.perf_counter() - start, program.memory_analysis()
    local = sum(leaf.size for leaf in jax.tree.leaves(params)) / devices
    return Compiled(
        seconds, memory.output_size_in_bytes / local - 4, memory.temp_size_in_bytes / local
    )


def main() -> None:
    optimizers = {
        "adam": optax.adam(1e-3),
        "kt_adam(T)": optax_kt.kt_adam(total_steps=1000),
        "auto(T)": optax_kt.auto(total_steps=1000),
    }
    layer = {"kernel": floats(32, 32), "bias": floats(32)}
    rows = []
    for name, opt in optimizers.items():
        few, many = (compiled(opt, [layer] * (leaves // 2)).seconds for leaves in (200, 2000))
        rows.append([f"`{name}`", f"{few:.1f}", f"{many:.1f}", f"{many / few:.1f}"])
    write("scale_compiling", table(["Seconds", "200 leaves", "2,000 leaves", "Ratio"], rows))


if __name__ == "__main__":
    main()
