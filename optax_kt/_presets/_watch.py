"""Sees what became of each update, so that no bettor is paid for a move that never happened."""

from collections.abc import Iterable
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
        sizes: For each leaf, the largest entry of the gradient that is passed on.
        gradients: That gradient again, for sums. XLA stores an array that is needed both for a sum
            and after it, whereas it computes a separate copy on the fly.
        skipped: This gradient was dropped. The update will be too, and `moved` is 0.
        retreats: If so, the update takes the last step back instead.
        retreated: The last step led where the loss is undefined, and taking it back has helped.
        reach: How far the parameters' dtype lets them go.
    """

    moved: Tree
    held: Tree
    sizes: jax.Array
    gradients: Tree
    skipped: jax.Array
    retreats: jax.Array
    retreated: jax.Array
    reach: jax.Array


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
        seen, sighting, outer = _look(gradients, state._replace(inner_state=None), params)
        here = None if params is None else optax.tree.cast_like(params, state.previous)
        moves, inner_state = opt.update(
            seen, state.inner_state, here, sighting=sighting, **extra_args
        )
        moves, outer = _answer(moves, gradients, sighting, outer, params)
        return moves, outer._replace(inner_state=inner_state)

    return _adapters.on_trainable_leaves(init, update, lambda state: state.previous)


class _Leaf(NamedTuple):
    """One leaf, in float32 or wider. Without `params`, `param` is `None`."""

    gradient: jax.Array
    param: jax.Array | None
    previous: jax.Array
    pushed: jax.Array
    edge: jax.Array

    def here(self) -> jax.Array:
        zeros = jnp.zeros_like(self.previous)
        return zeros if self.param is None else self.param.astype(zeros.dtype)

    def moved(self, had_params: jax.Array) -> jax.Array:
        absolute = 0 if self.param is None else self.here() - self.previous
        return jnp.where(had_params, absolute, -self.previous)

    def is_at_edge(self, point: jax.Array) -> jax.Array:
        is_far = jnp.abs(point) > self.edge.astype(_leaves.real_dtype(point))
        return is_far & (_reduce.real_product(self.gradient, point) < 0)

    def visible(self, point: jax.Array) -> jax.Array:
        """A change that rounding cannot swallow, even if a schedule behind has scaled it down."""
        info = jnp.finfo((point if self.param is None else self.param).dtype)
        share, least = max(2 * float(info.eps), 1e-4), max(16 * float(info.tiny), 1e-20)
        return jax.lax.stop_gradient(share * jnp.abs(point) + least)


def _split(gradients: Tree, state: WatchState, params: Tree) -> list[_Leaf]:
    leaves = jax.tree.leaves(optax.tree.cast_like(gradients, state.previous))
    given = [None] * len(leaves) if params is None else jax.tree.leaves(params)
    kept = map(jax.tree.leaves, (state.previous, state.pushed))
    return list(map(_Leaf, leaves, given, *kept, _leaves.entries(state.edge), strict=True))


def _trees(like: Tree, results: Iterable[tuple]) -> list[Tree]:
    """A tree for each part of the leaves' results."""
    structure = jax.tree.structure(like)
    return [jax.tree.unflatten(structure, part) for part in zip(*results, strict=True)]


@jax.jit
def _survey(leaf: _Leaf, had_params: jax.Array, anchor: jax.Array) -> tuple[jax.Array, ...]:
    """Which entries are held; the non-finite ones' count, any at the edge, and the largest."""
    leaf = jax.lax.optimization_barrier(leaf)  # A separate copy, as in `Sighting`.
    # An entry that was pushed and has not moved is frozen or clamped by a transform behind.
    held = leaf.pushed & (leaf.moved(had_params) == 0) | leaf.is_at_edge(leaf.here())
    leaf = jax.lax.optimization_barrier(leaf)
    is_bad = ~jnp.isfinite(leaf.gradient)
    bad, at_edge = (flag.astype(jnp.int32) for flag in (is_bad, leaf.is_at_edge(leaf.here())))
    size = jnp.abs(jnp.where(is_bad | held, 0, leaf.gradient))
    return held, *_reduce.jointly(anchor, sums=[bad], maxima=[at_edge, size])


