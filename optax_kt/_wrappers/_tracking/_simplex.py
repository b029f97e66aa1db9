"""Tracking on the simplex: the followers are fixed share, at a ladder of rates."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.flatten_util import ravel_pytree

from optax_kt._internal._leaves import Tree
from optax_kt._wrappers._tracking import _referee, _unit

RATES = 2.0 ** np.arange(-8, 8)
# In round t, each follower gives the share 1 / (PATIENCE + t) of its weight back to the prior.
PATIENCE = 2.0**20
# The referee's prior: a rate near 1 is the likeliest to be best. The last entry is for `opt`.
_TRUST = np.append(np.minimum(RATES, 1 / RATES) ** 2, 1 / 16)
TRUST = _TRUST / _TRUST.sum()


class Field(NamedTuple):
    """The candidates, with the leaves of the parameters joined into one vector."""

    prior: jax.Array
    points: jax.Array  # A row for each follower, and last the wrapped optimizer's.
    referee: jax.Array
    unit: _unit.Unit


def _joined(tree: Tree) -> tuple:
    def whole(leaf: jax.Array) -> jax.Array:  # JAX cannot ravel an explicitly sharded array.
        sharding = jax.typeof(leaf).sharding
        return jax.reshard(leaf, sharding.update(spec=jax.P())) if any(sharding.spec) else leaf

    return ravel_pytree(jax.tree.map(whole, tree))


def init(params: Tree, dtype: jnp.dtype) -> Field:
    prior = _joined(params)[0].astype(dtype) if jax.tree.leaves(params) else jnp.ones(1, dtype)
    return Field(
        prior=prior,
        points=jnp.tile(prior, (len(TRUST), 1)),
        referee=_referee.init(jnp.asarray(TRUST, dtype)),
        unit=_unit.init(dtype),
    )


def _blend(field: Field) -> jax.Array:
    return jnp.sum(_referee.weights(field.referee)[:, None] * field.points, axis=0)


def _filled(losses: jax.Array, field: Field) -> jax.Array:
    """An expert with no loss, or with no prior, does as well as the blend of the others."""
    present = jnp.isfinite(losses) & (field.prior > 0)
    weights, losses = jnp.where(present, _blend(field), 0), jnp.where(present, losses, 0)
    mean = jnp.sum(weights * losses) / jnp.where(weights.sum() > 0, weights.sum(), 1)
    return jnp.where(present, losses, mean)


def _fixed_share(field: Field, losses: jax.Array, count: jax.Array) -> jax.Array:
    followers = field.points[:-1]
    # Half of the exponent's range lies on each side of 0, so that float32 holds it.
    boosted = followers * jnp.exp(jnp.asarray(RATES[:, None], losses.dtype) * (0.5 - losses[None]))
    share = 1 / (PATIENCE + count.astype(losses.dtype))
    shared = (1 - share) * boosted / boosted.sum(1, keepdims=True) + share * field.prior[None]
    return jnp.where(losses.max() > 0, shared, followers)


def play(
    opt: optax.GradientTransformation,
    losses: Tree,
    inner_state: optax.OptState,
    field: Field,
    params: Tree,
    count: jax.Array,
) -> tuple[Tree, optax.OptState, Field]:
    """Round `count`: the next weights minus `params`, and the next states."""
    dtype = field.prior.dtype
    losses, params = optax.tree.cast((losses, params), dtype)
    # `experts` returns its next weights minus the parameters that it is given.
    own, inner_state = opt.update(losses, inner_state, optax.tree.zeros_like(params))

    joined, split = _joined(losses)
    scaled, unit = _unit.measure(field.unit, _filled(joined, field), count)
    results = jnp.sum(field.points * scaled[None], axis=1)
    field = Field(
        prior=field.prior,
        points=jnp.vstack([_fixed_share(field, scaled, count), _joined(own)[0]]),
        referee=_referee.settle(field.referee, results, jnp.asarray(TRUST, dtype), count),
        unit=unit,
    )
    return optax.tree.sub(split(_blend(field)), params), inner_state, field
