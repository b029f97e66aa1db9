"""How release 0.1.0 saw a tree: as matrices of inputs by outputs, with the bias as one more row."""

import collections
import math
from typing import NamedTuple

import jax
import jax.numpy as jnp

from optax_kt._internal import _leaves
from optax_kt._internal._leaves import Tree


class Block(NamedTuple):
    """Where a matrix is, by position in `jax.tree.leaves`."""

    kernel: int
    bias: int | None
    outputs_first: bool
    inputs: int
    outputs: int

    def members(self) -> list[int]:
        return [self.kernel] if self.bias is None else [self.kernel, self.bias]

    def shape(self) -> tuple[int, int]:
        return self.inputs + (self.bias is not None), self.outputs

    def matrix(self, leaves: list[jax.Array]) -> jax.Array:
        """As a stack of one."""
        kernel, *bias = (leaves[position] for position in self.members())
        if self.outputs_first:
            kernel = kernel.reshape(self.outputs, self.inputs).T
        return jnp.concatenate([x.ravel() for x in (kernel, *bias)]).reshape(1, *self.shape())

    def write(self, stack: jax.Array, leaves: list[jax.Array]) -> None:
        """The inverse of `matrix`, in place."""
        kernel = stack[0, : self.inputs]
        parts = kernel.T if self.outputs_first else kernel, stack[0, -1]
        for position, part in zip(self.members(), parts, strict=False):
            leaves[position] = part.reshape(leaves[position].shape)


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


def groups(tree: Tree) -> dict[str, list[Block]]:
    """The tree's blocks, under the names of their stacked factors."""
    layers = collections.defaultdict(list)
    for index, (path, leaf) in enumerate(jax.tree.leaves_with_path(tree)):
        if len(path) > 1 and path[-1] == jax.tree_util.GetAttrKey("value"):
            path = path[:-1]
        name = jax.tree_util.keystr(path[-1:], simple=True).lower()
        layers[path[:-1]].append((index, name, leaf.shape, _leaves.working_dtype(leaf)))

    found = collections.defaultdict(list)
    for members in layers.values():
        waiting = sorted(members, key=lambda member: -len(member[2]))
        while waiting:
            index, name, shape, dtype = waiting.pop(0)
            outputs_first = name.startswith("weight")
            block = Block(index, None, outputs_first, *min(_cuts(shape, outputs_first), key=max))
            for other in waiting:
                may_be_bias = other[3] == dtype and (len(members) == 2 or other[1].startswith("b"))
                if may_be_bias and (cut := _pair(shape, other[2], outputs_first)):
                    block = Block(index, other[0], *cut)
                    waiting.remove(other)
                    break
            found["{}x{}_{}".format(*block.shape(), dtype)].append(block)
    return dict(found)
