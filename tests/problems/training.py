"""The loop that feeds an optimizer a sequence of gradients."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optax

import optax_kt

Gradient = Callable[[Any, jax.Array], Any]  # From the parameters and the step.


def step(
    opt: optax.GradientTransformation,
    params: Any,
    state: optax.OptState,
    gradients: Any,
    **extra: Any,
) -> tuple[Any, optax.OptState]:
    updates, state = opt.update(gradients, state, params, **extra)
    return optax.apply_updates(params, updates), state


def unroll(
    opt: optax.GradientTransformation,
    gradient: Gradient,
    start: Any,
    steps: int,
    watch: Callable[[Any, optax.OptState, jax.Array], Any] = lambda params, state, time: None,
) -> tuple[Any, optax.OptState, Any]:
    """The last parameters and state, and `watch(params, state, time)` after each step."""

    def advance(carry: tuple, _: None) -> tuple[tuple, Any]:
        params, state, time = carry
        params, state = step(opt, params, state, gradient(params, time))
        return (params, state, time + 1), watch(params, state, time)

    start = jax.tree.map(jnp.asarray, start)
    (params, state, _), seen = jax.lax.scan(advance, (start, opt.init(start), 0), length=steps)
    return params, state, seen


def train(
    opt: optax.GradientTransformation,
    gradient: Gradient,
    start: Any,
    steps: int,
    watch: Callable[[Any], Any] = lambda weights: None,
) -> tuple[Any, optax.OptState, Any]:
    """The last `eval_params` and state, and `watch(eval_params)` after each step."""

    def watch_weights(params: Any, state: optax.OptState, time: jax.Array) -> Any:
        return watch(optax_kt.eval_params(state, params))

    params, state, seen = unroll(opt, gradient, start, steps, watch_weights)
    return optax_kt.eval_params(state, params), state, seen
