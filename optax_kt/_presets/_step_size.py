"""One bettor that sets another optimizer's step size."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax.typing import ArrayLike

from optax_kt._betting import _bettor
from optax_kt._betting._bettor import Bettors
from optax_kt._internal import _adapters, _arguments, _leaves, _reduce, _tally
from optax_kt._internal._leaves import Tree
from optax_kt._internal._passes import new_pass, stored

# The coin shrinks by orders of magnitude as training converges, so its bound has to follow.
_BOUND_DECAY = 0.999
# Only up to this age: a bound that fell for ever would make any lag in the feedback oscillate.
_BOUND_DECAY_AGE = 4096
# How much of a change in the bet applies to the steps already taken. At 1, the bet could not fall
# without undoing them; near 0, it would get its feedback too late.
_CARRY = 0.7
# A bet this far above its trough means that the problem has changed.
_SURGE = 32.0
_MAX_AGE = 500_000
_RUIN = 1 / 16


class StepSizeState(NamedTuple):
    """The state of `bet_step_size`.

    Attributes:
        step_size: The current bet.
        displacement: The distance moved so far, over the current bet.
        wealth: What the bettor owns.
        coin_sum: The sum of the coins, floored at 0.
        square_sum: The sum of their squares.
        bound: The learned bound on the coin before scaling.
        count: The number of steps taken.
        age: Steps since the bet last surged or was halted, up to 500,000. Older iterates are stale.
        trough: The least bet since then.
        tally: Skipped and capped rounds. Read it through `diagnostics`.
        size: The number of parameters.
        inner_state: The base optimizer's state.
    """

    step_size: jax.Array
    displacement: Tree
    wealth: jax.Array
    coin_sum: jax.Array
    square_sum: jax.Array
    bound: jax.Array
    count: jax.Array  # type: ignore[assignment]
    age: jax.Array
    trough: jax.Array
    tally: _tally.Tally
    size: jax.Array
    inner_state: optax.OptState

    def tallies(self) -> list[_tally.Tally]:
        return [self.tally]


def bet_step_size(
    base: optax.GradientTransformation,
    *,
    decay: optax.Schedule | None = None,
    initial_wealth: ArrayLike = 1e-4,
    max_step_size: ArrayLike | None = None,
) -> optax.GradientTransformationExtraArgs:
    """Learns the learning rate of any optimizer by betting on it.

    The parameters are `start + s * D`, where `D` gathers the base's steps. The coin is `-<g, D>`
    over a learned bound: positive while going further along `D` would lower the loss. The bet is
    `s = W * S / (3 + 2 v + S)`, as in `kt()`. Here `v` is the sum of the squared coins, and `S` is
    their sum, floored at 0, plus `sqrt(1 + v)` so that the bet stays positive. When `s` changes,
    70% of the change applies to the steps already taken, and `D` is rescaled for the rest. A
    bettor that has lost nearly all of its initial wealth forgets `D` and starts from where it is.

    Guarantee: none. The bound on the coin decays, which the proof for `kt()` does not cover.

    Args:
        base: An optimizer that returns descent steps, such as `optax.adam(1.0)`. It gets `params`,
            the extra arguments, and the gradients in float32 or wider with non-finite entries at 0.
        decay: A schedule that falls from 1. It scales the base's steps, and its square scales the
            coins, so that the bet settles as the steps do. A warm-up belongs in `base`.
        initial_wealth: About four times the first step size. The bet climbs from it exponentially.
        max_step_size: The bet never exceeds this.

    Returns:
        A transformation that keeps one more array for each parameter. `diagnostics` shows `s`.

    Examples:
        >>> import jax, jax.numpy as jnp, optax, optax_kt
        >>> opt, x = optax_kt.bet_step_size(optax.adam(1.0)), jnp.zeros(())
        >>> state, step = opt.init(x), jax.jit(opt.update)
        >>> for _ in range(500):
        ...     update, state = step(x - 1000, state, x)
        ...     x = optax.apply_updates(x, update)
        >>> print(f"{x:.0f}")
        1000

    References:
        The reduction is that of `optax.contrib.mechanize` (Cutkosky et al., 2023).
    """
    base = _arguments.as_optimizer("base", base)
    if decay is not None and not callable(decay):
        raise TypeError(
            f"`decay` must be a schedule, but got {decay!r}. "
            "Use, for example, `optax.linear_schedule(1.0, 0.0, total_steps)`."
        )
    _arguments.check_positive("initial_wealth", initial_wealth, "The default suits most uses.")
    if max_step_size is not None:
        _arguments.check_positive("max_step_size", max_step_size, "Leave it out for no limit.")

    def init(params: Tree) -> StepSizeState:
        dtype = _leaves.scalar_dtype(params)
        bettor = Bettors(
            *(jnp.array(x, dtype) for x in (initial_wealth, 0, 0, _bettor.unknown_bound(dtype)))
        )
        return StepSizeState(
            step_size=_bet(bettor, max_step_size),
            displacement=_leaves.working_zeros(params),
            **bettor._asdict(),
            count=jnp.zeros((), jnp.int32),
            age=jnp.zeros((), jnp.int32),
            trough=_bet(bettor, max_step_size),
            tally=_tally.empty(),
            size=_reduce.make_anchor(params),
            inner_state=base.init(_leaves.working_copy(params)),
        )

    def update(
        gradients: Tree, state: StepSizeState, params: Tree, **extra_args: Any
    ) -> tuple[Tree, StepSizeState]:
        if not jax.tree.leaves(gradients):
            return gradients, state
        _reduce.check_anchor(state.size, gradients)
        reach = _bettor.reach(_leaves.narrowest_dtype(gradients if params is None else params))
        finite, wide_params = _for_base(gradients, params, state.displacement)
        steps, inner_state = base.update(finite, state.inner_state, wide_params, **extra_args)
        factor = 1.0 if decay is None else decay(state.count)
        moves, state = _play(
            gradients,
            steps,
            state._replace(inner_state=None),
            factor,
            reach,
            initial_wealth,
            max_step_size,
        )
        return moves, state._replace(inner_state=inner_state)

    return _adapters.on_trainable_leaves(init, update, lambda state: state.displacement)


@jax.jit
def _for_base(gradients: Tree, params: Tree, like: Tree) -> tuple[Tree, Tree]:
    finite = jax.tree.map(_reduce.finite_part, optax.tree.cast_like(gradients, like))
    return finite, None if params is None else optax.tree.cast_like(params, like)


def _bet(bettor: Bettors, max_step_size: ArrayLike | None) -> jax.Array:
    assert bettor.square_sum is not None
    # A smaller head start would let single coins double the bet whenever the sum is near 0.
    granted = bettor.coin_sum + jnp.sqrt(1 + bettor.square_sum)
    bet = bettor.wealth * _bettor.fraction(
        granted, _bettor.adaptive_clock(bettor.square_sum, granted)
    )
    return bet if max_step_size is None else jnp.minimum(bet, jnp.asarray(max_step_size, bet.dtype))


@jax.jit
def _survey(gradient: jax.Array, displacement: jax.Array, anchor: jax.Array) -> list[jax.Array]:
    """One leaf's count of non-finite entries, `<g, D>`, and the float32 bits of `max |D|`."""
    gradient = new_pass(gradient).astype(displacement.dtype)
    skipped = (~jnp.isfinite(gradient)).astype(jnp.int32)
    slope = _reduce.real_product(_reduce.finite_part(gradient), displacement)
    # Compared as integers, magnitudes keep their order and the loop stays vectorised.
    magnitude = jax.lax.stop_gradient(jnp.abs(displacement)).astype(jnp.float32).view(jnp.int32)
    return _reduce.jointly(anchor, sums=[skipped, slope], maxima=[magnitude])


