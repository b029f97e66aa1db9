"""Reads the library's states wherever other transformations have nested them."""

import functools
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import optax

from optax_kt._internal import _tally
from optax_kt._internal._leaves import Tree


def find(state: optax.OptState, attribute: str, *, nested: bool = True) -> Iterator[Any]:
    """The library's states that have `attribute`, outermost first."""

    def matches(node: Any) -> bool:
        return type(node).__module__.startswith("optax_kt.") and hasattr(node, attribute)

    for node in jax.tree.leaves(state, is_leaf=matches):
        if matches(node):
            yield node
            if nested:
                yield from find(tuple(node), attribute)


def eval_params(state: optax.OptState, params: Tree) -> Tree:
    """The weights to evaluate or ship: the average where an optimizer keeps one, else `params`.

    Args:
        state: Any optax state. Averages are found inside chains, masks, partitions and wrappers.
        params: The parameters that go with `state`.

    Returns:
        A tree like `params`. Keep training from `params`, not from this.

    Examples:
        >>> import jax.numpy as jnp, optax, optax_kt
        >>> opt = optax_kt.averaged(optax.sgd(1.0), power=0, interpolation=0)
        >>> x = jnp.zeros(())
        >>> update, state = opt.update(jnp.array(-1.0), opt.init(x), x)
        >>> print(optax_kt.eval_params(state, x + update))
        0.5
    """
    # Paths, unlike structures, still agree after masking and inside Flax NNX variables.
    leaves = dict(jax.tree.leaves_with_path(params))

    def param_like(path: Any, slot: jax.Array) -> jax.Array:
        if path not in leaves or jnp.shape(leaves[path]) != slot.shape:
            raise ValueError(
                f"`params{jax.tree_util.keystr(path)}` should have shape {slot.shape}. Call "
                "`eval_params(state, params)` with the parameters that `state` is training."
            )
        return jnp.asarray(leaves[path]).astype(slot.dtype)

    params_like = functools.partial(jax.tree.map_with_path, param_like)
    offsets = {
        path: offset
        for node in find(state, "offset_to_average", nested=False)
        for path, offset in jax.tree.leaves_with_path(node.offset_to_average(params_like))
    }
    if not offsets:
        return params

    def shift(path: Any, leaf: Any) -> Any:
        if path not in offsets:
            return leaf
        return (param_like(path, offsets[path]) + offsets[path]).astype(jnp.asarray(leaf).dtype)

    return jax.tree.map_with_path(shift, params)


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
