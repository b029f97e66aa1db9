"""Finds the library's states, and says what went wrong when something else is in their place."""

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any

import jax

# In every release, a state that has an average or a bettor holds one of these sets of fields.
_TELLTALE_FIELDS = ({"coin_sum", "count"}, {"gap", "interpolation", "count"})

_CLASSES_LOST = (
    "A checkpoint that was restored without a target is like that: open it with "
    "`optax_kt.upgrade(saved, opt, params)`. So is `nnx.state(optimizer)`: pass "
    "`optimizer.opt_state` instead."
)


def _is_own(node: Any) -> bool:
    return type(node).__module__.startswith("optax_kt.") and isinstance(node, tuple)


def _holds_own(tree: Any) -> bool:
    return any(map(_is_own, jax.tree.leaves(tree, is_leaf=_is_own)))


def _has_lost_its_class(node: Any) -> bool:
    return isinstance(node, Mapping) and any(node.keys() >= names for names in _TELLTALE_FIELDS)


def find(state: Any, attribute: str, *, nested: bool = True) -> Iterator[Any]:
    """The library's states that have `attribute`, outermost first."""

    def matches(node: Any) -> bool:
        return _is_own(node) and hasattr(node, attribute)

    for node in jax.tree.leaves(state, lambda node: matches(node) or _has_lost_its_class(node)):
        if _has_lost_its_class(node):
            raise TypeError(f"`state` has mappings in place of its classes. {_CLASSES_LOST}")
        if matches(node):
            yield node
            if nested:
                yield from find(tuple(node), attribute)


def check_order(call: str, *others: Any) -> None:
    """Raises if the state is among the `others`, the arguments that should hold none."""
    if _holds_own(others):
        raise TypeError(f"The optimizer's state is in another argument's place. Call `{call}`.")


@contextlib.contextmanager
def reading(state: Any, *others: Any) -> Iterator[None]:
    """Around an `update`: refuses a `state` that its `init` cannot have returned."""
    call = "opt.update(grads, state, params)"
    mismatch = f"`state` is a `{type(state).__name__}`, which this optimizer's `init` never returns"
    if not _holds_own(state):
        check_order(call, *others)
        raise TypeError(f"{mismatch}. {_CLASSES_LOST} Otherwise, check the call: `{call}`.")
    try:
        yield
    except AttributeError as error:
        if type(error.obj) is not type(state):
            raise
        raise TypeError(
            f"{mismatch}. Use the optimizer that made the state, or call `init` again."
        ) from None
