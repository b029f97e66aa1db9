"""Refuses parameters that `shard_map(..., check_vma=False)` has split.

While tracing, they look just like whole ones under `pmap`. Only the state's count of the
parameters can tell, so the error comes at run time.
"""

from typing import Any

import jax
import jax.numpy as jnp

from optax_kt._internal import _reduce
from optax_kt._internal._leaves import Tree


def _report(is_split: Any) -> Any:
    if is_split.any():
        raise ValueError(
            "`shard_map(..., check_vma=False)` has split `params` that share optimizer state. "
            "Use `check_vma=True`, or call `update` outside `shard_map`."
        )
    return is_split


def _reported(is_split: jax.Array) -> jax.Array:
    return jax.pure_callback(_report, is_split, is_split, vmap_method="expand_dims")


def if_whole(gradients: Tree, size: jax.Array | None) -> Tree:
    """`gradients`, after checking that they have `size` entries. `None` allows any split."""
    axes = jax.sharding.get_abstract_mesh().manual_axes
    if size is None or not axes or _reduce.varying_axes(jax.lax.axis_index(axes[0])):
        return gradients
    is_split = size != _reduce.make_anchor(gradients)
    is_split = jax.lax.cond(is_split, _reported, lambda is_split: is_split, is_split)
    # The step depends on the callback's result, so JAX cannot drop the call.
    return jax.tree.map(lambda leaf: jnp.where(is_split, 0, leaf), gradients)
