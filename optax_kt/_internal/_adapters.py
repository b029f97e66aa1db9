"""Adapts transforms of floating-point arrays to the pytrees that users have."""

import functools
from collections.abc import Callable
from typing import Any

import chex
import jax
import jax.numpy as jnp
import optax

from optax_kt._internal import _states, _unchecked_split
from optax_kt._internal._leaves import Tree, dtype_of


@jax.tree_util.register_static
class Untouched:
    """The update for a leaf without a zero, such as a PRNG key: adding it changes nothing."""

    def __radd__(self, leaf: Any) -> Any:
        return leaf

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Untouched)

    def __hash__(self) -> int:
        return 0


def _is_none(node: Any) -> bool:
    return node is None


def _is_trainable(leaf: Any) -> bool:
    if callable(leaf):
        return False
    return jnp.issubdtype(dtype_of(leaf), jnp.inexact) and 0 not in getattr(leaf, "shape", ())


def trainable(tree: Tree) -> Tree:
    """`tree` with `None` for each leaf that is empty or not floating point."""
    return jax.tree.map(lambda leaf: leaf if _is_trainable(leaf) else None, tree)


def select_like(template: Tree, tree: Tree, name: str) -> Tree:
    """The leaves of `tree` where `template` has one, after checking that they match."""
    remedy = "Pass what `init` was given, or call `init` again for the new parameters."
    expected, structure = jax.tree.flatten_with_path(template, is_leaf=_is_none)
    leaves, found = jax.tree.flatten(tree, is_leaf=_is_none)
    if found != structure:  # type: ignore[operator]
        raise ValueError(
            f"The structure of `{name}` does not match the optimizer's state: expected "
            f"{structure}, but got {found}. {remedy}"
        )

    def select(path: Any, slot: Any, leaf: Any) -> Any:
        where = f"`{name}{jax.tree_util.keystr(path)}`"
        if slot is None:
            return None
        if leaf is None or dtype_of(leaf) == jax.dtypes.float0:
            raise ValueError(f"{where} is missing. Pass zeros, or leave the leaf out of `init`.")
        if jnp.iscomplexobj(leaf) and not jnp.iscomplexobj(slot):
            raise ValueError(f"{where} is complex, but its parameter was real. {remedy}")
        try:
            chex.assert_shape(leaf, slot.shape)
        except AssertionError:
            raise ValueError(
                f"{where} has shape {jnp.shape(leaf)}, but the optimizer's state has shape "
                f"{slot.shape}. {remedy}"
            ) from None
        return jnp.asarray(leaf)

    selected = [select(*place, leaf) for place, leaf in zip(expected, leaves, strict=True)]
    return jax.tree.unflatten(structure, selected)


def _as_update(gradient: Any, param: Any, update: Any) -> Any:
    """An update that `optax.apply_updates` accepts, in the gradient's dtype as optax expects."""
    if update is not None:
        return update.astype(dtype_of(gradient)) if _is_trainable(gradient) else update
    if gradient is None:
        return None
    like = gradient if param is None else param
    has_zero = jnp.issubdtype(dtype_of(like), jnp.number) or dtype_of(like) == jnp.bool_
    return jnp.zeros_like(like) if has_zero else Untouched()


def on_trainable_leaves(
    init: Callable[[Tree], Any], update: Callable[..., tuple[Tree, Any]], template: Callable
) -> optax.GradientTransformationExtraArgs:
    """A transformation whose `init` and `update` see `None` for leaves that cannot be trained.

    `template(state)` returns a part of the state that is shaped like the parameters. Where
    they share state, `state.size` is their number, from `_reduce.make_anchor`.
    """

    def checked_update(
        updates: Tree, state: Any, params: Tree = None, **extra_args: Any
    ) -> tuple[Tree, Any]:
        with _states.reading(state, updates, params):
            gradients = select_like(template(state), updates, "grads")
            gradients = _unchecked_split.if_whole(gradients, getattr(state, "size", None))
            selected = None if params is None else select_like(template(state), params, "params")
            moves, state = update(gradients, state, selected, **extra_args)
        if params is None:
            params = jax.tree.map(lambda _: None, updates)
        return jax.tree.map(_as_update, updates, params, moves, is_leaf=_is_none), state

    return optax.GradientTransformationExtraArgs(
        lambda params: init(trainable(params)), checked_update
    )


@functools.partial(jax.jit, static_argnums=(0, 1))
def _compiled_update(
    build: Callable, static: tuple, numbers: dict, *args: Any, **extra_args: Any
) -> tuple[Tree, Any]:
    return build(*static, **numbers).update(*args, **extra_args)


def compiled(
    build: Callable[..., optax.GradientTransformation],
    *static: Any,
    uses: tuple[str, ...] = (),
    **numbers: Any,
) -> optax.GradientTransformationExtraArgs:
    """`build(*static, **numbers)`, whose update is one compiled call even outside `jax.jit`.

    The program outlives the transformation, which `optax.inject_hyperparams` rebuilds every step.
    Extra arguments, which need not be arrays, are dropped unless `uses` names them.
    """

    def update(updates: Tree, state: Any, params: Tree = None, **extra_args: Any) -> tuple:
        # An Equinox model holds functions, which `jit` would refuse.
        params = jax.tree.map(lambda leaf: None if callable(leaf) else leaf, params)
        used = {name: extra_args[name] for name in uses if name in extra_args}
        with _states.reading(state, updates, params):
            return _compiled_update(build, static, numbers, updates, state, params, **used)

    def init(params: Tree) -> Any:
        return build(*static, **numbers).init(params)

    return optax.GradientTransformationExtraArgs(init, update)
