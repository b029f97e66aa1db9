"""Tells the compiler how to spread factors and their products over the parameters' mesh.

Left to itself, it gathers whole matrices. Each axis of the mesh goes to the first of some choices
that it divides. On one device, and inside `shard_map`, all of this does nothing.
"""

import math
from collections.abc import Callable

import jax
from jax.sharding import AbstractMesh, Mesh, NamedSharding

from optax_kt._internal._leaves import Tree

_LEAST_SPLIT = 2**14  # Smaller arrays cost less to copy than to send around.
_ANY = 0  # As a number of pieces: any count of devices, if need be with padding.


def mesh_of(tree: Tree) -> Mesh | AbstractMesh | None:
    for leaf in jax.tree.leaves(tree):
        known = jax.typeof(leaf) if isinstance(leaf, jax.core.Tracer) else leaf
        mesh = getattr(getattr(known, "sharding", None), "mesh", None)
        if mesh is not None and mesh.size > 1 and not mesh.manual_axes:
            return mesh
    return None


def _spread(array: jax.Array, choices: list, mesh: Mesh | AbstractMesh | None = None) -> jax.Array:
    """`choices` are pairs of an axis and the number of pieces that it has."""
    mesh = mesh or mesh_of(array)
    if mesh is None:
        return array
    names: list[tuple] = [() for _ in array.shape]
    for name, devices in mesh.shape.items() if array.size >= _LEAST_SPLIT else ():
        for axis, pieces in choices:
            if pieces % (devices * math.prod(mesh.shape[other] for other in names[axis])) == 0:
                names[axis] += (name,)
                break
    sharding = NamedSharding(mesh, jax.P(*names))
    if isinstance(mesh, Mesh):
        return jax.device_put(array, sharding)
    place = jax.reshard if mesh.explicit_axes else jax.lax.with_sharding_constraint
    return place(array, sharding)


def stored(factors: Tree, mesh: Mesh | AbstractMesh | None) -> Tree:
    """Split along the stack, else the blocks, else their rows."""
    return jax.tree.map(lambda x: _spread(x, list(enumerate(x.shape[:3])), mesh), factors)


def whole_blocks(blocks: jax.Array) -> jax.Array:
    """For work on each block alone."""
    choices = list(enumerate(blocks.shape[:2]))
    return _spread(blocks, [*choices, (max(choices, key=lambda choice: choice[1])[0], _ANY)])


def for_product(matrices: jax.Array, blocks: jax.Array, side: int) -> tuple[jax.Array, jax.Array]:
    """For a product with the blocks of the rows (side 0) or the columns: no block is divided."""
    mesh = mesh_of(matrices)
    if mesh is None or blocks.shape[1] % mesh.size == 0:  # Then the matrices can stay as they are.
        return matrices, blocks
    pieces = list(matrices.shape)
    pieces[1 + side] = blocks.shape[1]
    kept = list(enumerate(blocks.shape[: 2 - side]))
    return _spread(matrices, list(enumerate(pieces))), _spread(blocks, kept)


def by_the_compiler(function: Callable, results_like: Tree) -> Callable:
    """On explicit axes, products that contract over a split axis need the compiler too."""
    mesh = mesh_of(results_like)
    if mesh is None or not mesh.explicit_axes:
        return function
    specs = jax.tree.map(lambda leaf: jax.typeof(leaf).sharding.spec, results_like)

    def call(*args: Tree) -> Tree:
        with jax.sharding.use_abstract_mesh(mesh.abstract_mesh):
            return jax.sharding.auto_axes(function, out_sharding=specs)(*args)

    return call
