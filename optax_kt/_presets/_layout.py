"""Decides which matrices `auto` whitens, and in what blocks."""

import collections
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import optax
from optax.contrib import MuonDimensionNumbers

from optax_kt._internal import _adapters
from optax_kt._internal._leaves import Tree
from optax_kt._presets import _views
from optax_kt._presets._views import Axes, Leaf, View

# The longest side that gets one factor is the first of these that keeps the factors in budget.
_LIMITS = (512, 256, 128, 64, 32)
_LONGEST_BLOCK = 256
_USUAL_DEVICES = 8  # A long side has at least so many blocks, so that its shards hold whole ones.
_FREE_ENTRIES = 2**21  # Any model may have so many entries in its bases: 16 MB of state.
_ENTRIES_PER_WEIGHT = 0.36  # With the other 13 bytes, the state stays under 16.
# A longer side stays diagonal, unless the other is at least a quarter as long. It lists tokens or
# pixels, and a network learns noise if their rare combinations are whitened.
_LONGEST_IN_NETWORK, _LONGEST_ALONE = 512, 8192
# Matrices of one shape are worked on together, up to this size or this share of the model. Fewer
# batches compile sooner, and smaller ones need less memory.
_BATCH_ENTRIES, _BATCH_SHARE = 2**20, 1 / 16

# `dimension_numbers` in a form that can be hashed: a function, or pairs of a path and its axes.
Overrides = Callable[[Tree], Tree] | tuple


class Cut(NamedTuple):
    """A side of a matrix in equal blocks, the last one padded. Blocks of 1 need no factor."""

    blocks: int
    length: int


class Matrix(NamedTuple):
    """A stack of matrices, each with its bias, if any, as one more row.

    A bias is the weight of a constant input. Whitened apart from its kernel, it converges slowly
    whenever the inputs are not centred.
    """

    kernel: Leaf
    bias: Leaf | None
    axes: Axes
    cuts: tuple[Cut, Cut]

    def sizes(self) -> tuple[int, ...]:
        """Of the stack, the inputs and the outputs."""
        return _sizes(self.kernel, self.axes)

    def positions(self) -> list[int]:
        return [leaf.position for leaf in (self.kernel, self.bias) if leaf]

    def factor_entries(self) -> int:
        return self.sizes()[0] * sum(count * n * n for count, n in self.cuts if n > 1)


def _sizes(leaf: Leaf, axes: Axes) -> tuple[int, ...]:
    return tuple(math.prod(leaf.lengths(part)) for part in axes)


def _is_numbers(node: Any) -> bool:
    return isinstance(node, MuonDimensionNumbers)


def as_overrides(dimension_numbers: Any) -> Overrides:
    """The argument of that name, checked."""
    found = jax.tree.leaves_with_path(dimension_numbers, _is_numbers)
    if callable(dimension_numbers) and not all(_is_numbers(node) for _, node in found):
        return dimension_numbers
    for path, node in found:
        if not _is_numbers(node):
            raise TypeError(
                f"`dimension_numbers{jax.tree_util.keystr(path)}` is {node!r}. Give an "
                "`optax.contrib.MuonDimensionNumbers`, or `None` for the default reading."
            )
    return tuple(
        (path, tuple((side,) if isinstance(side, int) else tuple(side) for side in node))
        for path, node in found
    )


def _overridden(tree: Tree, overrides: Overrides) -> list[View]:
    resolved: Any = as_overrides(overrides(tree)) if callable(overrides) else overrides
    given = dict(resolved)
    nodes = jax.tree.leaves_with_path(tree, lambda x: x is None or isinstance(x, optax.MaskedNode))
    known = {place[:n] for place, _ in nodes for n in range(len(place) + 1)}
    for path in given.keys() - known:
        raise ValueError(
            f"`dimension_numbers{jax.tree_util.keystr(path)}` matches no parameter. Give a tree "
            "like `params` or a prefix of it, or a function that returns one."
        )

    def override(view: View) -> View:
        path, rank = view.kernel.path, len(view.kernel.shape)
        sides = next((given[path[:n]] for n in range(len(path) + 1) if path[:n] in given), None)
        if sides is None or rank < 2:
            return view
        inputs, outputs = (tuple(axis + rank * (axis < 0) for axis in side) for side in sides)
        stack = tuple(axis for axis in range(rank) if axis not in inputs + outputs)
        if sorted(stack + inputs + outputs) != list(range(rank)):
            raise ValueError(
                f"`params{jax.tree_util.keystr(path)}` has shape {view.kernel.shape}, but its "
                f"`dimension_numbers` are {sides}. Name each axis at most once, and no others."
            )
        return view._replace(axes=Axes(stack, inputs, outputs))

    return list(map(override, _views.of(tree)))


