"""The steps that the presets bet on: guarded momentum, whitened by entry or by matrix."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from optax_kt._internal import _leaves, _reduce
from optax_kt._internal._leaves import Tree
from optax_kt._presets import _eigenbasis, _guard, _kronecker, _layers, _layout

_MOMENTUM = 0.85
_RAMP = 40  # Early gradients go stale fast, so momentum rises from 0.5, as 1 - 40 / (t + 80).
_LOOKAHEAD = 0.2  # The newest gradient's extra weight in a step, as in Nesterov's momentum.
_POWER = 4  # Second moments weigh step t like t^4, so their window grows with the run.
_MAX_WINDOW = 3000
# Below this share of its layer's bound, the momentum of an entry without a gradient is spent.
_NEGLIGIBLE = 3e-7


class DirectionState(NamedTuple):
    """The state of `direction`.

    Attributes:
        first_moment: The average of the guarded gradient. It is exactly 0 where an entry is idle.
        mean_square: The average of its square; `None` if there are factors.
        factors: For each batch of matrices, their row and column factors; or `None`.
        guard: The state of the guard.
        age: For each leaf, the number of steps in which its layer had a gradient.
        layer: For each leaf, the position of its layer's kernel.
        count: The number of steps taken.
        size: The number of parameters.
    """

    first_moment: Tree
    mean_square: Tree
    factors: Any
    guard: _guard.GuardState
    age: jax.Array
    layer: jax.Array
    count: jax.Array  # type: ignore[assignment]
    size: jax.Array


def direction(overrides: _layout.Overrides | None) -> optax.GradientTransformationExtraArgs:
    """Descent steps at unit rate: Adam's in each layer's eigenbases or, for `None`, Adam's own.

    `update` takes finite gradients, and `sizes`, the largest entry of each leaf.
    """
    factored = overrides is not None

    def init(params: Tree) -> DirectionState:
        return DirectionState(
            first_moment=_leaves.working_zeros(params),
            mean_square=None if factored else _leaves.real_zeros(params),
            factors=None if overrides is None else _kronecker.init(params, overrides),
            guard=_guard.init(params),
            age=_leaves.per_leaf(params, 0).astype(jnp.int32),
            layer=_layers.positions(params),
            count=jnp.zeros((), jnp.int32),
            size=_reduce.make_anchor(params),
        )

    def update(
        gradients: Tree, state: DirectionState, params: Tree = None, *, sizes: jax.Array, **_: Any
    ) -> tuple[Tree, DirectionState]:
        leaves, structure = jax.tree.flatten(optax.tree.cast_like(gradients, state.first_moment))
        if not leaves:
            return gradients, state
        if factored != (state.factors is not None):
            raise ValueError(
                "`auto` and `kt_adam` cannot use each other's state. Use the same optimizer as "
                "for `init`, or call `init` again."
            )
        if factored:
            _reduce.refuse_split(state.size, gradients, "`auto`")
        layers = _layers.Layers(state.layer, state.size, state.guard.bound.dtype)
        leaves, active, guard = _guard.guard(leaves, state.guard, layers, state.age, sizes)
        negligible = _NEGLIGIBLE * jax.lax.stop_gradient(guard.bound_in_units())

        # Each layer keeps its own time, so one that starts late or pauses takes no giant step.
        age = jnp.where(active, optax.safe_increment(state.age), state.age)
        time = jnp.maximum(age, 1).astype(layers.dtype)
        ramp = 0 if _is_linear_fit(leaves) else _RAMP / (time + 2 * _RAMP)
        first_weight = jnp.maximum(ramp, (1 - _MOMENTUM) / (1 - _MOMENTUM**time))
        # A short, fixed window would forget rare large gradients, and so move the optimum.
        weight = jnp.where(active, jnp.maximum((_POWER + 1) / (time + _POWER), 1 / _MAX_WINDOW), 0)

        momenta = jax.tree.leaves(state.first_moment)
        scalars = map(_leaves.entries, (first_weight, negligible))
        momenta = list(map(_advance, leaves, momenta, *scalars, strict=True))
        ahead = [
            (1 - _LOOKAHEAD) * m + _LOOKAHEAD * g for m, g in zip(momenta, leaves, strict=True)
        ]
        if overrides is not None:
            mean_square, batches = None, _layout.batches(gradients, overrides)
            clocks = map(_leaves.entries, (weight, time))
            given = _kronecker.Leaves(leaves, ahead, *clocks)
            steps, factors = _kronecker.whiten(batches, given, state.factors, state.count)
        else:
            olds, weights = jax.tree.leaves(state.mean_square), _leaves.entries(weight)
            news = (_reduce.real_product(leaf, leaf) for leaf in leaves)
            squares = list(map(_eigenbasis.blend, olds, news, weights, strict=True))
            steps, factors = list(map(_eigenbasis.adam_step, ahead, squares, strict=True)), None
            mean_square = jax.tree.unflatten(structure, squares)
        # The bases mix entries, but a frozen or unused weight must stay where it is.
        steps = [jnp.where(mean == 0, 0, step) for mean, step in zip(ahead, steps, strict=True)]

        steps, momentum = (jax.tree.unflatten(structure, part) for part in (steps, momenta))
        count = optax.safe_increment(state.count)
        return steps, DirectionState(
            momentum, mean_square, factors, guard, age, state.layer, count, state.size
        )

    return optax.GradientTransformationExtraArgs(init, update)


def _is_linear_fit(leaves: list[jax.Array]) -> bool:
    """A vector, and at most one matrix. Such fits need all the momentum from the start."""
    return sum(leaf.ndim > 1 for leaf in leaves) < 2 and any(leaf.ndim == 1 for leaf in leaves)


@jax.jit
def _advance(
    gradient: jax.Array, momentum: jax.Array, weight: jax.Array, negligible: jax.Array
) -> jax.Array:
    momentum = _eigenbasis.blend(momentum, gradient, weight)
    is_spent = jnp.abs(momentum) < negligible.astype(_leaves.real_dtype(momentum))
    return jnp.where((gradient == 0) & is_spent, 0, momentum)
