"""The layouts of release 0.1.0, and their migrations.

A preset's state was the chain `(guard, bet)`, or `(guard, averaged(bet))` without `total_steps`,
and the bet's base was the chain `(direction, weight decay, warm-up)`.
"""

import collections
from collections.abc import Callable

import jax
import jax.numpy as jnp
import optax
from jax.typing import ArrayLike

from optax_kt._betting import _bettor
from optax_kt._internal import _leaves
from optax_kt._internal._leaves import Tree
from optax_kt._presets import _layers, _step_size, _tail_average
from optax_kt._presets._direction import DirectionState
from optax_kt._presets._presets import PresetState, open_ended
from optax_kt._presets._watch import WatchState
from optax_kt._upgrade import _factors_from_0_1
from optax_kt._upgrade._saved import REMEDY, Saved
from optax_kt._wrappers._averaged import AveragedState

Open = Callable[[Saved, Tree], Tree]  # Upgrades whatever a wrapper holds.

_FIELDS = {
    "_adam_direction.AdamDirectionState": "count first_moment second_moment",
    "_averaged.AveragedState": "count gap interpolation inner_state",
    "_constrained.ConstrainedState": "excess average_offset size inner_state",
    "_eigenbasis.Factor": "basis covariance",
    "_experts.ExpertsState": "prior wealth coin_sum square_sum bound count tally size",
    "_guard.GuardState": "bound unit tally size",
    "_kronecker_direction.KroneckerState": "count first_moment second_moment factors size",
    "_kt.KTState": "wealth coin_sum count square_sum bound tally initial_wealth resolution size",
    "_step_size.StepSizeState": "step_size displacement wealth coin_sum square_sum bound count age "
    "trough tally size inner_state",
    "_tally.Tally": "skipped clipped capped",
}
# What a pickle names, by module and class.
CLASSES: dict[tuple[str, str], type] = {
    (f"optax_kt.{name.split('.')[0]}", name.split(".")[1]): collections.namedtuple("Old", fields)
    for name, fields in _FIELDS.items()
} | {(cls.__module__, cls.__name__): cls for cls in (optax.EmptyState, optax.ScaleByScheduleState)}


def _averaged(saved: Saved, fresh: AveragedState, reopen: Open) -> AveragedState:
    kept = saved.like({name: getattr(fresh, name) for name in ("count", "gap", "interpolation")})
    return fresh._replace(**kept, inner_state=reopen(saved.at("inner_state"), fresh.inner_state))


def _bettors(
    saved: Saved,
    fresh: _step_size.StepSizeState,
    rate_factor: ArrayLike = 1,
    unit: ArrayLike = 1,
    started: ArrayLike = True,
) -> _step_size.StepSizeState:
    """Each layer that has started takes over the one bettor, whose bet scaled `displacement`."""
    old_bet, bound = saved.get("step_size"), saved.get("bound")
    bound = jnp.where(bound == _bettor.unknown_bound(bound.dtype), 0, bound) * old_bet * unit
    coin_sum, square_sum, count = (saved.get(key) for key in ("coin_sum", "square_sum", "count"))
    bet = old_bet * rate_factor
    for_each_leaf = {
        "wealth": bet / _step_size.fraction(coin_sum, square_sum),
        "coin_sum": coin_sum,
        "square_sum": square_sum,
        "bound": bound,
        "age": count,
        "step_size": bet,
        "rate": bet,
    }
    return fresh._replace(
        **{
            key: jnp.where(started, value, getattr(fresh, key))
            for key, value in for_each_leaf.items()
        },
        lead=_leaves.scaled(old_bet, saved.at("displacement").like(fresh.lead)),
        model_bound=bound,
        count=count,
    )


def _bet_step_size(saved: Saved, fresh: WatchState, reopen: Open) -> WatchState:
    bettors = _bettors(saved, fresh.inner_state)
    base = reopen(saved.at("inner_state"), bettors.inner_state)
    tally = saved.at("tally").like(fresh.tally)
    return fresh._replace(tally=tally, inner_state=bettors._replace(inner_state=base))


