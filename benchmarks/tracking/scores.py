"""The score of an optimizer on a stream, and of the best peer in hindsight."""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
import optax

from benchmarks.reductions import iterates, uniform
from benchmarks.tracking.streams import Advice, Stream

RATES = 10 ** np.arange(-6, 3.01, 0.125)
SHARES = np.append(0, 10 ** np.arange(-5, 0, 0.5))


def fixed_share(rate: jax.Array, share: jax.Array) -> optax.GradientTransformation:
    """Exponential weights that give `share` of their mass back to all (Herbster and Warmuth)."""

    def update(losses: jax.Array, logits: jax.Array, weights: jax.Array) -> tuple:
        logits = jax.nn.log_softmax(logits - rate * losses)
        logits = jnp.logaddexp(jnp.log1p(-share) + logits, jnp.log(share / len(logits)))
        return jnp.exp(logits) - weights, logits

    return optax.GradientTransformation(jnp.log, update)


def costs(opt: optax.GradientTransformation, stream: Stream) -> jax.Array:
    """What each round adds to the score, for a stream of one seed."""
    if isinstance(stream, Advice):
        start = uniform(stream.losses.shape[1])
        return jnp.sum(iterates(opt, start, lambda _, x: x, stream.losses) * stream.costs, axis=1)
    features, labels, truth = stream
    start = jnp.zeros(features.shape[1])
    weights = iterates(opt, start, lambda w, x, y: 2 * (w @ x - y) * x, features, labels)
    return (jnp.sum(weights * features, axis=1) - truth) ** 2


@functools.partial(jax.jit, static_argnums=0)
def score(build: Callable, stream: Stream, *settings: jax.Array) -> jax.Array:
    """The score of `build(*settings)` for each seed."""
    return jax.vmap(lambda one: costs(build(*settings), one).sum())(stream)


@functools.partial(jax.jit, static_argnums=0)
def _sweep(build: Callable, stream: Stream, *grid: jax.Array) -> jax.Array:
    return jax.vmap(functools.partial(score, build, stream))(*grid)


def best_peer(stream: Stream) -> tuple[str, np.ndarray]:
    """The peer and setting with the least mean score, and its score for each seed."""
    if isinstance(stream, Advice):
        grid = [axis.ravel() for axis in np.meshgrid(RATES[RATES > 0.009][::2], SHARES)]
        peers = {"rate {:.2g}, share {:.1g}": fixed_share}
    else:
        grid, peers = [RATES], {"SGD {:.2g}": optax.sgd, "Adam {:.2g}": optax.adam}
    runs = [
        (name.format(*setting), scores)
        for name, build in peers.items()
        for *setting, scores in zip(*grid, np.array(_sweep(build, stream, *grid)), strict=True)
        if np.isfinite(scores).all()
    ]
    return min(runs, key=lambda run: run[1].mean(dtype=float))
