"""Reads a parameter tree as layers: stacks of matrices of inputs by outputs, and their biases.

Only names and shapes tell which is which. A wrong reading costs speed, never correctness.
"""

import collections
import math
import re
from typing import Any, NamedTuple

import jax

from optax_kt._internal import _leaves
from optax_kt._internal._leaves import Tree

Shape = tuple[int, ...]


class Axes(NamedTuple):
    """A leaf's axes by role. One without outputs is a vector."""

    stack: Shape
    inputs: Shape
    outputs: Shape


class Leaf(NamedTuple):
    """What is known about a leaf."""

    position: int  # In `jax.tree.leaves`.
    path: jax.tree_util.KeyPath
    shape: Shape
    dtype: Any
    name: str
    owner: str  # The name and the class of what holds it.

    def lengths(self, axes: Shape) -> Shape:
        return tuple(self.shape[axis] for axis in axes)


class View(NamedTuple):
    """A layer."""

    kernel: Leaf
    bias: Leaf | None
    axes: Axes
    is_adapter: bool = False  # Half of a low-rank pair, as in LoRA.


def of(tree: Tree) -> list[View]:
    """The tree's layers, in the order of their kernels."""
    views = []
    for siblings in _families(tree):
        waiting = sorted(siblings, key=lambda leaf: -len(leaf.shape))
        while waiting:
            kernel = waiting.pop(0)
            candidates = (leaf for leaf in waiting if _may_be_bias(leaf, kernel, len(siblings)))
            pairs = ((leaf, _axes_by_bias(kernel, leaf)) for leaf in candidates)
            bias, axes = next((pair for pair in pairs if pair[1]), (None, None))
            if bias:
                waiting.remove(bias)
            views.append(View(kernel, bias, axes or _axes(kernel), _is_adapter(kernel, siblings)))
    return sorted(views, key=lambda view: view.kernel.position)


def fits(bias: Leaf, kernel: Leaf, axes: Axes) -> bool:
    """Whether `bias` has one entry for each output of each matrix, in their order."""
    expected = kernel.lengths(axes.stack + axes.outputs)
    return _squeezed(bias.shape) in (_squeezed(expected), (math.prod(expected),))


def _squeezed(shape: Shape) -> Shape:
    return tuple(length for length in shape if length > 1)


def _families(tree: Tree) -> list[list[Leaf]]:
    """The leaves by parent. A flat name such as `encoder.norm.bias` names its parent too."""
    classes = {}

    def note_class(path: jax.tree_util.KeyPath, node: Any) -> bool:
        classes[path] = type(node).__name__
        return False

    families = collections.defaultdict(list)
    found = jax.tree.leaves_with_path(tree, note_class, is_leaf_takes_path=True)
    for position, (path, leaf) in enumerate(found):
        is_boxed = len(path) > 1 and path[-1] == jax.tree_util.GetAttrKey("value")  # By Flax NNX.
        keys = path[:-1] if is_boxed else path
        *parents, name = re.split("[./]", jax.tree_util.keystr(keys, simple=True, separator="/"))
        owner = " ".join([*parents[-2:], classes[keys[:-1]]]).lower()
        shape, dtype = getattr(leaf, "shape", ()), _leaves.working_dtype(leaf)
        families[tuple(parents)].append(Leaf(position, path, shape, dtype, name.lower(), owner))
    return list(families.values())


def _says(leaf: Leaf, words: str) -> bool:
    return bool(re.search(words, f"{leaf.owner} {leaf.name}"))


def _may_be_bias(bias: Leaf, kernel: Leaf, siblings: int) -> bool:
    """From the names. A pair shares a scale, so unrelated leaves must not become one."""
    if bias.dtype != kernel.dtype or len(_squeezed(bias.shape)) >= len(kernel.shape):
        return False
    if bias.name.isdigit():
        return siblings == 2 and len(kernel.shape) > 1
    is_short_for_bias = bias.name.startswith("b") and kernel.name.startswith(("w", "k"))
    if not (is_short_for_bias or re.search("bias|intercept", bias.name)):
        return False
    # `bias_hh` goes with `weight_hh`, and `b2` with `w2`.
    tag, kernel_tag = (
        re.sub(r"bias(es)?|intercept|weights?|kernel|^[bwk](eta)?|_", "", leaf.name)
        for leaf in (bias, kernel)
    )
    return not tag or tag == kernel_tag


def _has_outputs_first(leaf: Leaf) -> bool:
    """As in Equinox and PyTorch, whose embeddings have a row for each input all the same."""
    return "weight" in leaf.name and not _says(leaf, r"emb(?!.*linear)|wte|wpe")


def _cut(leaf: Leaf, stacked: int, split: int, outputs_first: bool) -> Axes:
    every = tuple(range(len(leaf.shape)))
    sides = every[stacked:split], every[split:]
    return Axes(every[:stacked], *(sides[::-1] if outputs_first else sides))


def _axes_by_bias(kernel: Leaf, bias: Leaf) -> Axes | None:
    """A bias has the axes of the stack and those of the outputs."""
    rank, usual = len(kernel.shape), _has_outputs_first(kernel)
    if rank == 1:
        return _cut(kernel, 0, 1, False)
    if usual and len(_squeezed(bias.shape)) > 1:  # There the outputs have one axis.
        cuts = [_cut(kernel, split - 1, split, True) for split in range(2, rank)]
    else:
        cuts = []
    cuts += [
        _cut(kernel, stacked, split, outputs_first)
        for outputs_first in (usual, not usual)
        for stacked in range(rank - 1)
        for split in range(stacked + 1, rank)
    ]
    return next((axes for axes in cuts if fits(bias, kernel, axes)), None)


def _axes(leaf: Leaf) -> Axes:
    """With no bias to go by, the last two axes are the matrix, unless they look like more."""
    rank, outputs_first = len(leaf.shape), _has_outputs_first(leaf)
    is_gain = _says(leaf, r"(norm|\bln)([\w ]* (weight|gamma|g)|_?\d*)$")
    if rank < 2 or is_gain or leaf.name in ("bias", "scale"):
        return _cut(leaf, max(rank - 1, 0), rank, False)
    if rank > 2:
        first, middle, last = leaf.shape[-3:]
        window = leaf.shape[-2:] if outputs_first else leaf.shape[-4:-2]
        if rank > 3 and window[0] == window[1] and window[0] in (1, 3, 5, 7):
            return _cut(leaf, rank - 4, rank - 3 if outputs_first else rank - 1, outputs_first)
        if _says(leaf, "conv"):
            return _cut(leaf, 0, 1 if outputs_first else rank - 1, outputs_first)
        if first > max(middle, last) and not outputs_first:  # Inputs, heads, head size.
            return _cut(leaf, rank - 3, rank - 2, False)
        if first * middle == last and _says(leaf, r"att|out|\bw?_?o\b|o_proj"):  # The reverse.
            return _cut(leaf, rank - 3, rank - 1, False)
    return _cut(leaf, rank - 2, rank - 1, outputs_first)


def _is_adapter(leaf: Leaf, siblings: list[Leaf]) -> bool:
    """Named so, or one of two matrices that meet in a narrow waist."""
    matrices = [other.shape[-2:] for other in siblings if len(other.shape) > 1]
    if len(leaf.shape) < 2 or len(matrices) != 2:
        return _says(leaf, "lora")
    (a, b), (c, d) = matrices
    return _says(leaf, "lora") or (8 * b == 8 * c <= min(a, d)) or (8 * a == 8 * d <= min(b, c))
