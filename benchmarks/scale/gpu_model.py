"""A character transformer with the blocks of GPT-2 small, in mixed precision on an NVIDIA GPU."""

import functools

import jax
import jax.numpy as jnp
import optax

from benchmarks.quality import transformer
from tests.problems.layers import cross_entropy, dense, mlp, norm
from tests.problems.loops import Params

DEPTH, WIDTH, HEADS, CONTEXT = 12, 768, 12, 512

init = functools.partial(
    transformer.init_stacked, width=WIDTH, head_axis=False, depth=DEPTH, context=CONTEXT
)


def loss(params: Params, windows: jax.Array) -> jax.Array:
    """Next-character cross-entropy. The blocks multiply in bfloat16; the rest is float32."""
    # A product, because the gradient of a lookup would make thousands of rows wait for each other.
    table = params["tokens"]["embedding"]
    x = jax.nn.one_hot(windows[:, :-1], len(table)) @ table + params["positions"]["embedding"]
    x, _ = jax.lax.scan(_block, x.reshape(-1, WIDTH), params["stack"], unroll=True)
    return cross_entropy(dense(params["head"], norm(params["norm"], x)), windows[:, 1:].ravel())


def _block(x: jax.Array, block: Params) -> tuple[jax.Array, None]:
    half = optax.tree.cast(block, jnp.bfloat16)
    inputs = norm(block["attention_norm"], x).astype(jnp.bfloat16)
    by_head = (
        dense(half[name], inputs).reshape(-1, CONTEXT, HEADS, WIDTH // HEADS)
        for name in ("query", "key", "value")
    )
    mixed = jax.nn.dot_product_attention(*by_head, is_causal=True, implementation="cudnn")
    x += dense(half["out"], mixed.reshape(x.shape))
    return x + mlp(half["mlp"], norm(block["mlp_norm"], x).astype(jnp.bfloat16), jax.nn.gelu), None
