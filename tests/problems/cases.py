"""The hard cases. Each maps an optimizer to an error, which passes up to the case's tolerance.

Q is the squared distance to (1, -1, 1), started at (-1, 10, 1). Errors are those of
`eval_params` after the last step, in the worst coordinate.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

import optax_kt
from tests.problems.training import Gradient, train

Make = Callable[[int], optax.GradientTransformation]  # From the number of steps.

START = np.array([-1, 10, 1], np.float32)
OPTIMUM = np.array([1, -1, 1], np.float32)
ZERO = np.float32(0)
TOLERANCE = 0.03


class Case(NamedTuple):
    error: Callable[[Make], float]
    tolerance: float = TOLERANCE


def distance(left: Any, right: Any) -> float:
    """The largest difference; infinite if any entry is not finite."""
    pairs = zip(jax.tree.leaves(left), jax.tree.leaves(right), strict=True)
    gaps = [np.abs(np.asarray(a).astype(complex) - np.asarray(b)).max() for a, b in pairs]
    return float(np.nan_to_num(gaps, nan=np.inf, posinf=np.inf).max())


def q(x: jax.Array, time: Any = None) -> jax.Array:
    return 2 * (x - jnp.asarray(OPTIMUM, x.dtype))


def reaches(
    gradient: Gradient,
    start: Any = START,
    target: Any = OPTIMUM,
    steps: int = 5000,
    tolerance: float = TOLERANCE,
    wrap: Callable = lambda opt: opt,
) -> Case:
    def error(make: Make) -> float:
        return distance(train(wrap(make(steps)), gradient, start, steps)[0], target)

    return Case(error, tolerance)


class _Upset(NamedTuple):
    """A change to Q's gradient. It is traced, so that all such cases share a compiled program."""

    scale: float = 1.0
    early_scale: float = 1.0  # A further factor in the early steps.
    early_steps: int = 1
    added: tuple[float, float, float] = (0.0, 0.0, 0.0)
    added_when: int = 0


@functools.partial(jax.jit, static_argnums=0)
def _path_on_q(make: Make, upset: _Upset) -> jax.Array:
    def gradient(x: jax.Array, time: jax.Array) -> jax.Array:
        scale = upset.scale * jnp.where(time < upset.early_steps, upset.early_scale, 1)
        return scale * q(x) + jnp.where(time == upset.added_when, jnp.array(upset.added), 0)

    return train(make(5000), gradient, START, 5000, lambda x: x)[2]


def _converges_on_q(**upset: Any) -> Case:
    return Case(lambda make: distance(_path_on_q(make, _Upset(**upset))[-1], OPTIMUM))


def _stays_then_converges(make: Make) -> float:
    path = _path_on_q(make, _Upset(early_scale=0.0, early_steps=100))
    moved_early = distance(path[:100], START) > 0
    return np.inf if moved_early else distance(path[-1], OPTIMUM)


def _slowdown_by_spike(make: Make, when: int) -> float:
    """The steps to the first convergence after the spike, over those of a run without it."""

    def steps_needed(size: float) -> float:
        path = np.asarray(_path_on_q(make, _Upset(added=(size, size, size), added_when=when)))
        # The spike takes a few steps to show.
        close = (np.abs(path - OPTIMUM).max(1) < TOLERANCE) & (np.arange(5000) > when + 20)
        return float(close.argmax()) if close.any() and close[-1] else np.inf

    clean = steps_needed(0.0)
    return steps_needed(1e6) / clean if np.isfinite(clean) else np.inf


def _overshoot_of(steps: int) -> Case:
    return reaches(lambda x, t: jnp.where(t < steps, -1, x - 10), ZERO, 10, steps + 20_000)


def _constant_gradient(make: Make) -> float:
    outcome = train(make(100_000), lambda x, t: -jnp.ones_like(x), ZERO, 100_000)[:2]
    return 0.0 if all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(outcome)) else np.inf


def _rare_noise_bias(make: Make) -> float:
    """The mean over many coordinates cancels the noise, and leaves any bias."""

    def gradient(x: jax.Array, time: jax.Array) -> jax.Array:
        rare = jax.random.bernoulli(jax.random.fold_in(jax.random.key(0), time), 0.01, x.shape)
        return 2 * x + jnp.where(rare, 99, -1)

    start = np.ones(2500, np.float32)
    return distance(train(make(20_000), gradient, start, 20_000)[0].mean(), 0)


def _outside_edit(make: Make) -> float:
    opt, params = make(200), jnp.zeros(3)
    state, update = opt.init(params), jax.jit(opt.update)
    for time in range(200):
        params = params.at[0].set(5) if time == 10 else params
        updates, state = update((params - 1).at[0].set(0), state, params)
        params = optax.apply_updates(params, updates)
    return distance(optax_kt.eval_params(state, params)[0], 5)


