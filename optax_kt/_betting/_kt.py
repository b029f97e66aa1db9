"""The KT bettor as an optax transformation."""

import functools
from typing import Any, Literal, NamedTuple, get_args

import jax
import jax.numpy as jnp
import optax
from jax.typing import ArrayLike, DTypeLike

from optax_kt._betting import _bettor, _ledger, _repair, _vector
from optax_kt._betting._bettor import Bettor, Terms
from optax_kt._betting._vector import Vector
from optax_kt._internal import _adapters, _arguments, _leaves, _reduce, _tally
from optax_kt._internal._leaves import Tree

Group = Literal["coordinate", "leaf", "global"]


class KTState(NamedTuple):
    """The state of `kt`.

    `in_play`, `square_sum` and a learned `bound` have one entry for each bettor: a tree like the
    parameters for `group="coordinate"`, a vector in the order of `jax.tree.leaves` for `"leaf"`,
    and a scalar for `"global"`.

    Attributes:
        in_play: Each bettor's wealth, in the units of the parameters. `wealth` is the same.
        coin_sum: The sum of the coins, shaped like the parameters.
        count: The number of steps taken.
        square_sum: The sum of the coins' squared norms; `None` if the bound is given.
        bound: The given bound, a scalar, or the learned ones.
        tally: Skipped, clipped and capped rounds. Read it through `diagnostics`.
        ledger: What those rounds and rounding may have cost. Read it through `theory.certificate`.
        bad_steps: How many steps in a row have had a non-finite gradient entry.
        initial_wealth: The argument of that name. If it is set to another value, the next step
            begins a new game with that wealth, from the current parameters.
        funded_with: The initial wealth of the current game.
        resolution: The machine epsilon of the least precise parameter.
        size: The number of parameters; `None` where no two share a bettor.
    """

    in_play: Tree
    coin_sum: Tree
    count: jax.Array  # type: ignore[assignment]
    square_sum: Tree
    bound: Tree
    tally: _tally.Tally
    ledger: _ledger.Ledger
    bad_steps: jax.Array
    initial_wealth: jax.Array
    funded_with: jax.Array
    resolution: jax.Array
    size: jax.Array | None

    @property
    def wealth(self) -> Tree:
        return self.in_play

    def group(self) -> Group:
        if self.size is None:
            return "coordinate"
        return "leaf" if self.in_play.ndim else "global"

    def tallies(self) -> list[_tally.Tally]:
        return [self.tally]

    def partition(self, tree: Tree) -> list[Any]:
        """The part of `tree` for each of `bettors()`: a leaf, or a `Vector`."""
        leaves = jax.tree.leaves(optax.tree.cast_like(tree, self.coin_sum))
        if self.size is None or not leaves:
            return leaves
        groups = [[leaf] for leaf in leaves] if self.group() == "leaf" else [leaves]
        return [Vector(group, jnp.ones_like(self.resolution), self.size) for group in groups]

    def bettors(self) -> list[Bettor]:
        """A `Bettor` for each leaf, or one for all."""

        def each(field: Tree) -> list:
            return list(field) if self.group() == "leaf" else jax.tree.leaves(field)

        pairs = zip(each(self.in_play), self.partition(self.coin_sum), strict=False)
        if self.square_sum is None:
            return [
                Bettor(own, total, None, self.count.astype(own.dtype), self.bound.astype(own.dtype))
                for own, total in pairs
            ]
        learned = zip(pairs, each(self.square_sum), each(self.bound), strict=False)
        return [Bettor(*pair, square_sum, None, bound) for pair, square_sum, bound in learned]

    def with_bettors(self, bettors: list[Bettor]) -> KTState:
        """The inverse of `bettors()`."""

        def join(parts: tuple, like: Tree) -> Tree:
            return jnp.stack(parts) if self.group() == "leaf" else _vector.join(parts, like)

        wealth, coin_sum, square_sum, _, bound = zip(*bettors, strict=True)
        state = self._replace(
            in_play=join(wealth, self.in_play), coin_sum=_vector.join(coin_sum, self.coin_sum)
        )
        if self.square_sum is None:
            return state
        return state._replace(
            square_sum=join(square_sum, self.square_sum), bound=join(bound, self.bound)
        )


