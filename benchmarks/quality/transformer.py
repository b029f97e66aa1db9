"""A pre-norm causal transformer over characters."""

import functools
import math

import jax
import jax.numpy as jnp

from benchmarks.quality.data import VOCABULARY
from tests.problems import layers
from tests.problems.layers import dense, init_layer, init_norm, norm
from tests.problems.loops import Params

BLOCKS = 2
HEADS = 2
CONTEXT = 32


def init(
    key: jax.Array, width: int, head_axis: bool, depth: int = BLOCKS, context: int = CONTEXT
) -> Params:
    """With `head_axis`, attention kernels are 3-D, as in Flax; without, they are matrices."""
    keys = iter(jax.random.split(key, 3 + 5 * depth))
    heads = [HEADS, width // HEADS] if head_axis else [width]
    blocks = [
        {
            "attention_norm": init_norm(width),
            "query": init_layer(next(keys), [width], heads),
            "key": init_layer(next(keys), [width], heads),
            "value": init_layer(next(keys), [width], heads),
            "out": init_layer(next(keys), heads, [width]),
            "mlp_norm": init_norm(width),
            "mlp": layers.init_mlp(next(keys), [width, 4 * width, width]),
        }
        for _ in range(depth)
    ]
    return {
        "tokens": layers.init_embedding(next(keys), VOCABULARY, width),
        "positions": layers.init_embedding(next(keys), context, width),
        "blocks": blocks,
        "norm": init_norm(width),
        "head": init_layer(next(keys), [width], [VOCABULARY]),
    }


def init_stacked(
    key: jax.Array, width: int, head_axis: bool, depth: int, context: int = CONTEXT
) -> Params:
    """As `init`, but with the blocks stacked along a first axis, for `scan`."""
    params = init(key, width, head_axis, depth, context)
    stack = jax.tree.map(lambda *leaves: jnp.stack(leaves), *params.pop("blocks"))
    return params | {"stack": stack}


def loss(params: Params, windows: jax.Array) -> jax.Array:
    """Next-character cross-entropy on windows of `CONTEXT + 1` tokens."""
    x = params["tokens"]["embedding"][windows[:, :-1]] + params["positions"]["embedding"]
    x = x.reshape(-1, x.shape[-1])
    if "stack" in params:
        x, _ = jax.lax.scan(lambda x, block: (_block(x, block), None), x, params["stack"])
    else:
        x = functools.reduce(_block, params["blocks"], x)
    logits = dense(params["head"], norm(params["norm"], x))
    return layers.cross_entropy(logits, windows[:, 1:].ravel())


def _block(x: jax.Array, block: Params) -> jax.Array:
    x += _attention(block, norm(block["attention_norm"], x))
    return x + layers.mlp(block["mlp"], norm(block["mlp_norm"], x))


def _attention(block: Params, x: jax.Array) -> jax.Array:
    size = x.shape[-1] // HEADS
    query, key, value = (
        dense(block[name], x).reshape(-1, CONTEXT, HEADS, size).swapaxes(1, 2)
        for name in ("query", "key", "value")
    )
    scores = query @ key.mT / math.sqrt(size)
    weights = jax.nn.softmax(jnp.where(jnp.tri(CONTEXT, dtype=bool), scores, -1e9))
    mixed = (weights @ value).swapaxes(1, 2)
    return dense(block["out"], mixed.reshape(len(x), *block["query"]["bias"].shape))