@jax.jit
def _see(leaf: _Leaf, held: jax.Array, skipped: jax.Array, had_params: jax.Array) -> tuple:
    def usable(gradient: jax.Array, held: jax.Array) -> jax.Array:
        return jnp.where(skipped | held | ~jnp.isfinite(gradient), 0, gradient)

    again = usable(*jax.lax.optimization_barrier((leaf.gradient, held)))
    return usable(leaf.gradient, held), again, jnp.where(skipped, 0, leaf.moved(had_params))


@jax.jit
def _look(gradients: Tree, state: WatchState, params: Tree) -> tuple[Tree, Sighting, WatchState]:
    leaves = _split(gradients, state, params)
    surveys = (_survey(leaf, state.has_params, state.size) for leaf in leaves)
    held, *tallies, magnitudes = zip(*surveys, strict=True)
    dtype = state.edge.dtype
    counts, capped = (_leaves.as_vector(column, jnp.int32) for column in tallies)
    sizes = _leaves.as_vector(magnitudes, dtype)
    invalid = counts.sum(dtype=jnp.int32)
    skipped = (invalid > 0) & (state.failures < _PATIENCE)
    views = (_see(*pair, skipped, state.has_params) for pair in zip(leaves, held, strict=True))
    seen, again, moved = _trees(gradients, views)
    sighting = Sighting(
        moved=moved,
        held=jax.tree.unflatten(jax.tree.structure(gradients), held),
        sizes=jnp.where(skipped, 0, sizes),
        gradients=again,
        skipped=skipped,
        # Not from the new count: XLA may write that last, and all updates would wait in memory.
        retreats=state.failures >= _RETREAT - 1,
        retreated=(state.failures == _RETREAT) & (invalid == 0),
        reach=jnp.array(
            _leaves.reach(_leaves.narrowest_dtype(gradients if params is None else params)), dtype
        ),
    )
    tally = _tally.Tally(invalid, jnp.array(False), capped.max() > 0)
    failures = jnp.where(invalid > 0, jnp.minimum(state.failures + 1, _PATIENCE), 0)
    return seen, sighting, state._replace(failures=failures, tally=_tally.add(state.tally, [tally]))


@jax.jit
def _pass_on(
    leaf: _Leaf,
    move: jax.Array,
    held: jax.Array,
    skipped: jax.Array,
    retreats: jax.Array,
    had_params: jax.Array,
) -> tuple[jax.Array, jax.Array, jax.Array]:
    """The update, and the next `previous` and `pushed`."""
    here, move = leaf.here(), move.astype(leaf.previous.dtype)
    last = here if leaf.param is None else leaf.previous
    last = jnp.where(had_params, last, here + leaf.previous)
    # A held entry keeps trying a tiny step downhill, to learn when it is free again.
    downhill = -jnp.sign(jax.lax.stop_gradient(_reduce.finite_part(leaf.gradient)))
    probe = 2 * leaf.visible(here).astype(move.dtype) * downhill
    move = jnp.where(held, jnp.where(leaf.is_at_edge(here), 0, probe), move)
    # Each line needs the one before, so that XLA can overwrite the state and then the parameters.
    previous = jnp.where(skipped | jnp.isnan(move), last, here)
    pushed = ~skipped & (jnp.abs(move) > leaf.visible(previous))
    move = jnp.where(skipped, jnp.where(retreats, previous - here, 0), move)
    return move, previous - move if leaf.param is None else previous, pushed


@jax.jit
def _answer(
    moves: Tree, gradients: Tree, seen: Sighting, state: WatchState, params: Tree
) -> tuple[Tree, WatchState]:
    flags = seen.skipped, seen.retreats, state.has_params
    leaves = _split(gradients, state, params), jax.tree.leaves(moves), jax.tree.leaves(seen.held)
    answers = (_pass_on(*parts, *flags) for parts in zip(*leaves, strict=True))
    moves, previous, pushed = _trees(moves, answers)
    has_params = jnp.array(params is not None)
    return moves, state._replace(previous=previous, pushed=pushed, has_params=has_params)