def kt(
    *,
    initial_wealth: ArrayLike = 1.0,
    grad_bound: ArrayLike | None = None,
    group: Group = "coordinate",
    max_wealth: ArrayLike | None = None,
) -> optax.GradientTransformationExtraArgs:
    """Krichevsky-Trofimov coin betting: the parameter's offset from its start is a bet.

    The coin `c` is the negative gradient over a bound `G`, clipped to norm 1. With `S` the sum of
    the coins, the bet is `x = W * S / (1 + clock)` and each round adds `<c, x>` to the wealth `W`.

    - With `grad_bound`, `G` is that number and the clock counts the steps. This is the lecture's
      algorithm, and `theory.regret_bound` is its guarantee.
    - Without, the first nonzero gradient sets `G` and a larger one doubles it, so the scale of the
      loss makes no difference. With `v` the sum of `|c|^2`, the clock is `2 + 2 v + |S|`. To start
      cautiously, a bettor has 1/16 of the initial wealth, and is granted the rest as `v` grows to
      16. `theory.adaptive_regret_bound` is the guarantee.

    A non-finite gradient entry counts as 0. From the fourth such step in a row, it is a lost bet,
    which leads back toward the start. `theory.certificate` bounds the true regret of a run,
    whatever was clipped, skipped or rounded.

    Args:
        initial_wealth: What each bettor starts with. It sets the size of the first steps, and
            enters the regret only through a logarithm and an added constant.
        grad_bound: A known bound on the gradient's norm within each group, or `None` to learn it.
        group: What one bettor controls: a `"coordinate"`, a `"leaf"`, or everything (`"global"`).
        max_wealth: A coin that would win past this counts as no coin, so no bet is larger. The
            default is 1e4 for half precision, 1e8 for float32 and 1e16 for float64, or 100 times
            `initial_wealth` if that is more.

    Returns:
        A transformation with a `KTState`. Its updates go straight into `optax.apply_updates`.

    Examples:
        >>> import jax.numpy as jnp, optax, optax_kt
        >>> opt, x = optax_kt.kt(grad_bound=1.0), jnp.zeros(())
        >>> state = opt.init(x)
        >>> for _ in range(3):
        ...     update, state = opt.update(jnp.sign(x - 10), state)
        ...     x = optax.apply_updates(x, update)
        ...     print(f"{x:.3f}")
        0.500
        1.000
        1.875

    References:
        Orabona, "Parameter-free Online Learning I: Coin-Betting and 1-d OCO", 2019.
    """
    _arguments.check_positive(
        "initial_wealth", initial_wealth, "The default, 1.0, suits most uses."
    )
    if grad_bound is not None:
        _arguments.check_positive("grad_bound", grad_bound, "Leave it out to have it learned.")
    if group not in get_args(Group):
        raise ValueError(f"`group` must be one of {get_args(Group)}, but got {group!r}.")
    if max_wealth is not None:
        remedy = "Leave it out for a cap that suits the dtype."
        _arguments.check_positive("max_wealth", max_wealth, remedy)
        if not _arguments.is_traced(initial_wealth):
            start = float(jax.device_get(initial_wealth))  # type: ignore[arg-type]
            _arguments.check_scalar(
                "max_wealth", max_wealth, lambda cap: cap > start, "above `initial_wealth`", remedy
            )
    return _adapters.compiled(
        _build, group, initial_wealth=initial_wealth, grad_bound=grad_bound, max_wealth=max_wealth
    )


