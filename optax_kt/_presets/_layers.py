"""Views a parameter tree as matrices of inputs by outputs, each with its bias as one more row.

A bias is the weight of a constant input. Preconditioned apart from its kernel, it converges slowly
whenever the inputs are not centred. A missed pair or a wrong orientation costs only speed.
"""

import collections
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from optax_kt._internal import _leaves, _reduce
from optax_kt._internal._leaves import Tree


class Block(NamedTuple):
    """Where a matrix is, by position in `jax.tree.leaves`."""

    kernel: int
    bias: int | None
    outputs_first: bool
    inputs: int
    outputs: int

    @property
    def shape(self) -> tuple[int, int]:
        return self.inputs + (self.bias is not None), self.outputs


def _place(path: jax.tree_util.KeyPath) -> tuple[jax.tree_util.KeyPath, str]:
    """A leaf's layer and its name. Flax NNX boxes each leaf in a `value`."""
    if len(path) > 1 and path[-1] == jax.tree_util.GetAttrKey("value"):
        path = path[:-1]
    return path[:-1], jax.tree_util.keystr(path[-1:], simple=True).lower()


def _cuts(shape: tuple[int, ...], outputs_first: bool) -> list[tuple[int, int]]:
    """The ways to split the axes into inputs and outputs."""
    if len(shape) < 2:
        return [(math.prod(shape), 1)]
    cuts = [(math.prod(shape[:axis]), math.prod(shape[axis:])) for axis in range(1, len(shape))]
    return [cut[::-1] if outputs_first else cut for cut in cuts]


def _pair(kernel: tuple[int, ...], bias: tuple[int, ...], outputs_first: bool) -> tuple | None:
    """The orientation and cut that give the kernel one output for each entry of the bias."""
    if sum(n > 1 for n in bias) >= len(kernel):
        return None
    for orientation in (outputs_first, not outputs_first):
        for inputs, outputs in _cuts(kernel, orientation):
            if outputs == math.prod(bias):
                return orientation, inputs, outputs
    return None


def _may_be_layer(kernel: str, bias: str, axes: int, siblings: int) -> bool:
    """From two leaves' names. A pair shares a scale, so unrelated leaves must not become one."""
    if bias.isdigit():
        return siblings == 2 and axes > 1
    is_short_for_bias = bias.startswith("b") and kernel.startswith(("w", "k"))
    return is_short_for_bias or bias.startswith(("bias", "intercept"))


def find_blocks(tree: Tree, may_be_layer: Callable = _may_be_layer) -> dict[str, list[Block]]:
    """The tree's blocks, grouped by shape and dtype so that each group is one batch of work."""
    layers = collections.defaultdict(list)
    for index, (path, leaf) in enumerate(jax.tree.leaves_with_path(tree)):
        layer, name = _place(path)
        layers[layer].append((index, name, getattr(leaf, "shape", ()), _leaves.working_dtype(leaf)))

    groups = collections.defaultdict(list)
    for members in layers.values():
        waiting = sorted(members, key=lambda member: -len(member[2]))
        while waiting:
            index, name, shape, dtype = waiting.pop(0)
            outputs_first = name.startswith("weight")  # Equinox's layout; Flax and Haiku differ.
            block = Block(index, None, outputs_first, *min(_cuts(shape, outputs_first), key=max))
            for other in waiting:
                may_be_bias = may_be_layer(name, other[1], len(shape), len(members))
                if (
                    may_be_bias
                    and other[3] == dtype
                    and (cut := _pair(shape, other[2], outputs_first))
                ):
                    block = Block(index, other[0], *cut)
                    waiting.remove(other)
                    break
            groups["{}x{}_{}".format(*block.shape, dtype)].append(block)
    return dict(groups)


def stack(blocks: list[Block], leaves: list[Any]) -> jax.Array:
    """One group's matrices along a first axis."""

    def parts(block: Block) -> list[jax.Array]:
        kernel = leaves[block.kernel]
        if block.outputs_first:
            kernel = kernel.reshape(block.outputs, block.inputs).T
        return [kernel] if block.bias is None else [kernel, leaves[block.bias]]

    # Joining flat arrays is a plain copy; XLA's CPU back end joins matrices entry by entry.
    flat = jnp.concatenate([part.ravel() for block in blocks for part in parts(block)])
    return flat.reshape(len(blocks), *blocks[0].shape)


def unstack(blocks: list[Block], matrices: jax.Array, like: list[Any]) -> dict[int, jax.Array]:
    """The inverse of `stack`, by leaf position."""
    leaves = {}
    for block, matrix in zip(blocks, matrices, strict=True):
        kernel = matrix[: block.inputs]
        leaves[block.kernel] = kernel.T if block.outputs_first else kernel
        if block.bias is not None:
            leaves[block.bias] = matrix[-1]
    return {index: leaf.reshape(like[index].shape) for index, leaf in leaves.items()}


def positions(tree: Tree) -> jax.Array:
    """For each leaf, the position of its layer's kernel."""
    kernels = np.arange(max(len(jax.tree.leaves(tree)), 1), dtype=np.int32)
    for blocks in find_blocks(tree).values():
        for block in blocks:
            if block.bias is not None:
                kernels[block.bias] = block.kernel
    return jnp.array(kernels)


class Layers(NamedTuple):
    """Reduces a tree to a vector with an entry for each leaf, that of its whole layer.

    The positions come from the state, because `shard_map` may have changed the leaves' shapes.
    """

    positions: jax.Array
    anchor: jax.Array
    dtype: DTypeLike

    @classmethod
    def of(cls, params: Tree) -> "Layers":
        """For `init`, where the leaves are whole."""
        return cls(positions(params), jnp.zeros(()), _leaves.scalar_dtype(params))

    def kernels(self) -> jax.Array:
        """True for one leaf of each layer."""
        return self.positions == jnp.arange(len(self.positions), dtype=jnp.int32)

    def pool(self, per_leaf: jax.Array, segments: Callable = jax.ops.segment_sum) -> jax.Array:
        return segments(per_leaf, self.positions, len(per_leaf))[self.positions]

    def entries(self, params: Tree) -> jax.Array:
        """The number of weights, from whole leaves."""
        sizes = [float(math.prod(jnp.shape(leaf))) for leaf in jax.tree.leaves(params)]
        return self.pool(jnp.array(sizes or [1], self.dtype))

    def reduce(self, terms: Callable[..., tuple[list, list]], *trees: Tree) -> list[jax.Array]:
        """In one pass over each leaf, the sums and then the maxima of what `terms` returns."""
        rows = []
        for leaves in zip(*map(jax.tree.leaves, trees), strict=True):
            sums, maxima = terms(*leaves)
            totals = _reduce.jointly(self.anchor, sums=sums, maxima=jax.lax.stop_gradient(maxima))
            rows.append(jnp.stack(totals).astype(self.dtype))
        summed, peaks = jnp.split(jnp.stack(rows), [len(sums)], axis=1)
        return [*self.pool(summed).T, *self.pool(peaks, jax.ops.segment_max).T]
