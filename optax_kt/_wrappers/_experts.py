"""Learning with expert advice: one bettor for each expert."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.typing import ArrayLike

from optax_kt._betting import _bettor
from optax_kt._betting._bettor import Bettor, Terms
from optax_kt._internal import _adapters, _arguments, _leaves, _reduce, _tally
from optax_kt._internal._leaves import Tree

_each = jax.tree.map


class ExpertsState(NamedTuple):
    """The state of `experts`. The first four fields are shaped like the parameters.

    Attributes:
        prior: The first value of the parameters.
        wealth: What each expert's bettor owns. Its mean under the prior never exceeds 1.
        coin_sum: The sum of each bettor's coins.
        square_sum: The sum of their squares; `None` if the range is given.
        bound: The given range, or the learned bound on the coins.
        count: The number of rounds.
        tally: Skipped, clipped and capped rounds. Read it through `diagnostics`.
        size: The number of experts.
    """

    prior: Tree
    wealth: Tree
    coin_sum: Tree
    square_sum: Tree
    bound: jax.Array
    count: jax.Array  # type: ignore[assignment]
    tally: _tally.Tally
    size: jax.Array

    def tallies(self) -> list[_tally.Tally]:
        return [self.tally]


def experts(*, loss_range: ArrayLike | None = None) -> optax.GradientTransformationExtraArgs:
    """Learns a probability vector over experts. Pass their losses as the gradient.

    Expert `i` has a bettor whose coin is the mixture's loss minus its own, over the range, and
    floored at 0 while its bet is not positive. The weights are proportional to
    `prior * max(bet, 0)`, or to the prior if all of those are 0. The prior is the value that
    `init` is given; all of its entries together sum to 1.

    Guarantee: `loss_range * theory.experts_regret_bound` if the range is given. Otherwise, the
    final `state.bound` times `theory.adaptive_experts_regret_bound`. A round that exceeded the
    bound counts with its losses scaled down to it. An expert whose loss is not finite sits the
    round out.

    Args:
        loss_range: The largest gap between two losses in one round, or `None` to learn it: the
            first round sets it, and a larger gap doubles it.

    Returns:
        A transformation whose `update` needs `params`, and returns the next weights minus them.

    Examples:
        >>> import jax.numpy as jnp, optax, optax_kt
        >>> opt, weights = optax_kt.experts(), jnp.full(4, 0.25)
        >>> losses = jnp.array([0.9, 0.1, 0.8, 0.7])
        >>> update, state = opt.update(losses, opt.init(weights), weights)
        >>> print(optax.apply_updates(weights, update))
        [0. 1. 0. 0.]

    References:
        Orabona and Pál, "Coin Betting and Parameter-Free Online Learning", 2016.
    """
    if loss_range is not None:
        _arguments.check_positive("loss_range", loss_range, "Leave it out to have it learned.")
    return _adapters.compiled(_build, loss_range=loss_range)


def _check_prior(params: Tree) -> None:
    leaves = jax.tree.leaves(params)
    abstract = any(isinstance(leaf, jax.ShapeDtypeStruct) for leaf in leaves)
    if not leaves or abstract or _arguments.is_traced(params):
        return
    prior = np.concatenate([np.ravel(leaf) for leaf in leaves]).astype(np.complex128)
    tolerance = max(2 * float(jnp.finfo(_leaves.narrowest_dtype(params)).eps), 1e-5)
    total, least = prior.real.sum(), prior.real.min()
    if any(map(jnp.iscomplexobj, leaves)) or not (least >= 0 and abs(total - 1) <= tolerance):
        raise ValueError(
            "The `params` given to `init` are the prior, and must be real probabilities, but they "
            f"sum to {total:g} and the least is {least:g}. Use `jnp.full(n, 1 / n)` for no "
            "preference, or divide non-negative weights by their sum."
        )


def _over_experts(reduce: Callable, tree: Tree) -> jax.Array:
    return reduce(jnp.stack([reduce(leaf) for leaf in jax.tree.leaves(tree)]))


def _each_bettor(function: Callable, state: ExpertsState, *trees: Tree) -> Tree:
    """`function(bettor, *leaves)` for each leaf."""
    count = state.count.astype(state.bound.dtype)

    def apply(wealth: jax.Array, coin_sum: jax.Array, square_sum: Any, *leaves: jax.Array) -> Any:
        square_sum = None if state.square_sum is None else square_sum
        return function(Bettor(wealth, coin_sum, square_sum, count, state.bound), *leaves)

    squares = state.coin_sum if state.square_sum is None else state.square_sum
    return _each(apply, state.wealth, state.coin_sum, squares, *trees)


def _weights(prior: Tree, bets: Tree, present: Tree) -> Tree:
    """The mixture of the experts that are present; zeros if there is none."""
    backed = _each(lambda here, bet: here & (bet > 0), present, bets)
    any_backed = _over_experts(jnp.any, backed)

    # In log space, because a small prior times a small bet underflows.
    def logit(prior: jax.Array, bet: jax.Array, here: jax.Array, backed: jax.Array) -> jax.Array:
        value = jnp.log(jnp.where(here, prior, 1)) + jnp.log(jnp.where(backed, bet, 1))
        return jnp.where(jnp.where(any_backed, backed, here), value, -jnp.inf)

    logits = _each(logit, prior, bets, present, backed)
    top = _reduce.finite_part(_over_experts(jnp.max, logits))
    shares = _each(lambda logit: jnp.exp(logit - top), logits)
    total = _over_experts(jnp.sum, shares)
    return _leaves.scaled(1 / jnp.where(total > 0, total, 1), shares)


def _regrets(losses: Tree, prior: Tree, bets: Tree) -> Tree:
    """The mixture's loss minus each expert's, floored at 0 for those that are not backed."""
    present = _each(lambda loss, share: jnp.isfinite(loss) & (share > 0), losses, prior)
    largest = float(jnp.finfo(_leaves.scalar_dtype(prior)).max) / 4
    losses = _each(
        lambda x, here: jnp.where(here, x.clip(-largest, largest), largest), losses, present
    )
    # A large offset common to all losses would drown their differences in the mixture's sum.
    least = _over_experts(jnp.min, losses)
    gaps = _each(lambda loss: loss - least, losses)
    mixture = _over_experts(jnp.sum, optax.tree.mul(_weights(prior, bets, present), gaps))

    def regret(gap: jax.Array, bet: jax.Array, here: jax.Array) -> jax.Array:
        return jnp.where(here & ((bet > 0) | (gap < mixture)), mixture - gap, 0)

    return _each(regret, gaps, bets, present)


def _play(losses: Tree, state: ExpertsState) -> tuple[Tree, ExpertsState]:
    """One round: the next weights and state."""
    stakes = _each_bettor(_bettor.bet, state)
    regrets = _regrets(losses, state.prior, stakes)
    # One unit for all coins, so that what some bettors win the others lose.
    size = _over_experts(jnp.max, _each(jnp.abs, regrets))

    # No cap is needed: an expert's wealth is at most 1 over its prior.
    def play(bettor: Bettor, stake: jax.Array, regret: jax.Array) -> Bettor:
        bettor = _bettor.first_bound(bettor, size)
        bettor = _bettor.settle(bettor, stake, regret / jnp.maximum(size, bettor.bound))
        if bettor.square_sum is None:
            return bettor
        return _bettor.double_bound(bettor, size > bettor.bound, Terms())

    bettors = _each_bettor(play, state, stakes, regrets)
    after = jax.tree.transpose(jax.tree.structure(state.prior), None, bettors)
    clipped = size > state.bound * (1 + 1e-6)
    tallies = [
        _tally.Tally(_reduce.survey(loss, state.size)[0], clipped, jnp.array(False))
        for loss in jax.tree.leaves(losses)
    ]
    state = state._replace(
        wealth=after.wealth,
        coin_sum=after.coin_sum,
        square_sum=after.square_sum,
        bound=jax.tree.leaves(after.bound)[0],
        count=optax.safe_increment(state.count),
        tally=_tally.add(state.tally, tallies),
    )
    present = _each(lambda share: share > 0, state.prior)
    return _weights(state.prior, _each_bettor(_bettor.bet, state), present), state


def _build(*, loss_range: ArrayLike | None) -> optax.GradientTransformationExtraArgs:
    def init(params: Tree) -> ExpertsState:
        _check_prior(params)
        dtype = _leaves.scalar_dtype(params)
        bound = _bettor.unknown_bound(dtype) if loss_range is None else loss_range
        params = optax.tree.cast(_leaves.working_copy(params), dtype)
        return ExpertsState(
            prior=params,
            wealth=optax.tree.ones_like(params),
            coin_sum=_leaves.working_zeros(params),
            square_sum=_leaves.working_zeros(params) if loss_range is None else None,
            bound=jnp.array(bound, dtype),
            count=jnp.zeros((), jnp.int32),
            tally=_tally.empty(),
            size=_reduce.make_anchor(params),
        )

    def update(losses: Tree, state: ExpertsState, params: Tree) -> tuple[Tree, ExpertsState]:
        if not jax.tree.leaves(losses):
            return losses, state
        _arguments.require_params(params, "`experts`")
        _reduce.refuse_split(state.size, losses, "`experts`")
        if loss_range is not None:
            state = state._replace(bound=jnp.asarray(loss_range, state.bound.dtype))
        weights, state = _play(optax.tree.cast_like(losses, state.prior), state)
        return optax.tree.sub(weights, optax.tree.cast_like(params, weights)), state

    return _adapters.on_trainable_leaves(init, update, lambda state: state.prior)
