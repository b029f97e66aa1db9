"""The direction that `kt_adam` bets on."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax

from optax_kt._internal import _leaves
from optax_kt._internal._leaves import Tree
from optax_kt._presets import _moments


class AdamDirectionState(NamedTuple):
    """The number of steps, and the averages of the gradient and of its square."""

    count: jax.Array  # type: ignore[assignment]
    first_moment: Tree
    second_moment: Tree


def init_moments(params: Tree) -> AdamDirectionState:
    squares = _leaves.real_zeros(params)
    return AdamDirectionState(jnp.zeros((), jnp.int32), _leaves.working_zeros(params), squares)


def adam_direction() -> optax.GradientTransformation:
    """Adam's descent step at unit rate, for guarded gradients."""

    def update(
        gradients: Tree, state: AdamDirectionState, params: Tree = None
    ) -> tuple[Tree, AdamDirectionState]:
        weights = _moments.weights(state.count, _leaves.scalar_dtype(gradients))
        moments = jax.tree.map(
            lambda *leaf: _moments.advance(*leaf, weights), gradients, *state[1:]
        )
        first, second = (jax.tree.map(lambda _, m, i=i: m[i], gradients, moments) for i in (0, 1))
        steps = jax.tree.map(_moments.step, gradients, first, second)
        return steps, AdamDirectionState(optax.safe_increment(state.count), first, second)

    return optax.GradientTransformation(init_moments, update)
