"""The regret bound that one run of `kt` has earned."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from optax_kt import _inspection
from optax_kt._betting import _bettor, _marks
from optax_kt._betting._kt import KTState
from optax_kt._internal import _adapters
from optax_kt.theory._bounds import adaptive_regret_bound, regret_bound


class Certificate(NamedTuple):
    """A bound, and each reason why the regret that it bounds may not be the true one.

    Attributes:
        bound: The bound, in the units of the loss.
        clipped: A gradient exceeded its bound, and the bettor saw it clipped.
        skipped: A gradient entry was not finite, and the bettor saw 0.
        capped: A bettor came to its wealth cap, where it sees 0 for a winning coin.
        half_precision: The parameters are too coarse to follow the bets.
        long_run: There were more steps than the state's floats can count (2^24 in float32).
    """

    bound: jax.Array
    clipped: jax.Array
    skipped: jax.Array
    capped: jax.Array
    half_precision: jax.Array
    long_run: jax.Array

    @property
    def exact(self) -> jax.Array:
        """Whether `bound` holds, to rounding, for the gradients given and the steps returned."""
        return ~(self.clipped | self.skipped | self.capped | self.half_precision | self.long_run)


def certificate(state: optax.OptState, comparator: Any) -> Certificate:
    """Bounds the regret of a run of `kt` from its state, for any group and either kind of bound.

        sum over the bettors of G * regret_bound(|u|, count)            with `grad_bound`
        sum over the bettors of G * adaptive_regret_bound(|u|, v)       without

    It bounds the regret on the coins that the bettors saw, at their own bets. That is the true
    regret for convex losses if `exact` holds and nothing else changed the gradients, the updates
    or the parameters. Source: the lecture's Theorem 4; see docs/theory.md.

    Args:
        state: The state of `kt`, or any optax state that holds exactly one.
        comparator: The comparator minus the starting point, as a tree like the parameters.

    Examples:
        >>> import optax_kt
        >>> from optax_kt import theory
        >>> opt, loss = optax_kt.kt(grad_bound=1.0), lambda x: abs(x - 10)
        >>> run = theory.measured_regret(opt, 0.0, 10.0, loss, num_steps=100)
        >>> earned = theory.certificate(run.state, 10.0)
        >>> print(f"{run.regret[-1]:.2f} <= {earned.bound:.2f}", earned.exact)
        312.04 <= 312.05 True
    """
    found = [node for node in _inspection.find(state, "wealth") if isinstance(node, KTState)]
    if len(found) != 1:
        raise ValueError(
            f"`state` must hold the state of exactly one `kt`, but it holds {len(found)}. Pass "
            "the part that you want certified. `auto` and `kt_adam` have no guarantee."
        )
    run = found[0]
    offsets = _adapters.select_like(run.coin_sum, comparator, "comparator")
    norms = [jnp.abs(u).astype(run.resolution.dtype) for u in jax.tree.leaves(offsets)]
    if run.group() != "coordinate" and norms:
        per_leaf = jnp.stack([jnp.linalg.norm(u.ravel()) for u in norms])
        norms = [per_leaf if run.group() == "leaf" else jnp.linalg.norm(per_leaf)]

    if run.square_sum is None:
        bounds = [run.bound * regret_bound(u, run.count, run.initial_wealth) for u in norms]
    else:
        bounds = []
        leaves = jax.tree.leaves(run.square_sum), jax.tree.leaves(run.bound)
        for u, square_sum, bound in zip(norms, *leaves, strict=False):
            bound = _marks.plain_bound(bound) if run.group() == "coordinate" else bound
            bound = jnp.where(bound == _bettor.unknown_bound(bound.dtype), 0, bound)
            earned = adaptive_regret_bound(u, square_sum, run.initial_wealth)
            bounds.append(bound.astype(u.dtype) * earned)

    readings = _inspection.diagnostics(run)
    return Certificate(
        bound=sum(map(jnp.sum, bounds), jnp.zeros_like(run.resolution)),
        clipped=readings["clipped"] > 0,
        skipped=readings["skipped"] > 0,
        capped=readings["saturated"] > 0,
        half_precision=run.resolution > 1e-4,
        long_run=(run.count > 2**24) & (run.resolution > 1e-10) | (run.count == 2**31 - 1),
    )
