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