def _direction(
    guard: Saved, saved: Saved, fresh: DirectionState
) -> tuple[DirectionState, jax.Array]:
    """Bounds were for each leaf, and one unit served all. The sign of a square was a flag."""
    if saved.has("size") != (fresh.factors is not None):
        raise ValueError(f"`auto` and `kt_adam` cannot use each other's state. {REMEDY}")
    bound = guard.at("bound").like(fresh.guard.bound)
    layers = _layers.Layers(fresh.layer, fresh.size, bound.dtype)
    unknown = _bettor.unknown_bound(bound.dtype)
    unit = layers.pool(jnp.where(bound == unknown, 0, bound), jax.ops.segment_max)
    scales = jnp.where(unit > 0, guard.get("unit") / unit, 0)

    first, structure = jax.tree.flatten(saved.at("first_moment").like(fresh.first_moment))
    squares = saved.at("second_moment").like(_leaves.real_zeros(fresh.first_moment))
    signed = jax.tree.leaves(squares)
    second = list(map(jnp.abs, signed))
    mean_square = _leaves.times(scales**2, jax.tree.unflatten(structure, second))
    factors, lengths = None, jnp.ones_like(scales)
    if fresh.factors is not None:
        first, factors, lengths = _factors_from_0_1.migrate(saved, first, second, fresh, scales)
        first = [jnp.where(flag > 0, leaf, 0) for flag, leaf in zip(signed, first, strict=True)]
    state = fresh._replace(
        first_moment=_leaves.times(scales, jax.tree.unflatten(structure, first)),
        mean_square=mean_square if factors is None else None,
        factors=factors,
        guard=fresh.guard._replace(
            bound=jnp.where(unit > 0, unit, unknown),
            unit=unit,
            recent=unit / 4,
            tally=guard.at("tally").like(fresh.guard.tally),
        ),
        age=jnp.where(unit > 0, saved.get("count"), 0),
        count=saved.get("count"),
    )
    return state, lengths


def _kronecker_direction(saved: Saved, fresh: DirectionState, reopen: Open) -> DirectionState:
    return _direction(saved.at("0"), saved.at("1"), fresh)[0]


def _preset(saved: Saved, fresh: PresetState, reopen: Open) -> PresetState:
    guard, outer, averages = saved.at("0"), saved.at("1"), fresh.horizon is None
    if outer.has("interpolation") != averages:
        raise ValueError(f"`total_steps` was given for only one of `opt` and `saved`. {REMEDY}")
    bet = outer.at("inner_state") if averages else outer
    tail = fresh.watch.inner_state
    blank = tail.inner_state if averages else tail
    direction, lengths = _direction(guard, bet.at("inner_state", "0"), blank.inner_state[0])

    # The bet was multiplied by a long warm-up. The rate that was applied carries over.
    warm_up = 100 if fresh.horizon is None else 0.2 * fresh.horizon
    steps = (bet.get("count") + 1).astype(lengths.dtype)
    warmth = jnp.minimum(steps / (warm_up + 1), 1) / (open_ended(steps) if averages else 1)
    bettors = _bettors(bet, blank, warmth * lengths, guard.get("unit"), direction.age > 0)
    inner = bettors._replace(
        peak=direction.guard.unit / 4, inner_state=(direction, *blank.inner_state[1:])
    )
    if averages:
        gap = _leaves.scaled(1 - outer.get("interpolation"), outer.at("gap").like(tail.gap))
        count = bet.get("age") // _tail_average.PERIOD * _tail_average.PERIOD
        inner = tail._replace(gap=gap, count=count, inner_state=inner)
    tally = bet.at("tally").like(fresh.watch.tally)
    return fresh._replace(watch=fresh.watch._replace(tally=tally, inner_state=inner))


# For each of today's classes that differs: how to tell its old form, and the migration.
MIGRATIONS: dict[type, tuple[Callable[[Saved], bool], Callable]] = {
    AveragedState: (lambda saved: not saved.has("has_params"), _averaged),
    WatchState: (lambda saved: saved.has("trough"), _bet_step_size),
    DirectionState: (lambda saved: saved.has("0", "unit"), _kronecker_direction),
    PresetState: (lambda saved: saved.has("0", "unit"), _preset),
}
