"""The KT bettor as an optax transformation."""

from typing import Any, Literal, NamedTuple, get_args

import jax
import jax.numpy as jnp
import optax
from jax.typing import ArrayLike, DTypeLike

from optax_kt._betting import _bettor, _coordinates, _groups, _marks
from optax_kt._betting._bettor import Bettors, Limits
from optax_kt._internal import _adapters, _arguments, _leaves, _reduce, _tally
from optax_kt._internal._leaves import Tree

Group = Literal["coordinate", "leaf", "global"]


class KTState(NamedTuple):
    """The state of `kt`.

    `wealth`, `square_sum` and a learned `bound` have one entry for each bettor: a tree like the
    parameters for `group="coordinate"`, a vector in the order of `jax.tree.leaves` for `"leaf"`,
    and a scalar for `"global"`.

    Attributes:
        wealth: What each bettor owns, in the units of the parameters.
        coin_sum: The sum of the coins, shaped like the parameters.
        count: The number of steps taken.
        square_sum: The sum of the coins' squared norms; `None` if the bound is given.
        bound: The given bound, a scalar, or the learned ones.
        tally: Skipped, clipped and capped rounds. Read it through `diagnostics`.
        initial_wealth: What each bettor started with.
        resolution: The machine epsilon of the least precise parameter.
        size: The number of parameters; `None` where no two share a bettor.
    """

    wealth: Tree
    coin_sum: Tree
    count: jax.Array  # type: ignore[assignment]
    square_sum: Tree
    bound: Tree
    tally: _tally.Tally | None
    initial_wealth: jax.Array
    resolution: jax.Array
    size: jax.Array | None

    def group(self) -> Group:
        if self.size is None:
            return "coordinate"
        return "leaf" if self.wealth.ndim else "global"

    def tallies(self) -> list[_tally.Tally]:
        if self.tally is None:
            return [_marks.read_tally(bound) for bound in jax.tree.leaves(self.bound)]
        return [self.tally]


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
      cautiously, only the share `(1 + v) / 16` of the initial wealth is in play until `v` is 15.
      `theory.adaptive_regret_bound` is the guarantee.

    `theory.certificate` gives the bound that a particular run has earned.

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

        return KTState(
            wealth=per_bettor(initial_wealth),
            coin_sum=_leaves.working_zeros(params),
            count=jnp.zeros((), jnp.int32),
            square_sum=per_bettor(0) if learns else None,
            bound=per_bettor(_bettor.unknown_bound) if learns else jnp.array(grad_bound, dtype),
            tally=None if learns and group == "coordinate" else _tally.empty(),
            initial_wealth=jnp.array(initial_wealth, dtype),
            resolution=jnp.array(float(jnp.finfo(_leaves.narrowest_dtype(params)).eps), dtype),
            size=None if group == "coordinate" else _reduce.make_anchor(params),
        )

    def limits(state: KTState, leaves: Tree) -> Limits:
        if max_wealth is not None:
            return Limits(state.initial_wealth, jnp.asarray(max_wealth, state.resolution.dtype))
        default = _leaves.reach(_leaves.narrowest_dtype(leaves))
        return Limits(state.initial_wealth, jnp.maximum(default, 100 * state.initial_wealth))

    def update(gradients: Tree, state: KTState, params: Tree) -> tuple[Tree, KTState]:
        if learns != (state.square_sum is not None) or group != state.group():
            raise ValueError(
                "This state comes from `kt` with another `group` or `grad_bound`. Use the same "
                "arguments as for `init`, or call `init` again."
            )
        if not learns:
            state = state._replace(bound=jnp.asarray(grad_bound, state.resolution.dtype))
        moves = gradients
        if jax.tree.leaves(gradients):
            typed = gradients if params is None else params
            if state.size is None:
                caps = [limits(state, leaf) for leaf in jax.tree.leaves(typed)]
                moves, state = _play_coordinates(gradients, state, caps)
            else:
                moves, state = _play_groups(gradients, state, limits(state, typed), state.size)
        return moves, state._replace(count=optax.safe_increment(state.count))

    return _adapters.on_trainable_leaves(init, update, lambda state: state.coin_sum)


def _play_coordinates(gradients: Tree, state: KTState, caps: list[Limits]) -> tuple[Tree, KTState]:
    leaves, structure = jax.tree.flatten(gradients)
    wealths, coin_sums = jax.tree.leaves(state.wealth), jax.tree.leaves(state.coin_sum)
    if state.tally is None:
        square_sums, bounds = jax.tree.leaves(state.square_sum), jax.tree.leaves(state.bound)
    else:
        square_sums, bounds = [None] * len(leaves), [state.bound] * len(leaves)
    before = map(Bettors, wealths, coin_sums, square_sums, bounds)
    rounds = map(_coordinates.play, leaves, before, [state.count] * len(leaves), caps)
    moves, after, tallies = zip(*rounds, strict=True)
    wealth, coin_sum, square_sum, bound = (
        jax.tree.unflatten(structure, field) for field in zip(*after, strict=True)
    )
    if state.tally is None:
        state = state._replace(square_sum=square_sum, bound=bound)
    else:
        state = state._replace(tally=_tally.add(state.tally, tallies))
    return jax.tree.unflatten(structure, moves), state._replace(wealth=wealth, coin_sum=coin_sum)


def _play_groups(
    gradients: Tree, state: KTState, limits: Limits, anchor: jax.Array
) -> tuple[Tree, KTState]:
    assert state.tally is not None
    _reduce.check_anchor(anchor, gradients)
    leaves, structure = jax.tree.flatten(gradients)
    before = Bettors(state.wealth, jax.tree.leaves(state.coin_sum), state.square_sum, state.bound)
    moves, after, tallies = _groups.play(leaves, before, state.count, limits, anchor)
    after = after._replace(coin_sum=jax.tree.unflatten(structure, after.coin_sum))
    state = state._replace(**after._asdict(), tally=_tally.add(state.tally, tallies))
    return jax.tree.unflatten(structure, moves), state
