"""Reads the library's states wherever other transformations have nested them."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax.flatten_util import ravel_pytree
from jax.tree_util import KeyPath

from optax_kt._internal import _tally
from optax_kt._internal._leaves import Tree
from optax_kt._internal._states import check_order, find


def eval_params(state: optax.OptState, params: Tree) -> Tree:
    """The weights to evaluate or ship: the average where an optimizer keeps one, else `params`.

    Args:
        state: Any optax state. Averages are found inside chains, masks, partitions and wrappers.
        params: The parameters that go with `state`.

    Returns:
        A tree like `params`. Keep training from `params`, not from this. Under
        `optax.lookahead`, both `fast` and `slow` are the average.

    Examples:
        >>> import jax.numpy as jnp, optax, optax_kt
        >>> opt = optax_kt.averaged(optax.sgd(1.0), power=0, interpolation=0)
        >>> x = jnp.zeros(())
        >>> update, state = opt.update(jnp.array(-1.0), opt.init(x), x)
        >>> print(optax_kt.eval_params(state, x + update))
        0.5
    """
    check_order("eval_params(state, params)", params)
    averages = list(find(state, "offset_to_average", nested=False))
    if isinstance(params, optax.LookaheadParams):
        leaves = _averaged(averages, params.fast)
        return optax.LookaheadParams(*(_with_leaves(weights, leaves) for weights in params))
    return _with_leaves(params, _averaged(averages, params))


def _with_leaves(tree: Tree, leaves: dict[KeyPath, jax.Array]) -> Tree:
    return jax.tree.map_with_path(leaves.get, tree) if leaves else tree


def _averaged(states: list, params: Tree) -> dict[KeyPath, jax.Array]:
    """The average of each leaf of `params` that has one in `states`."""
    # Paths, unlike structures, still agree after masking and inside Flax NNX variables.
    leaves = dict(jax.tree.leaves_with_path(params))

    def has_leaf(path: KeyPath, slot: jax.Array) -> bool:
        return path in leaves and jnp.shape(leaves[path]) == slot.shape

    def param_like(path: KeyPath, slot: jax.Array) -> jax.Array:
        if has_leaf(path, slot):
            return jnp.asarray(leaves[path]).astype(slot.dtype)
        # The state under `optax.flatten` is for one vector of all the leaves.
        if not path and slot.shape == (sum(map(jnp.size, leaves.values())),):
            return ravel_pytree(params)[0].astype(slot.dtype)
        raise ValueError(
            f"`params{jax.tree_util.keystr(path)}` should have shape {slot.shape}. Call "
            "`eval_params(state, params)` with the parameters that `state` is training. If "
            "`optax.flatten` gets only some of them, pass just those, and their part of `state`."
        )

    params_like = functools.partial(jax.tree.map_with_path, param_like)
    averages = {}
    for state in states:
        for path, offset in jax.tree.leaves_with_path(state.offset_to_average(params_like)):
            average = param_like(path, offset) + offset
            if has_leaf(path, offset):
                averages[path] = average.astype(jnp.asarray(leaves[path]).dtype)
            else:
                flat, unravel = ravel_pytree(params)
                averages |= jax.tree.leaves_with_path(unravel(average.astype(flat.dtype)))
    return averages


@jax.jit
def diagnostics(state: optax.OptState) -> dict[str, jax.Array]:
    """Scalars for a logger, pooled over all of the library's optimizers in `state`.

    | Key | Meaning |
    |---|---|
    | `count` | Steps taken. |
    | `min_wealth`, `max_wealth` | The poorest and the richest bettor's wealth. |
    | `skipped` | Non-finite gradient entries so far. |
    | `clipped` | 1 if a gradient has exceeded its bound, else 0. |
    | `saturated` | 1 if a bettor has come to its wealth cap, else 0. |
    | `step_size` | The learned step size, before any schedule: the geometric mean over leaves. |
    | `rate` | Likewise, what the last step really used, after the warm-up and the decay. |
    | `min_rate`, `max_rate` | The least and the greatest of those rates over the layers. |

    Layers that have had no gradient yet are left out of the last four. A second optimizer that bets
    on step sizes has `step_size_2`, `rate_2` and so on.

    Args:
        state: Any optax state.

    Returns:
        The keys that apply; none if `state` holds no bettor.

    Examples:
        >>> import jax.numpy as jnp, optax_kt
        >>> opt = optax_kt.kt()
        >>> _, state = opt.update(jnp.array([1.0, jnp.nan]), opt.init(jnp.zeros(2)))
        >>> print(optax_kt.diagnostics(state)["skipped"])
        1
    """
    bettors = list(find(state, "wealth"))
    if not bettors:
        return {}
    tallies = [tally for node in find(state, "tallies") for tally in node.tallies()]
    total = _tally.add(_tally.empty(), map(_tally.pool, tallies))
    readings = {
        "count": jnp.max(jnp.stack([node.count for node in bettors])),
        "skipped": total.skipped,
        "clipped": total.clipped.astype(jnp.int32),
        "saturated": total.capped.astype(jnp.int32),
    }
    wealths = jax.tree.leaves([node.wealth for node in bettors])
    if wealths:
        readings["min_wealth"] = jnp.min(jnp.stack([w.min().astype(float) for w in wealths]))
        readings["max_wealth"] = jnp.max(jnp.stack([w.max().astype(float) for w in wealths]))
    for number, node in enumerate(find(state, "step_size"), start=1):
        suffix = "" if number == 1 else f"_{number}"
        readings |= {key + suffix: value for key, value in _step_sizes(node).items()}
    return readings


def _step_sizes(bettors: Any) -> dict[str, jax.Array]:
    started, rate = bettors.age[...] > 0, bettors.rate[...]
    counted = started | ~started.any()
    return {
        "step_size": jnp.exp(jnp.log(bettors.step_size[...]).mean(where=counted)),
        "rate": jnp.exp(jnp.log(rate).mean(where=counted)),
        "min_rate": rate.min(where=counted, initial=jnp.inf),
        "max_rate": rate.max(),
    }
