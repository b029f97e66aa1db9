"""Checkpoints restored in a new process, and training across two."""

import functools
import os
import socket
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
import orbax.checkpoint as ocp

from tests import sharded
from tests.optimizers import OPTIMIZERS
from tests.other_process import NAMES


def run_together(*commands):
    processes = [
        subprocess.Popen(
            [sys.executable, "-m", "tests.other_process", *map(str, command)],
            cwd=Path(__file__).parents[1],
            env=os.environ | {"JAX_PLATFORMS": "cpu"},
        )
        for command in commands
    ]
    try:
        assert [process.wait(timeout=400) for process in processes] == [0] * len(commands)
    finally:
        for process in processes:
            process.kill()


@functools.cache
def uninterrupted(name):
    """The checkpoint after 20 steps on four devices, and the outcome after 40."""
    opt, mesh = OPTIMIZERS[name](40), sharded.mesh_of(4)
    with jax.set_mesh(mesh):
        halfway = sharded.advance(opt, *sharded.fresh(opt, mesh), range(20), mesh)
        return halfway, sharded.outcome(*sharded.advance(opt, *halfway, range(20, 40), mesh))[0]


def assert_close(file, name):
    expected = uninterrupted(name)[1]
    np.testing.assert_allclose(np.load(file), expected, atol=2e-3 * np.abs(expected).max())


def test_orbax_resumes_bit_for_bit_and_on_another_number_of_devices(tmp_path):
    with ocp.StandardCheckpointer() as checkpointer:
        for name in NAMES:
            checkpointer.save(tmp_path / name, uninterrupted(name)[0])
    run_together(["resume", tmp_path, 4], ["resume", tmp_path, 2])
    for name in NAMES:
        np.testing.assert_array_equal(np.load(tmp_path / f"{name}-4.npy"), uninterrupted(name)[1])
        assert_close(tmp_path / f"{name}-2.npy", name)


def test_two_processes_equal_one(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]
    run_together(*(["distributed", tmp_path, port, rank] for rank in (0, 1)))
    for name in NAMES:
        for rank in (0, 1):
            assert_close(tmp_path / f"{name}-{rank}.npy", name)
    sharded.assert_steps_of_one_device(np.load(tmp_path / "large-1.npz"))
