"""The parts of `test_processes` that run in processes of their own."""

import os
import sys
from pathlib import Path

import jax

NAMES = ["kt", "kt-global", "kt_adam", "auto"]


def resume(folder, devices):
    """Restores each checkpoint onto `devices` devices, and takes 20 more steps."""
    jax.config.update("jax_num_cpu_devices", int(devices))
    import numpy as np
    import orbax.checkpoint as ocp

    from tests import sharded
    from tests.optimizers import OPTIMIZERS

    mesh = sharded.mesh_of(int(devices))
    for name in NAMES:
        opt = OPTIMIZERS[name](40)
        with jax.set_mesh(mesh):
            restored = ocp.StandardCheckpointer().restore(
                Path(folder, name), sharded.fresh(opt, mesh)
            )
            moved, _ = sharded.outcome(*sharded.advance(opt, *restored, range(20, 40), mesh))
        np.save(Path(folder, f"{name}-{devices}.npy"), moved)


def distributed(folder, port, rank):
    """One of two processes that hold a half of each parameter."""
    # On several threads XLA starts independent collectives in any order, and Gloo mixes them up.
    os.environ["PJRT_NPROC"] = "1"
    address = f"127.0.0.1:{port}"
    jax.distributed.initialize(address, 2, int(rank), coordinator_bind_address=address)
    import numpy as np

    from tests import sharded
    from tests.optimizers import OPTIMIZERS

    mesh = sharded.mesh_of(2)
    gather = jax.jit(lambda tree: tree, out_shardings=jax.NamedSharding(mesh, jax.P()))
    for name in NAMES:
        opt = OPTIMIZERS[name](40)
        after = sharded.advance(opt, *sharded.fresh(opt, mesh), range(40), mesh)
        # One collective at a time: Gloo can mix up those that run at once.
        whole = jax.tree.map(lambda leaf: np.asarray(gather(leaf)), jax.block_until_ready(after))
        moved, _ = sharded.outcome(*whole)
        np.save(Path(folder, f"{name}-{rank}.npy"), moved)

    steps, _, state = sharded.large_run(mesh)
    large = [leaf for leaf in jax.tree.leaves(state.factors) if leaf.size > 2**14]
    assert {leaf.size / leaf.addressable_data(0).size for leaf in large} == {2}
    np.savez(Path(folder, f"large-{rank}"), **{k: np.asarray(gather(v)) for k, v in steps.items()})


if __name__ == "__main__":
    {"resume": resume, "distributed": distributed}[sys.argv[1]](*sys.argv[2:])
