"""Sees what became of each update, so that no bettor is paid for a move that never happened."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from optax_kt._internal import _adapters, _leaves, _reduce, _tally
from optax_kt._internal._leaves import Tree

# So many non-finite gradients in a row are more likely the point's fault than the batches'.
_RETREAT = 5
# If going back has not helped by now, the finite entries train on their own.
_PATIENCE = 32

_each = jax.tree.map


class WatchState(NamedTuple):
    """The state of `watched`.

    Attributes:
        previous: The last point whose gradient was used.
        has_params: Whether `update` has been getting `params`. If not, they count as 0, and
            `previous` is relative to them.
        pushed: Which entries the last update should have changed visibly.
        failures: How many gradients in a row have had a non-finite entry, up to 32.
        edge: For each leaf, the magnitude at which its entries stop, for their dtype's sake.
        tally: Skipped entries, and whether any came to the edge. Read it through `diagnostics`.
        size: The number of parameters.
        inner_state: The inner optimizer's state.
    """

    previous: Tree
    has_params: jax.Array
    pushed: Tree
    failures: jax.Array
    edge: jax.Array
    tally: _tally.Tally
    size: jax.Array
    inner_state: optax.OptState

    def tallies(self) -> list[_tally.Tally]:
        return [self.tally]


class Sighting(NamedTuple):
    """What the inner optimizer is told, as the extra argument `sighting`.

    Attributes:
        moved: How far the parameters have really moved since the last gradient that was used.
        held: The entries whose gradient is hidden, because something behind has stopped them.
        skipped: This gradient was dropped. The update will be too, and `moved` is 0.
        retreated: The last step led where the loss is undefined, and taking it back has helped.
        reach: How far the parameters' dtype lets them go.
    """

    moved: Tree
    held: Tree
    skipped: jax.Array
    retreated: jax.Array
    reach: float


def watched(opt: optax.GradientTransformationExtraArgs) -> optax.GradientTransformationExtraArgs:
    """Gives `opt` only finite gradients of entries that are free to move, and a `Sighting`."""

    def init(params: Tree) -> WatchState:
        size, dtype = _reduce.make_anchor(params), _leaves.scalar_dtype(params)
        edges = [
            _leaves.reach(_leaves.dtype_of(leaf)) + jnp.abs(_leaves.working_copy(leaf)).max()
            for leaf in jax.tree.leaves(params)
        ]
        return WatchState(
            previous=_leaves.working_zeros(params),
            has_params=jnp.array(False),
            pushed=optax.tree.zeros_like(params, bool),
            failures=jnp.array(_PATIENCE, jnp.int32),  # There is no point to go back to yet.
            edge=jnp.array([edge.astype(dtype) for edge in edges] or [0], dtype),
            tally=_tally.empty(),
            size=size,
            inner_state=opt.init(params),
        )

    def update(
        gradients: Tree, state: WatchState, params: Tree, **extra_args: Any
    ) -> tuple[Tree, WatchState]:
        if not jax.tree.leaves(gradients):
            return gradients, state
        _reduce.check_anchor(state.size, gradients)
        reach = _leaves.reach(_leaves.narrowest_dtype(gradients if params is None else params))
        view, outer = _look(gradients, state._replace(inner_state=None), params)
        sighting = Sighting(view.moved, view.held, view.skipped, view.retreated, reach)
        moves, inner_state = opt.update(
            view.gradients, state.inner_state, view.params, sighting=sighting, **extra_args
        )
        moves, outer = _answer(moves, view, outer, params)
        return moves, outer._replace(inner_state=inner_state)

    return _adapters.on_trainable_leaves(init, update, lambda state: state.previous)


class _View(NamedTuple):
    gradients: Tree  # Finite, and 0 where `held`.
    params: Tree  # In float32 or wider.
    moved: Tree
    held: Tree  # Where `probes` take the place of the inner optimizer's updates.
    probes: Tree
    skipped: jax.Array
    retreated: jax.Array


def _visible(param: jax.Array) -> jax.Array:
    """A change that rounding cannot swallow, even if a schedule behind has scaled it down."""
    info, size = jnp.finfo(param.dtype), jnp.abs(param).astype(_leaves.real_dtype(param))
    least = max(16 * float(info.tiny), 1e-20)
    return jax.lax.stop_gradient(max(2 * float(info.eps), 1e-4) * size + least)


@jax.jit
def _look(gradients: Tree, state: WatchState, params: Tree) -> tuple[_View, WatchState]:
    gradients = optax.tree.cast_like(gradients, state.previous)
    typed = optax.tree.zeros_like(gradients) if params is None else params
    here = optax.tree.cast_like(typed, state.previous)

    def locate(previous: jax.Array, here: jax.Array) -> jax.Array:
        return jnp.where(state.has_params, here if params is None else previous, here + previous)

    def is_at_edge(gradient: jax.Array, here: jax.Array, edge: jax.Array) -> jax.Array:
        is_far = jnp.abs(here) > edge.astype(_leaves.real_dtype(here))
        return is_far & (_reduce.real_product(gradient, here) < 0)

    def probe(gradient: jax.Array, param: jax.Array, at_edge: jax.Array) -> jax.Array:
        """A held entry keeps trying a tiny step downhill, to learn when it is free again."""
        downhill = -jnp.sign(jax.lax.stop_gradient(gradient))
        return jnp.where(at_edge, 0, 2 * _visible(param).astype(gradient.dtype) * downhill)

    def survey(gradient: jax.Array, at_edge: jax.Array) -> jax.Array:
        flags = [flag.astype(jnp.int32) for flag in (~jnp.isfinite(gradient), at_edge)]
        return jnp.stack(_reduce.jointly(state.size, sums=flags[:1], maxima=flags[1:]))

    edges = jax.tree.unflatten(jax.tree.structure(here), state.edge)
    at_edge = _each(is_at_edge, gradients, here, edges)
    counts, capped = jnp.stack(jax.tree.leaves(_each(survey, gradients, at_edge)), axis=1)
    invalid = counts.sum(dtype=jnp.int32)
    skipped = (invalid > 0) & (state.failures < _PATIENCE)

    gradients, previous = _each(_reduce.finite_part, gradients), _each(locate, state.previous, here)
    moved = optax.tree.sub(here, previous)
    # An entry that was pushed and has not moved is frozen or clamped by a transform behind.
    held = _each(lambda pushed, by, edge: pushed & (by == 0) | edge, state.pushed, moved, at_edge)
    view = _View(
        gradients=_each(lambda g, held: jnp.where(skipped | held, 0, g), gradients, held),
        params=None if params is None else here,
        moved=_each(lambda by: jnp.where(skipped, 0, by), moved),
        held=held,
        probes=_each(probe, gradients, typed, at_edge),
        skipped=skipped,
        retreated=(state.failures == _RETREAT) & (invalid == 0),
    )
    seen = _tally.Tally(invalid, jnp.array(False), capped.max() > 0)
    return view, state._replace(
        previous=_each(lambda old, new: jnp.where(skipped, old, new), previous, here),
        has_params=jnp.array(params is not None),
        failures=jnp.where(invalid > 0, jnp.minimum(state.failures + 1, _PATIENCE), 0),
        tally=_tally.add(state.tally, [seen]),
    )


@jax.jit
def _answer(moves: Tree, view: _View, state: WatchState, params: Tree) -> tuple[Tree, WatchState]:
    typed = optax.tree.zeros_like(moves) if params is None else params

    def answer(move: jax.Array, previous: jax.Array, param: jax.Array) -> jax.Array:
        back = jnp.where(state.failures >= _RETREAT, previous - param.astype(move.dtype), 0)
        return jnp.where(view.skipped, back, move)

    moves = _each(answer, _each(jnp.where, view.held, view.probes, moves), state.previous, typed)
    return moves, state._replace(
        previous=optax.tree.sub(state.previous, moves) if params is None else state.previous,
        pushed=_each(lambda move, x: ~view.skipped & (jnp.abs(move) > _visible(x)), moves, typed),
    )
