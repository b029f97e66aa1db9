"""Flax networks with `BatchNorm`, scored in evaluation mode with their running statistics.

Each `Dense` keeps its bias, as it does by default. The normalisation cancels it, so its gradient is
only rounding error; but if it drifts, the running mean lags behind. Noise on the pixels, in
training and in scoring, keeps the held-out loss limited by optimization rather than by overfitting.
"""

import flax.linen as nn
import jax
import numpy as np
import optax

from benchmarks.quality import data
from tests.problems.layers import cross_entropy, hold_out, sample
from tests.problems.loops import Carry, Loop, Params, Run, descend


class _Plain(nn.Module):
    @nn.compact
    def __call__(self, x: jax.Array, training: bool) -> jax.Array:
        for _ in range(3):
            x = nn.relu(nn.BatchNorm(use_running_average=not training)(nn.Dense(64)(x)))
        return nn.Dense(10)(x)


class _Residual(nn.Module):
    @nn.compact
    def __call__(self, x: jax.Array, training: bool) -> jax.Array:
        def normalised(x: jax.Array) -> jax.Array:
            return nn.BatchNorm(use_running_average=not training)(nn.Dense(96)(x))

        x = nn.relu(normalised(x))
        return nn.Dense(10)(nn.relu(x + normalised(nn.relu(normalised(x)))))


def digits() -> Loop:
    """Three normalised layers on scikit-learn's 8 by 8 digits."""
    x, y = data.table("digits")
    return _classifier(_Plain(), x / 16, y, batch=32)


def mnist() -> Loop:
    """A normalised stem and a residual block on 14 by 14 MNIST."""
    x, y = data.mnist(14)
    return _classifier(_Residual(), x.reshape(len(x), -1), y, batch=64)


def _classifier(model: nn.Module, x: np.ndarray, y: np.ndarray, batch: int) -> Loop:
    train, test = hold_out(len(x) // 5, x.astype(np.float32), y)
    test = [np.repeat(array, 4, axis=0) for array in test]

    def noisy(key: jax.Array, x: jax.Array) -> jax.Array:
        return x + 0.4 * jax.random.normal(key, x.shape)

    def loss(params: Params, stats: Params, key: jax.Array) -> tuple[jax.Array, Params]:
        rows, noise = jax.random.split(key)
        x, y = sample(rows, batch, *train)
        variables = {"params": params, **stats}
        logits, stats = model.apply(variables, noisy(noise, x), True, mutable="batch_stats")
        return cross_entropy(logits, y), stats

    def evaluate(params: Params, stats: Params) -> jax.Array:
        logits = model.apply({"params": params, **stats}, noisy(jax.random.key(0), test[0]), False)
        return cross_entropy(logits, test[1])

    def begin(optimizer: optax.GradientTransformationExtraArgs, key: jax.Array) -> Run:
        def advance(carry: Carry, index: jax.Array, key: jax.Array) -> Carry:
            gradient = jax.value_and_grad(loss, has_aux=True)
            (value, stats), grads = gradient(carry.params, carry.rest, key)
            return descend(optimizer, carry._replace(rest=stats), value, grads)

        stats = model.init(key, train[0][:1], False)
        params = stats.pop("params")
        return Run(Carry(optimizer.init(params), params, stats), advance, evaluate)

    return Loop(begin)
