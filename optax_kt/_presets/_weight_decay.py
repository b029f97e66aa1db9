"""Decoupled weight decay for the presets.

A mask or a schedule cannot pass into a compiled function as it is. So they are resolved outside, on
the user's own tree, to a rate for each leaf, which travels inward as the extra argument
`decay_rates`.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax.typing import ArrayLike

from optax_kt._internal import _arguments
from optax_kt._internal._leaves import Tree


def decay_weights() -> optax.GradientTransformationExtraArgs:
    """Adds `-rate * params` to descent steps."""

    def update(
        steps: Tree, state: optax.EmptyState, params: Tree, *, decay_rates: Tree = None, **_: Any
    ) -> tuple[Tree, optax.EmptyState]:
        if decay_rates is None:
            return steps, state

        def decay(step: Any, param: Any, rate: Any) -> Any:
            return None if step is None else step - jnp.asarray(rate, step.dtype) * param

        return jax.tree.map(decay, steps, params, decay_rates, is_leaf=lambda x: x is None), state

    return optax.GradientTransformationExtraArgs(optax.init_empty_state, update)


def first_rate(weight_decay: ArrayLike | optax.Schedule) -> ArrayLike:
    """The rate of the first step, checked."""
    rate = weight_decay(0) if callable(weight_decay) else weight_decay
    _arguments.check_scalar(
        "weight_decay",
        rate,
        lambda rate: 0 <= rate < float("inf"),
        "a finite number, at least 0, or a schedule of such",
        "Use 0 for no decay.",
    )
    return rate


def with_decay_rates(
    make: Callable[[ArrayLike], optax.GradientTransformationExtraArgs],
    weight_decay: ArrayLike | optax.Schedule,
    mask: Any,
) -> optax.GradientTransformationExtraArgs:
    """`make(rate)` at each step's rate, handed the rates that `decay_weights` needs."""
    opt = make(first_rate(weight_decay))

    def update(updates: Tree, state: Any, params: Tree = None, **_: Any) -> tuple[Tree, Any]:
        current, rate = opt, weight_decay
        if callable(rate):
            # Without `steps`, it is not this optimizer's state, and `update` will say so.
            rate = rate(state.steps() if hasattr(state, "steps") else 0)
            current = make(rate)
        elif not _arguments.is_traced(rate) and rate == 0:
            return opt.update(updates, state, params)
        _arguments.require_params(params, "`weight_decay`")
        return current.update(updates, state, params, decay_rates=_rates(rate, mask, params))

    return optax.GradientTransformationExtraArgs(opt.init, update)


def _rates(weight_decay: ArrayLike, mask: Any, params: Tree) -> Tree:
    # An Equinox module of booleans is callable too, but its leaves are not.
    if any(map(callable, jax.tree.leaves(mask))):
        mask = mask(params)

    def spread(decays: Any, subtree: Tree) -> Tree:
        return jax.tree.map(lambda _: weight_decay if decays else 0.0, subtree)

    try:
        return jax.tree.map(spread, True if mask is None else mask, params)
    except ValueError as error:
        raise ValueError(
            "`mask` does not match `params`. Give booleans in a tree like them or a prefix of it, "
            f"or a function that returns one. {error}"
        ) from None
