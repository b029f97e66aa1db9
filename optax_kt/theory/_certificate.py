"""A bound on the true regret of one run of `kt`."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from optax_kt import _inspection
from optax_kt._betting import _ledger
from optax_kt._betting._bettor import FIRST_RELEASE, Bettor
from optax_kt._betting._kt import KTState
from optax_kt._betting._vector import dot
from optax_kt._internal import _adapters
from optax_kt.theory._bounds import adaptive_regret_bound, regret_bound
from optax_kt.theory._potentials import granted


class Certificate(NamedTuple):
    """A bound on the true regret, and what happened in the run.

    Attributes:
        bound: The bound, in the units of the loss. It is infinite if the state cannot tell.
        clipped: A gradient exceeded its bound, and the bettor saw it clipped.
        skipped: A gradient entry was not finite. `bound` counts it as 0.
        capped: A bettor came to its wealth cap, and refused a winning coin.
        half_precision: The parameters are too coarse to follow the bets closely.
        long_run: There were more steps than the state's floats can count (2^24 in float32).
        on_coins: The theorem's bound for the coins that the bettors saw, in exact arithmetic.
            `bound` is this plus what clipping, the cap and rounding may have cost.
    """

    bound: jax.Array
    clipped: jax.Array
    skipped: jax.Array
    capped: jax.Array
    half_precision: jax.Array
    long_run: jax.Array
    on_coins: jax.Array

    @property
    def exact(self) -> jax.Array:
        """Whether `bound` is finite, and about all of the gradients that were given."""
        return jnp.isfinite(self.bound) & ~self.skipped


def certificate(state: optax.OptState, comparator: Any) -> Certificate:
    """Bounds the regret of a run of `kt` from its state, for any group and either kind of bound.

        sum over the steps of <gradient, params - start - comparator>  <=  bound

    This holds for any gradients, with non-finite entries counted as 0, if `params` began at what
    `init` was given and changed only by `optax.apply_updates` of this optimizer's updates. For
    convex losses, the left side is at least the regret. Source: the lecture's Theorem 4, and this
    project's accounts of clipping and rounding; see docs/theory.md.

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
    return _certify(found[0], _adapters.select_like(found[0].coin_sum, comparator, "comparator"))


@jax.jit
def _certify(run: KTState, comparator: Any) -> Certificate:
    ledger, dtype = run.ledger, run.resolution.dtype
    with jax.numpy_dtype_promotion("standard"):
        offsets = run.partition(comparator)
        accounts = [_account(run, *pair) for pair in zip(run.bettors(), offsets, strict=True)]
        on_coins, booked, bounds, weighted = jnp.array([[0] * 4, *accounts], dtype).sum(0)
        farthest = jnp.array([0, *(abs(offset).max() for offset in offsets)], dtype).max()

    # A coin sum is at most the number of steps, and is rounded once in each.
    steps, error = run.count.astype(dtype), _ledger.resolution(run.coin_sum) / 2
    sum_error = error * steps * (steps + 5) / 2
    rounding = bounds * ledger.rounding_loss + weighted * sum_error
    per_missed = farthest * (1 + sum_error) + run.initial_wealth + ledger.rounding_loss
    clipping = ledger.missed_loss + ledger.missed * per_missed
    # The ledger's own sums were rounded too.
    terms = steps + 8 + (0 if run.size is None else run.size.astype(dtype))
    slack = (1 + 2 * error * terms) ** 2
    bound = jnp.maximum(on_coins, booked + slack * rounding) + slack * clipping

    overflowed = jnp.stack([*ledger, bounds]).max() > jnp.finfo(dtype).max / 8
    uncounted = run.count == jnp.iinfo(run.count.dtype).max
    return Certificate(
        bound=jnp.where(overflowed | uncounted | jnp.isnan(bound), jnp.inf, bound),
        clipped=run.tally.clipped,
        skipped=run.tally.skipped > 0,
        capped=run.tally.capped,
        half_precision=run.resolution > 1e-4,
        long_run=(run.count > 2**24) & (run.resolution > 1e-10) | uncounted,
        on_coins=on_coins,
    )


def _account(run: KTState, bettor: Bettor, offset: Any) -> list[jax.Array]:
    """Sums over the bettors, each weighted by its bound.

    They are: the theorem's bound, the regret that wealth and coin sum show, 1, and `|offset|`.
    """
    norm, given = abs(offset), run.initial_wealth.astype(bettor.wealth.dtype)
    if bettor.square_sum is None:
        bound, promised = bettor.bound, regret_bound(norm, bettor.count, given)
    else:
        bound = jnp.where(bettor.square_sum > 0, bettor.bound, 0)
        promised = adaptive_regret_bound(norm, bettor.square_sum, given)
        given *= FIRST_RELEASE + granted(bettor.square_sum, FIRST_RELEASE)
    booked = given - bettor.wealth + dot(offset, bettor.coin_sum)
    return [jnp.sum(bound * term) for term in (promised, booked, jnp.ones_like(norm), norm)]
