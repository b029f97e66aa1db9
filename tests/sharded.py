"""A run whose parameters are split over a mesh, for tests in this process and in others."""

import functools

import jax
import numpy as np
import optax
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import optax_kt
from tests.optimizers import step

SPECS = {"kernel": P("x", None), "bias": P(), "table": P(None, "x")}
SHAPES = {"kernel": (16, 6), "bias": (6,), "table": (6, 8)}


def mesh_of(devices, kind=AxisType.Auto):
    return jax.make_mesh(
        (devices,), ("x",), axis_types=(kind,), devices=jax.devices("cpu")[:devices]
    )


def place(tree, mesh, specs=SPECS):
    def put(value, spec):
        return jax.make_array_from_callback(
            value.shape, NamedSharding(mesh, spec), value.__getitem__
        )

    return jax.tree.map(put, tree, specs)


def start():
    """Entries that sum to 1, so that they suit `experts` too."""
    return {name: np.full(shape, 1 / 150, np.float32) for name, shape in SHAPES.items()}


def gradient_at(time):
    rng = np.random.default_rng(time)
    gradients = {
        name: rng.normal(0.3, size=shape).astype(np.float32) for name, shape in SHAPES.items()
    }
    gradients["kernel"][time % 16, 0] = np.nan
    return gradients


@functools.cache
def _jitted(opt, wrap):
    return jax.jit(wrap(functools.partial(step, opt)))


def advance(opt, params, state, times, mesh, wrap=lambda step: step):
    for time in times:
        params, state = _jitted(opt, wrap)(params, state, place(gradient_at(time), mesh))
    return params, state


def fresh(opt, mesh):
    params = place(start(), mesh)
    return params, opt.init(params)


def outcome(params, state):
    """How far each weight has moved, and the count of skipped entries."""
    weights = jax.device_get(jax.jit(optax_kt.eval_params)(state, params))
    moved = jax.tree.leaves(jax.tree.map(np.subtract, weights, start()))
    return np.hstack([leaf.ravel() for leaf in moved]), int(optax_kt.diagnostics(state)["skipped"])


def state_specs(opt, state):
    return optax.tree.map_params(
        opt, lambda _, spec: spec, state, SPECS, transform_non_params=lambda _: P()
    )


def large_run(mesh):
    """Eight experts, a stack that eight devices do not divide, and a side in eight blocks.

    Returns the sixth steps of `kronecker_direction`, and its first and last states.
    """
    shapes = {"experts": (8, 48, 64), "layers": (3, 80, 96), "long": (576, 160)}
    specs = {"experts": P("x"), "layers": P(None, None, "x"), "long": P("x")}
    opt, rng = optax_kt.kronecker_direction(), np.random.default_rng(0)

    def draw():
        return place({k: np.float32(rng.normal(size=s)) for k, s in shapes.items()}, mesh, specs)

    first = state = opt.init(draw())
    for _ in range(6):
        steps, state = jax.block_until_ready(opt.update(draw(), state))
    return steps, first, state


def assert_steps_of_one_device(steps):
    for name, expected in jax.device_get(_large_steps_on_one_device()).items():
        assert np.linalg.norm(np.asarray(steps[name]) - expected) < 0.01 * np.linalg.norm(expected)


@functools.cache
def _large_steps_on_one_device():
    return large_run(mesh_of(1))[0]
