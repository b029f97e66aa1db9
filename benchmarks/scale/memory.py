"""What `auto(T)` needs at the shapes of real models, as XLA plans it. Nothing is allocated."""

from typing import Any

import jax
import optax
from jax.sharding import AxisType, Mesh, NamedSharding
from tqdm import tqdm

import optax_kt
from benchmarks.markdown import table, write
from benchmarks.scale.compiling import compiled
from benchmarks.scale.shapes import LORA, MODELS

DEVICES = 8


def split(params: Any, mesh: Mesh) -> Any:
    """Each matrix by its rows, as in fully sharded data parallelism."""

    def place(path: jax.tree_util.KeyPath, leaf: jax.ShapeDtypeStruct) -> jax.ShapeDtypeStruct:
        is_matrix = jax.tree_util.keystr(path[-1:], simple=True) in ("kernel", "embedding")
        spec = jax.P(*[None] * (leaf.ndim - 2), "x") if is_matrix else jax.P()
        return leaf.update(sharding=NamedSharding(mesh, spec))

    return jax.tree.map_with_path(place, params)


def main() -> None:
    jax.config.update("jax_num_cpu_devices", DEVICES)
    opt, rows = optax_kt.auto(total_steps=1000), []
    mesh = jax.make_mesh((DEVICES,), ("x",), (AxisType.Auto,))
    cases = [(name, stacked) for name in MODELS for stacked in (True, False)]
    for name, stacked in tqdm(cases):
        params = MODELS[name].params(stacked)
        runs = compiled(opt, params), compiled(opt, split(params, mesh), DEVICES)
        sizes = (f"{size:.1f}" for run in runs for size in (run.state, run.temporary))
        rows.append([name + ", stacked" * stacked, *sizes])
    ratio = compiled(opt, LORA).state / compiled(optax.adamw(1e-3), LORA).state
    header = ["Bytes for each local parameter", "State", "Temporaries"]
    header += [f"State, {DEVICES} devices", f"Temporaries, {DEVICES} devices"]
    write("scale_memory", table(header, rows) + f"\nLoRA's state is {ratio:.1f} times AdamW's.\n")


if __name__ == "__main__":
    main()