@jax.jit
def _play(
    gradients: Tree,
    steps: Tree,
    state: StepSizeState,
    decay: ArrayLike,
    reach: ArrayLike,
    initial_wealth: ArrayLike,
    max_step_size: ArrayLike | None,
) -> tuple[Tree, StepSizeState]:
    dtype, old_bet = state.wealth.dtype, state.step_size
    decay, reach = jnp.asarray(decay, dtype), jnp.asarray(reach, dtype)
    pairs = zip(jax.tree.leaves(gradients), jax.tree.leaves(state.displacement), strict=True)
    counts, slopes, magnitudes = zip(*(_survey(*pair, state.size) for pair in pairs), strict=True)
    skipped = jnp.stack(counts).sum(dtype=jnp.int32)
    slope = _reduce.finite_part(jnp.stack([slope.astype(dtype) for slope in slopes]).sum())
    furthest = jnp.stack(magnitudes).max().view(jnp.float32).astype(dtype)

    size = jnp.abs(slope)
    # A ruined bettor lets go of its displacement, which leads the wrong way, and of its bound.
    is_ruined = state.wealth < _RUIN * jnp.asarray(initial_wealth, dtype)
    fading = jnp.where(is_ruined, 0.9, jnp.where(state.age < _BOUND_DECAY_AGE, _BOUND_DECAY, 1.0))
    is_known = state.bound < _bettor.unknown_bound(dtype)
    bound = jnp.where(is_known & (size > 0), fading * state.bound, state.bound)
    bound, exceeded = _bettor.raise_bound(bound, size)
    coin = -slope / _bettor.coin_unit(size, bound, exceeded) * decay**2
    bound = jnp.where(exceeded, jnp.minimum(bound, size), bound)

    # Once the parameters are as far out as their dtype allows, the bettor may win no more.
    at_reach = old_bet * furthest > reach
    at_limit = (
        at_reach
        if max_step_size is None
        else at_reach | (old_bet >= jnp.asarray(max_step_size, dtype))
    )
    limits = _bettor.Limits(0, jnp.where(at_limit, state.wealth, jnp.finfo(dtype).max / 4))
    wealth, refused = _bettor.settle(state.wealth, old_bet * coin, False, limits)
    coin = jnp.where(refused, 0, coin)
    wealth = _bettor.bail_out(wealth)
    bettor = Bettors(
        wealth, jnp.maximum(state.coin_sum + coin, 0), state.square_sum + coin**2, bound
    )
    bet = _bet(bettor, max_step_size)

    halted = refused & at_reach
    pace = jnp.where(halted, 0, decay)
    change = _CARRY * (bet - old_bet)
    keep = jnp.where(is_ruined, 0.5, (old_bet + change) / bet)
    steps = optax.tree.cast_like(steps, state.displacement)
    displacement = _leaves.combined(*stored((keep, pace)), state.displacement, steps)
    # The new displacement stands in for the old, which can then be overwritten (see `_passes`).
    moves = _leaves.combined(
        *stored((change / keep, (bet - change / keep) * pace)), displacement, steps
    )
    tally = _tally.Tally(skipped, jnp.array(False), halted)
    is_stale = halted | (bet > _SURGE * state.trough)
    return moves, state._replace(
        step_size=bet,
        displacement=displacement,
        **bettor._asdict(),
        count=optax.safe_increment(state.count),
        age=jnp.where(is_stale, 0, jnp.minimum(state.age + 1, _MAX_AGE)),
        trough=jnp.where(is_stale, bet, jnp.minimum(state.trough, bet)),
        tally=_tally.add(state.tally, [tally]),
    )
