"""Finds the library's states in a saved one, and migrates those that need it."""

from typing import Any

import jax
import optax

from optax_kt._internal import _arguments
from optax_kt._internal._leaves import Tree
from optax_kt._upgrade import _from_0_1, _kt_from_0_1, _saved
from optax_kt._upgrade._saved import Saved

_MIGRATIONS = _from_0_1.MIGRATIONS | _kt_from_0_1.MIGRATIONS


def upgrade(saved: Any, opt: optax.GradientTransformation, params: Tree) -> optax.OptState:
    """Today's state of `opt`, from one that any release has saved.

    The count, `eval_params`, the tallies and what was learned carry over. States are found inside
    chains and wrappers; those of other libraries, and current ones, pass through.

    Args:
        saved: What Orbax or `flax.serialization.msgpack_restore` returns without a target, or the
            bytes of a pickle of the state. A pickle may hold only arrays and the state's classes.
        opt: The optimizer, built as it was for the saved run.
        params: The parameters that were saved with the state. The result is sharded like them.

    Examples:
        >>> import pickle, jax.numpy as jnp, optax_kt
        >>> opt, x = optax_kt.kt(), jnp.zeros(2)
        >>> data = pickle.dumps(opt.update(jnp.ones(2), opt.init(x))[1])
        >>> print(optax_kt.upgrade(data, opt, x).count)
        1
    """
    fresh = _arguments.as_optimizer("opt", opt).init(params)
    if isinstance(saved, bytes):
        if not saved.startswith(b"\x80") or not saved.endswith(b"."):
            raise ValueError(
                "`saved` is bytes, but no pickle. If Flax wrote them, pass "
                "`flax.serialization.msgpack_restore(saved)`."
            )
        saved = _saved.unpickled(saved, fresh, _from_0_1.CLASSES)
    whole = _saved.flattened(saved)
    unread = set(whole.arrays)

    def reopen(part: Saved, template: Tree) -> Tree:
        def is_whole(node: Any) -> bool:
            return type(node) in _MIGRATIONS

        def open_node(path: jax.tree_util.KeyPath, node: Any) -> Any:
            here = part.at(*_saved.names(path))
            if not is_whole(node):
                unread.discard(here.place)
                return here.like(node)
            is_old, migrate = _MIGRATIONS[type(node)]
            if not is_old(here):
                return type(node)(**reopen(here, node._asdict()))
            unread.difference_update([k for k in unread if k[: len(here.place)] == here.place])
            return jax.tree.map(_saved.placed, migrate(here, node, reopen), node)

        return jax.tree.map_with_path(open_node, template, is_leaf=is_whole)

    state = reopen(whole, fresh)
    if unread:
        lost = "/".join(min(unread))
        raise ValueError(f"The state of `opt` has no place for the saved `{lost}`. {_saved.REMEDY}")
    return state
