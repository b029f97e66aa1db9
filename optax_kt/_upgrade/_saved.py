"""One view of a saved state, whether Orbax, Flax or pickle wrote it."""

import io
import pickle
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from optax_kt._internal._leaves import Tree

REMEDY = "Pass the optimizer and the parameters that the state was saved with."

_ARRAY_PARTS = {
    ("jax._src.array", "_reconstruct_array"),
    ("ml_dtypes", "bfloat16"),
    ("numpy", "dtype"),
    ("numpy", "ndarray"),
    ("numpy._core.multiarray", "_reconstruct"),
    ("numpy._core.multiarray", "scalar"),
    ("numpy._core.numeric", "_frombuffer"),
}


def names(path: jax.tree_util.KeyPath) -> tuple[str, ...]:
    """The formats disagree on containers, but agree on the names along a path."""
    return tuple(jax.tree_util.keystr((key,), simple=True) for key in path)


class Saved(NamedTuple):
    """The arrays of a saved state that lie under `place`."""

    arrays: dict[tuple[str, ...], Any]
    place: tuple[str, ...] = ()

    def at(self, *keys: str) -> Saved:
        return Saved(self.arrays, self.place + keys)

    def has(self, *keys: str) -> bool:
        return self.place + keys in self.arrays

    def holds(self, *keys: str) -> bool:
        """Whether there is any array at or under `keys`."""
        place = self.place + keys
        return any(key[: len(place)] == place for key in self.arrays)

    def get(self, *keys: str) -> jax.Array:
        if not self.has(*keys):
            raise ValueError(f"`saved` has no `{'/'.join(self.place + keys)}`. {REMEDY}")
        return jnp.asarray(self.arrays[self.place + keys])

    def like(self, template: Tree) -> Tree:
        """The arrays in the structure of `template`, and on its devices."""

        def read(path: jax.tree_util.KeyPath, slot: jax.Array) -> jax.Array:
            array = self.get(*names(path))
            if array.shape != jnp.shape(slot):
                raise ValueError(
                    f"`{'/'.join(self.place + names(path))}` was saved with shape {array.shape}, "
                    f"but should have shape {jnp.shape(slot)}. {REMEDY}"
                )
            return placed(array, slot)

        return jax.tree.map_with_path(read, template)


def placed(array: jax.Array, slot: Any) -> jax.Array:
    """A copy with the dtype and sharding of `slot`, in a buffer of its own."""
    slot = jnp.asarray(slot)
    return jax.device_put(jnp.array(array, slot.dtype), slot.sharding if slot.committed else None)


def flattened(tree: Tree) -> Saved:
    return Saved({names(path): leaf for path, leaf in jax.tree.leaves_with_path(tree)})


def unpickled(data: bytes, fresh: Tree, retired: dict[tuple[str, str], type]) -> Tree:
    """Loads arrays, the classes that `fresh` is made of, and `retired` classes. Nothing else."""
    classes = dict(retired)

    class Surveyor(pickle.Pickler):
        def reducer_override(self, part: Any) -> Any:
            if isinstance(part, type):
                classes.setdefault((part.__module__, part.__qualname__), part)
            return NotImplemented

    Surveyor(io.BytesIO()).dump(jax.tree.map(lambda _: 0, fresh))

    class Unpickler(pickle.Unpickler):
        def find_class(self, module: str, name: str) -> Any:
            if (module, name) in _ARRAY_PARTS:
                return super().find_class(module, name)
            if (module, name) not in classes:
                raise ValueError(
                    f"The pickle names `{module}.{name}`, which is no part of this optimizer's "
                    f"state, so it was not loaded. Pickle the state alone. {REMEDY}"
                )
            return classes[module, name]

    return Unpickler(io.BytesIO(data)).load()
