"""Plain JAX layers with the parameter shapes and initialisers that Flax would give them."""

import itertools
import math
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
import optax

from tests.problems.loops import Params


def sample(key: jax.Array, batch: int, *arrays: np.ndarray) -> list[jax.Array]:
    """The same random rows of each array, drawn with replacement."""
    rows = jax.random.randint(key, (batch,), 0, len(arrays[0]))
    return [jnp.asarray(array)[rows] for array in arrays]


def cross_entropy(logits: jax.Array, labels: jax.Array) -> jax.Array:
    return optax.softmax_cross_entropy_with_integer_labels(logits, labels.astype(int)).mean()


def init_layer(key: jax.Array, inputs: Sequence[int], outputs: Sequence[int]) -> Params:
    """A kernel of shape `inputs + outputs` and variance 1 / fan-in, and a zero bias."""
    shape = (*inputs, *outputs)
    kernel = jax.random.normal(key, (math.prod(shape),)).reshape(shape)  # Flat compiles faster.
    return {"kernel": kernel / math.sqrt(math.prod(inputs)), "bias": jnp.zeros(outputs)}


def dense(layer: Params, x: jax.Array) -> jax.Array:
    kernel, bias = layer["kernel"], layer["bias"]
    return jnp.tensordot(x, kernel, kernel.ndim - bias.ndim) + bias


def conv3x3(layer: Params, x: jax.Array, stride: int) -> jax.Array:
    """A zero-padded convolution as a product with patches, which is faster on XLA's CPU."""
    side = x.shape[1]
    x = jnp.pad(x, [(0, 0), (1, 1), (1, 1), (0, 0)])
    shifts = itertools.product(range(3), repeat=2)
    patches = jnp.stack([x[:, i : i + side : stride, j : j + side : stride] for i, j in shifts], 3)
    return dense(layer, patches.reshape(*patches.shape[:3], 3, 3, -1))


def init_embedding(key: jax.Array, rows: int, width: int) -> Params:
    return {"embedding": jax.random.normal(key, (rows, width)) / math.sqrt(width)}


def init_norm(width: int) -> Params:
    return {"scale": jnp.ones(width), "bias": jnp.zeros(width)}


def norm(layer: Params, x: jax.Array, axis: int | tuple[int, ...] = -1) -> jax.Array:
    return jax.nn.standardize(x, axis) * layer["scale"] + layer["bias"]


def init_mlp(key: jax.Array, widths: Sequence[int]) -> Params:
    return {
        f"dense_{i}": init_layer(jax.random.fold_in(key, i), [fan_in], [fan_out])
        for i, (fan_in, fan_out) in enumerate(itertools.pairwise(widths))
    }


def mlp(
    params: Params, x: jax.Array, activation: Callable[[jax.Array], jax.Array] = jax.nn.relu
) -> jax.Array:
    x = dense(params["dense_0"], x.reshape(len(x), -1))
    for i in range(1, len(params)):
        x = dense(params[f"dense_{i}"], activation(x))
    return x


def hold_out(count: int, *arrays: np.ndarray) -> tuple[list[np.ndarray], list[np.ndarray]]:
    """Training rows and `count` held-out rows of each array, by one fixed shuffle."""
    order = np.random.default_rng(0).permutation(len(arrays[0]))
    return [a[order[count:]] for a in arrays], [a[order[:count]] for a in arrays]
