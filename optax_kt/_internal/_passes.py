"""Keeps XLA's CPU back end from storing parameter-sized temporaries.

It writes each output in a loop of its own. It stores any intermediate that two loops share, and
copies an input that is read after its replacement is written. A temporary costs several times the
arithmetic. So a step is written as passes: each writes one array, from new values wherever the
old ones are gone, and recomputes whatever else it needs. A pass ends in an operation on two
arrays, since XLA freely repeats the others, and uses each quotient once.
"""

from typing import TypeVar

import jax
import jax.numpy as jnp

Inputs = TypeVar("Inputs")


def new_pass(inputs: Inputs) -> Inputs:
    """`inputs`, hidden from the search for common subexpressions."""
    # Other back ends fuse all the outputs into one loop, which a barrier would prevent.
    return jax.lax.optimization_barrier(inputs) if jax.default_backend() == "cpu" else inputs


def stored(tree: Inputs) -> Inputs:
    """`tree`, stored once. Otherwise each pass that needs it would repeat or store its parts."""

    def store(leaf: jax.Array) -> jax.Array:  # XLA never repeats a division.
        return leaf / new_pass((leaf, jnp.ones_like(leaf)))[1]

    return jax.tree.map(store, tree) if jax.default_backend() == "cpu" else tree


def repeatable_rsqrt(value: jax.Array) -> jax.Array:
    """`1 / sqrt(value)` to 1e-10, from operations that XLA repeats instead of storing."""
    # Halving and negating the exponent's bits is within 4%; each Newton step squares the error.
    bits = jax.lax.stop_gradient(value).astype(jnp.float32).view(jnp.int32)
    root = (0x5F375A86 - (bits >> 1)).view(jnp.float32).astype(value.dtype)
    for _ in range(3):
        root *= 1.5 - 0.5 * value * root * root
    return root
