"""Sums and norms over whole leaves, also when `shard_map` has split them across devices.

`anchor` is a scalar of the optimizer's state. Devices that share it play one game.
"""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from optax_kt._internal._leaves import scalar_dtype


def varying_axes(value: Any) -> frozenset:
    """The `shard_map` axes along which `value` differs."""
    return jax.typeof(value).manual_axis_type.varying


def across_shards(collective: Callable, value: jax.Array, anchor: jax.Array) -> jax.Array:
    axes = varying_axes(value) - varying_axes(anchor)
    return collective(value, tuple(sorted(axes))) if axes else value


def _entries(tree: Any) -> int:
    return sum(math.prod(getattr(leaf, "shape", ())) for leaf in jax.tree.leaves(tree)) % 2**31


def make_anchor(params: Any) -> jax.Array:
    """The number of parameters, for an optimizer whose parameters share state."""
    arrays = (leaf for leaf in jax.tree.leaves(params) if isinstance(leaf, jax.Array))
    if any(map(varying_axes, arrays)):
        # Here nothing tells the shards of one model from a model on each device.
        raise ValueError(
            "This optimizer shares state between parameters, so `init` cannot run inside "
            "`shard_map` on split `params`. Call `init` outside, and pass the state in."
        )
    return jnp.array(_entries(params), jnp.int32)


def refuse_split(anchor: jax.Array, gradients: Any, subject: str) -> None:
    """For optimizers that cannot work on shards."""
    if any(varying_axes(leaf) - varying_axes(anchor) for leaf in jax.tree.leaves(gradients)):
        raise ValueError(
            f"{subject} needs whole `params`, but `shard_map` has split them. Call `update` "
            "outside `shard_map`: under `jax.jit`, it accepts sharded arrays."
        )


@jax.custom_jvp
def _sums_and_maxima(sums: list, maxima: list) -> list[jax.Array]:
    """XLA's CPU back end fuses a joint reduction with its inputs; `jnp.sum` would store them."""
    arrays = (*sums, *maxima)
    joins = [jax.lax.add] * len(sums) + [jax.lax.max] * len(maxima)

    def join_all(left: tuple, right: tuple) -> tuple:
        return tuple(join(a, b) for join, a, b in zip(joins, left, right, strict=True))

    zeros = tuple(np.zeros((), array.dtype) for array in arrays)
    return list(jax.lax.reduce(arrays, zeros, join_all, tuple(range(arrays[0].ndim))))


@_sums_and_maxima.defjvp
def _sums_and_maxima_jvp(primals: tuple, tangents: tuple) -> tuple[list, list]:
    """JAX cannot differentiate a joint reduction that includes integers."""

    def separately(sums: list, maxima: list) -> list[jax.Array]:
        return [*(array.sum(dtype=array.dtype) for array in sums), *map(jnp.max, maxima)]

    return jax.jvp(separately, primals, tangents)


def jointly(anchor: jax.Array, *, sums: list, maxima: list) -> list[jax.Array]:
    """In one pass, sums some arrays and takes the maximum of others, which are at least 0."""
    collectives = [jax.lax.psum] * len(sums) + [jax.lax.pmax] * len(maxima)
    totals = _sums_and_maxima(sums, maxima)
    return [across_shards(*pair, anchor) for pair in zip(collectives, totals, strict=True)]


def real_product(left: jax.Array, right: jax.Array) -> jax.Array:
    """The elementwise inner product, with a complex entry as a vector of two reals."""
    return jnp.real(jnp.conj(left) * right)


def total(leaf: jax.Array, anchor: jax.Array) -> jax.Array:
    return across_shards(jax.lax.psum, jnp.sum(leaf), anchor)


def peak(leaf: jax.Array, anchor: jax.Array) -> jax.Array:
    return across_shards(jax.lax.pmax, jnp.max(leaf), anchor)


def dot(left: jax.Array, right: jax.Array, anchor: jax.Array) -> jax.Array:
    return total(real_product(left, right), anchor)


def tree_dot(left: Any, right: Any, anchor: jax.Array) -> jax.Array:
    dots = jax.tree.map(lambda a, b: dot(a, b, anchor), left, right)
    dtype = scalar_dtype(left)
    return sum((value.astype(dtype) for value in jax.tree.leaves(dots)), jnp.zeros((), dtype))


@jax.jit
def survey(gradient: jax.Array, anchor: jax.Array) -> list[jax.Array]:
    """How many entries are not finite, and the largest of the others."""
    skipped = (~jnp.isfinite(gradient)).astype(jnp.int32)
    return jointly(anchor, sums=[skipped], maxima=[jnp.abs(finite_part(gradient))])


def safe_sqrt(square: jax.Array) -> jax.Array:
    """A square root that is 0, with derivative 0, at and below 0."""
    positive = square > 0
    return jnp.where(positive, jnp.sqrt(jnp.where(positive, square, 1)), 0)


def finite_part(gradient: jax.Array) -> jax.Array:
    """A non-finite entry is no coin."""
    return jnp.where(jnp.isfinite(gradient), gradient, 0)


def divide(leaf: jax.Array, scale: jax.Array) -> jax.Array:
    """`leaf / scale` for a real `scale`, in the leaf's dtype."""
    scale = scale.astype(jnp.finfo(leaf.dtype).dtype)
    if jnp.iscomplexobj(leaf):  # Complex division squares the divisor, which may overflow.
        return jax.lax.complex(leaf.real / scale, leaf.imag / scale)
    return leaf / scale