def _cut(length: int, limit: int) -> Cut:
    """The count of blocks is a power of two, so that their edges are those of shards and heads."""
    if length <= limit:
        return Cut(1, length)
    blocks = 1 << (math.ceil(length / min(limit, _LONGEST_BLOCK)) - 1).bit_length()
    blocks = max(blocks, _USUAL_DEVICES if length > _LIMITS[0] else 1)
    return Cut(blocks, math.ceil(length / blocks))


def _matrices(view: View, limit: int, is_network: bool) -> list[Matrix]:
    kernel, bias, axes, is_adapter = view
    _, inputs, outputs = _sizes(kernel, axes)

    def cut(length: int, other: int) -> Cut:
        if other == 1:  # A vector's factor is large for its size, and a network has many.
            is_factored = length <= limit and (bool(axes.outputs) or not is_network)
        else:
            longest = max(_LONGEST_IN_NETWORK if is_network else _LONGEST_ALONE, 4 * other)
            is_factored = length <= (other if is_adapter else longest)
        return _cut(length, limit) if is_factored else Cut(length, 1)

    rows, columns = cut(inputs, outputs), cut(outputs, inputs)
    if bias is None:
        return [Matrix(kernel, None, axes, (rows, columns))]
    if rows.blocks == 1 and _views.fits(bias, kernel, axes):
        return [Matrix(kernel, bias, axes, (Cut(1, inputs + 1), columns))]
    apart = View(bias, None, Axes((), tuple(range(len(bias.shape))), ()))
    return [Matrix(kernel, None, axes, (rows, columns)), *_matrices(apart, limit, True)]


def matrices(tree: Tree, overrides: Overrides) -> list[Matrix]:
    """Every leaf of `tree` is in one of them."""
    views = _overridden(tree, overrides)
    sizes = [_sizes(view.kernel, view.axes) for view in views]
    is_network = sum(stack for stack, *sides in sizes if min(sides) > 1) > 1
    budget = max(_FREE_ENTRIES, _ENTRIES_PER_WEIGHT * sum(map(math.prod, sizes)))
    for limit in _LIMITS:
        found = [matrix for view in views for matrix in _matrices(view, limit, is_network)]
        if sum(matrix.factor_entries() for matrix in found) <= budget:
            break
    return found


def batches(tree: Tree, overrides: Overrides) -> dict[str, list[Matrix]]:
    """The matrices in batches of work, named for their first leaf and their shape."""
    alike, total = collections.defaultdict(list), 0
    for matrix in matrices(tree, overrides):
        total += math.prod(matrix.sizes())
        alike[matrix.sizes(), matrix.bias is None, matrix.cuts, matrix.kernel.dtype].append(matrix)
    found, entries = {}, max(_BATCH_ENTRIES, int(_BATCH_SHARE * total))
    for (sizes, *_), group in alike.items():
        most = max(entries // math.prod(sizes), 1)
        for batch in (group[start : start + most] for start in range(0, len(group), most)):
            shape = "x".join(map(str, (len(batch) * sizes[0], *sizes[1:])))
            found[f"{batch[0].kernel.position}_{shape}"] = batch
    return found


def describe(params: Tree, *, dimension_numbers: Any = None) -> str:
    """A table of how `auto` reads `params`, with a line for each stack of matrices.

    Args:
        params: The parameters, or their `jax.ShapeDtypeStruct`s.
        dimension_numbers: As for `auto`.

    Examples:
        >>> import jax.numpy as jnp, optax_kt
        >>> params = {"w": jnp.zeros((64, 8)), "b": jnp.zeros(8)}
        >>> params["experts"] = jnp.zeros((8, 256, 1024))
        >>> print(optax_kt.describe(params))
        leaf     shape           stack  inputs  outputs   bias
        experts  (8, 256, 1024)  8      256     8 of 128  -
        w        (64, 8)         1      65      8         b
    """

    def name(leaf: Leaf | None) -> str:
        return "-" if leaf is None else jax.tree_util.keystr(leaf.path, simple=True, separator="/")

    def side(cut: Cut) -> str:
        if cut.blocks == 1:
            return str(cut.length)
        return f"{cut.blocks} diagonal" if cut.length == 1 else f"{cut.blocks} of {cut.length}"

    lines = [("leaf", "shape", "stack", "inputs", "outputs", "bias")]
    for matrix in matrices(_adapters.trainable(params), as_overrides(dimension_numbers)):
        kernel, bias, _, (rows, columns) = matrix
        counts = str(kernel.shape), str(matrix.sizes()[0]), side(rows), side(columns)
        lines.append((name(kernel), *counts, name(bias)))
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    return "\n".join(
        "  ".join(map(str.ljust, line, widths, strict=True)).rstrip() for line in lines
    )