def _build(
    group: Group,
    *,
    initial_wealth: ArrayLike,
    grad_bound: ArrayLike | None,
    max_wealth: ArrayLike | None,
) -> optax.GradientTransformationExtraArgs:
    learns = grad_bound is None
    first_release = _bettor.FIRST_RELEASE if learns else 1.0

    def init(params: Tree) -> KTState:
        dtype = _leaves.scalar_dtype(params)

        def per_bettor(value: Any) -> Tree:
            """`value`, or `value(dtype)`, for each bettor."""

            def of(dtype: DTypeLike) -> jax.Array:
                return jnp.array(value(dtype) if callable(value) else value, dtype)

            if group != "coordinate":
                return _leaves.per_leaf(params, of(dtype)) if group == "leaf" else of(dtype)
            zeros = _leaves.real_zeros(params)
            return jax.tree.map(lambda zero: zero + of(zero.dtype), zeros)

        count = jnp.zeros((), jnp.int32)
        size = None if group == "coordinate" else _reduce.make_anchor(params)
        return KTState(
            in_play=per_bettor(first_release * initial_wealth),
            coin_sum=_leaves.working_zeros(params),
            count=count,
            square_sum=per_bettor(0) if learns else None,
            bound=per_bettor(_bettor.unknown_bound) if learns else jnp.array(grad_bound, dtype),
            tally=_tally.empty(),
            ledger=_ledger.opened(params, size is not None, count),
            bad_steps=jnp.zeros((), jnp.int32),
            initial_wealth=jnp.array(initial_wealth, dtype),
            funded_with=jnp.array(initial_wealth, dtype),
            resolution=jnp.array(_ledger.resolution(params), dtype),
            size=size,
        )

    def terms(state: KTState, leaves: Tree) -> Terms:
        cap = max_wealth
        if cap is None:
            reach = _leaves.reach(_leaves.narrowest_dtype(leaves))
            cap = jnp.maximum(reach, 100 * state.initial_wealth)
        return Terms(state.initial_wealth, first_release, cap)

    def update(gradients: Tree, state: KTState, params: Tree) -> tuple[Tree, KTState]:
        if group != state.group() or learns != (state.square_sum is not None):
            raise ValueError(
                "This state comes from `kt` with another `group` or `grad_bound`. Use the same "
                "arguments as for `init`, or call `init` again."
            )
        state = _funded(state, first_release)
        if not learns:
            bound = jnp.asarray(grad_bound, state.bound.dtype)
            rescaled = (bound != state.bound) & (state.count > 0)
            state = state._replace(bound=bound, ledger=_ledger.voided(state.ledger, rescaled))
        moves, typed = gradients, jax.tree.leaves(gradients if params is None else params)
        if typed:
            groups = [typed] if group == "global" else typed
            moves, state = _step(gradients, state, [terms(state, leaves) for leaves in groups])
        return moves, state._replace(count=optax.safe_increment(state.count))

    return _adapters.on_trainable_leaves(init, update, lambda state: state.coin_sum)


def _funded(state: KTState, first_release: float) -> KTState:
    """`state`, or a new game if its `initial_wealth` was edited: old bets would not match it."""
    wealth = jnp.asarray(state.initial_wealth, state.funded_with.dtype)
    is_edited = wealth != state.funded_with

    def reset(field: Tree, value: ArrayLike) -> Tree:
        return jax.tree.map(lambda x: jnp.where(is_edited, jnp.asarray(value, x.dtype), x), field)

    return state._replace(
        in_play=reset(state.in_play, first_release * wealth),
        coin_sum=reset(state.coin_sum, 0),
        square_sum=reset(state.square_sum, 0),
        ledger=_ledger.voided(state.ledger, is_edited & (state.count > 0)),
        initial_wealth=wealth,
        funded_with=wealth,
    )


def _step(gradients: Tree, state: KTState, terms: list[Terms]) -> tuple[Tree, KTState]:
    retreat = _repair.retreat(state.bad_steps.astype(state.resolution.dtype))
    turn = functools.partial(_turn, retreat=retreat, anchor=state.count)
    turns = map(turn, state.bettors(), state.partition(gradients), terms, strict=True)
    moves, bettors, entries = zip(*turns, strict=True)

    entry = _ledger.pooled(entries)
    ledger = _ledger.posted(
        state.ledger,
        entry,
        resolution=jnp.maximum(state.resolution, _ledger.resolution(gradients)),
        working_resolution=_ledger.resolution(state.coin_sum),
        dimension=1 if state.size is None else state.size,
    )
    tally = _tally.Tally(entry.skipped, entry.clipped > 0, entry.capped > 0)
    return _vector.join(moves, gradients), state.with_bettors(list(bettors))._replace(
        tally=_tally.add(state.tally, [tally]),
        ledger=ledger,
        bad_steps=jnp.where(entry.skipped > 0, optax.safe_increment(state.bad_steps), 0),
    )


@jax.jit  # Leaves of one shape are traced once.
def _turn(
    bettor: Bettor, gradient: Any, terms: Terms, retreat: jax.Array, anchor: jax.Array
) -> tuple[Any, Bettor, _ledger.Entry]:
    """Plays a round on any gradient, and sums it up."""
    terms, retreat = jax.tree.map(lambda x: jnp.asarray(x, bettor.wealth.dtype), (terms, retreat))
    with jax.numpy_dtype_promotion("standard"):  # Complex coins meet real wealth.
        gradient, skipped, change = _repair.repaired(gradient, bettor, retreat)
        move, bettor, slips = _bettor.play(bettor, gradient, terms)
        slips = slips._replace(missed=slips.missed + change)
        return move, bettor, _ledger.entry(bettor, move, slips, skipped, anchor)