def _loaded_after_init(make: Make) -> float:
    opt, loaded = make(200), jnp.asarray(START)
    updates, state = opt.update(jnp.zeros(3), opt.init(jnp.zeros(3)), loaded)
    return distance(optax_kt.eval_params(state, optax.apply_updates(loaded, updates)), loaded)


def _before(transform: optax.GradientTransformation) -> Callable:
    return lambda opt: optax.chain(transform, opt)


def _after(transform: optax.GradientTransformation) -> Callable:
    return lambda opt: optax.chain(opt, transform)


def _largest_error_behind_ema(make: Make) -> float:
    """Over the last 10,000 steps: the lag can cause bursts, which one step may miss."""
    opt = optax.chain(make(30_000), optax.ema(0.9))
    errors = train(opt, q, START, 30_000, lambda x: abs(x - OPTIMUM).max())[2]
    return distance(errors[-10_000:], 0)


@functools.partial(jax.jit, static_argnums=0)
def _end_of_pull(make: Make, start: np.float32, target: np.float32) -> jax.Array:
    return train(make(5000), lambda x, t: x - target, start, 5000)[0]


def _offset_of(start: float, offset: float, tolerance: float) -> Case:
    first, target = np.float32(start), np.float32(start + offset)
    return Case(lambda make: distance(_end_of_pull(make, first, target), target), tolerance)


_WARM_UP = optax.scale_by_schedule(optax.linear_schedule(0.0, 1.0, 100))

CASES: dict[str, Case] = {
    "Q": _converges_on_q(),
    "Q times 1e-20": _converges_on_q(scale=1e-20),
    "Q times 1e20": _converges_on_q(scale=1e20),
    "100 zero gradients first": Case(_stays_then_converges),
    "First gradient times 1e-30": _converges_on_q(early_scale=1e-30),
    "First gradient times 1e6": _converges_on_q(early_scale=1e6),
    "Spike of 1e6 at step 5": Case(functools.partial(_slowdown_by_spike, when=5), 3),
    "Spike of 1e6 at step 1,000": Case(functools.partial(_slowdown_by_spike, when=1000), 3),
    "One NaN entry": _converges_on_q(added=(0.0, np.nan, 0.0), added_when=5),
    "One infinite entry": _converges_on_q(added=(0.0, np.inf, 0.0), added_when=5),
    "Gradient -1 for 100,000 steps stays finite": Case(_constant_gradient),
    "Gradient -1 for 60 steps, then a pull to 10": _overshoot_of(60),
    "Gradient -1 for 1,000 steps, then a pull to 10": _overshoot_of(1000),
    "Gradient -1 for 100,000 steps, then a pull to 10": _overshoot_of(100_000),
    "10,000 alternating signs, then a pull to 10": reaches(
        lambda x, t: jnp.where(t < 10_000, 1 - 2 * (t % 2), x - 10), ZERO, 10, 30_000
    ),
    "The target moves to behind the start": reaches(
        lambda x, t: x - START - jnp.where(t < 2000, 10, -10) * OPTIMUM,
        START,
        START - 10 * OPTIMUM,
        10_000,
    ),
    "Rare large noise leaves no bias": Case(_rare_noise_bias),
    "3e7 steps, the target moving at 2e7": reaches(
        lambda x, t: x - jnp.where(t < 20_000_000, 1, 10), ZERO, 10, 30_000_000
    ),
    "Norm clip 5 in front, on Q times 1e4": reaches(
        lambda x, t: 1e4 * q(x), steps=30_000, wrap=_before(optax.clip_by_global_norm(5.0))
    ),
    "Warm-up from 0 in front": reaches(q, wrap=_before(_WARM_UP)),
    "Warm-up from 0 behind": reaches(q, wrap=_after(_WARM_UP)),
    "`ema` in front": reaches(q, steps=30_000, wrap=_before(optax.ema(0.9))),
    "`ema` behind": Case(_largest_error_behind_ema),
    "Optimum 1e6 away": _offset_of(0, 1e6, 1e6 * TOLERANCE),
    "Optimum 1e-6 away": _offset_of(0, 1e-6, 1e-6 * TOLERANCE),
    "Start at 100, optimum 0.125 higher": _offset_of(100, 0.125, 4 * 2.0**-17),
    "Start at 1e4, optimum 0.125 higher": _offset_of(1e4, 0.125, 4 * 2.0**-10),
    "An idle weight is edited": Case(_outside_edit, 1e-6),
    "Weights are loaded after `init`": Case(_loaded_after_init, 1e-6),
    "L2 penalty in front, one leaf masked out": reaches(
        lambda tree, t: jax.tree.map(q, tree),
        [START, START],
        [0.8 * OPTIMUM, OPTIMUM],
        wrap=_before(optax.add_decayed_weights(0.5, [True, False])),
    ),
    "bfloat16 parameters": reaches(q, START.astype(jnp.bfloat16)),
    "float16 parameters": reaches(q, START.astype(np.float16)),
}
