"""Times the optimizers of one loop, which take turns so that they share the machine's moods."""

import itertools
import statistics
import time
from collections.abc import Callable
from typing import NamedTuple

import jax
import optax

from benchmarks.speed.loops import Loop

TURN = 0.1  # Seconds, at least.


class Timing(NamedTuple):
    step: float  # Seconds.
    compile: float  # Seconds, with tracing.
    state: float  # Bytes for each parameter.
    temporary: float  # Likewise, with the gradients and the activations.


class _Run:
    def __init__(self, loop: Loop, opt: optax.GradientTransformation, clock: Callable) -> None:
        self.clock, self.carry = clock, loop.start(opt)
        self.data = itertools.cycle([loop.batches(seed) for seed in range(1, 9)])
        jax.block_until_ready(self.carry)
        start = clock()
        self.program = loop.program(opt).lower(self.carry, next(self.data)).compile()
        self.compile = clock() - start
        self.seconds(1)
        self.calls = int(TURN / self.seconds(1)) + 1

    def seconds(self, calls: int) -> float:
        start = self.clock()
        for _ in range(calls):
            self.carry = self.program(self.carry, next(self.data))
        jax.block_until_ready(self.carry)
        return (self.clock() - start) / calls

    def timing(self, step: float) -> Timing:
        size = optax.tree.size(self.carry[0])
        state = sum(leaf.nbytes for leaf in jax.tree.leaves(self.carry[1]))
        temporary = self.program.memory_analysis().temp_size_in_bytes
        return Timing(step, self.compile, state / size, temporary / size)


def measure(
    loop: Loop,
    optimizers: dict[str, optax.GradientTransformation],
    turns: int,
    clock: Callable[[], float] = time.perf_counter,
) -> dict[str, Timing]:
    """Each optimizer's median over its turns."""
    jax.clear_caches()
    _Run(loop, optax.sgd(1e-3), clock)  # Whoever traces the model first pays for it.
    runs = {name: _Run(loop, opt, clock) for name, opt in optimizers.items()}
    rounds = [{name: run.seconds(run.calls) for name, run in runs.items()} for _ in range(turns)]
    return {
        name: run.timing(statistics.median(times[name] for times in rounds) / loop.steps)
        for name, run in runs.items()
    }
