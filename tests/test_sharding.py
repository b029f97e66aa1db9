"""Eight devices give what one gives, or a clear error."""

import contextlib
import functools
import re

import jax
import numpy as np
import optax
import pytest
from jax.sharding import AxisType, NamedSharding

import optax_kt
from tests import sharded
from tests.optimizers import OPTIMIZERS, each, step
from tests.sharded import SPECS, advance, fresh, mesh_of, outcome

STEPS = range(20)
NAMES = ["kt", "kt-given", "kt-leaf", "kt-global", "constrained", "experts", "kt_adam", "auto"]
NEED_WHOLE_PARAMS = ["constrained", "experts", "auto"]
COLLECTIVE = r"= (.*?) (?:all-reduce|all-gather|all-to-all|reduce-scatter|collective-permute)\("


@functools.cache
def on_one_device(name):
    opt, mesh = OPTIMIZERS[name](20), mesh_of(1)
    return outcome(*advance(opt, *fresh(opt, mesh), STEPS, mesh))


def assert_equals_one_device(name, params, state):
    (moved, skipped), (expected, expected_skipped) = outcome(params, state), on_one_device(name)
    np.testing.assert_allclose(moved, expected, atol=2e-3 * np.abs(expected).max())
    assert skipped == expected_skipped == len(STEPS)


def shard_mapped(opt, state, mesh, **options):
    specs = sharded.state_specs(opt, state)
    return functools.partial(
        jax.shard_map,
        mesh=mesh,
        in_specs=(SPECS, specs, SPECS),
        out_specs=(SPECS, specs),
        **options,
    )


@each(NAMES)
@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
@pytest.mark.parametrize("context", [jax.set_mesh, contextlib.nullcontext])
def test_named_sharding(name, kind, context):
    opt, mesh = OPTIMIZERS[name](20), mesh_of(8, kind)
    with context(mesh):
        before = fresh(opt, mesh)
        after = advance(opt, *before, STEPS, mesh)
    assert_equals_one_device(name, *after)

    def check(leaf, spec):
        assert leaf.sharding.is_equivalent_to(NamedSharding(mesh, spec), leaf.ndim)

    for params, state in (before, after):
        jax.tree.map(check, params, SPECS)
        optax.tree.map_params(opt, check, state, SPECS)


@each(NAMES)
def test_sharding_types_stay_fixed(name):
    opt, mesh = OPTIMIZERS[name](20), mesh_of(8, AxisType.Explicit)
    with jax.set_mesh(mesh):
        params, state = fresh(opt, mesh)
        others = jax.jit(opt.init)(params), opt.update(params, state, params)[1]
    for other in others:
        assert jax.tree.map(jax.typeof, other) == jax.tree.map(jax.typeof, state)


@each(name for name in NAMES if name not in NEED_WHOLE_PARAMS)
def test_shard_map(name):
    opt, mesh = OPTIMIZERS[name](20), mesh_of(8)
    params, state = fresh(opt, mesh)
    after = advance(opt, params, state, STEPS, mesh, shard_mapped(opt, state, mesh))
    assert_equals_one_device(name, *after)


@each(NEED_WHOLE_PARAMS)
def test_shard_map_is_refused_where_shards_would_not_do(name):
    opt, mesh = OPTIMIZERS[name](20), mesh_of(8)
    params, state = fresh(opt, mesh)
    with pytest.raises(ValueError, match="needs whole `params`"):
        advance(opt, params, state, STEPS, mesh, shard_mapped(opt, state, mesh))


@each(["kt-global", "kt_adam", "auto"])
def test_shared_state_is_never_silently_split(name):
    opt, mesh = OPTIMIZERS[name](20), mesh_of(8)
    params, state = fresh(opt, mesh)
    with pytest.raises(ValueError, match="`init` cannot run inside"):
        jax.shard_map(opt.init, mesh=mesh, in_specs=(SPECS,), out_specs=jax.P())(params)
    unchecked = shard_mapped(opt, state, mesh, check_vma=False)
    with pytest.raises((ValueError, jax.errors.JaxRuntimeError), match="`shard_map"):
        jax.block_until_ready(advance(opt, params, state, [0], mesh, unchecked))
    # Whole copies pass. JAX would report the error again at exit if no such run followed it.
    whole = functools.partial(
        jax.shard_map, mesh=mesh, in_specs=jax.P(), out_specs=jax.P(), check_vma=False
    )
    assert_equals_one_device(name, *advance(opt, params, state, STEPS, mesh, whole))


@each(["kt-global", "auto"])
def test_pmap_over_whole_params(name):
    opt, devices = OPTIMIZERS[name](20), jax.devices("cpu")[:2]
    twice = functools.partial(jax.tree.map, lambda leaf: np.stack([leaf, leaf]))
    params = twice(sharded.start())
    state = jax.pmap(opt.init, devices=devices)(params)
    mapped = jax.pmap(functools.partial(step, opt), devices=devices)
    for time in STEPS:
        params, state = mapped(params, state, twice(sharded.gradient_at(time)))
    second = jax.tree.map(lambda leaf: np.asarray(leaf)[1], (params, state))
    assert_equals_one_device(name, *second)


def collective_sizes(opt):
    params, state = fresh(opt, mesh_of(8))
    program = jax.jit(functools.partial(step, opt)).lower(params, state, params).compile()
    results = " ".join(re.findall(COLLECTIVE, program.as_text()))
    shapes = re.findall(r"\[([\d,]*)\]", results)
    return [np.prod([int(n) for n in shape.split(",") if n]) for shape in shapes]


@pytest.mark.parametrize(
    "opt",
    [
        optax_kt.kt(),
        optax_kt.averaged(optax_kt.kt()),
        optax_kt.kt(grad_bound=1.0),
        optax_kt.bet_step_size(optax.adam(1.0)),
        optax_kt.kt_adam(),
    ],
)
def test_tallies_and_the_step_size_bet_send_one_scalar_for_each_device(opt):
    assert 1 <= max(collective_sizes(opt)) <= 8


@pytest.mark.parametrize(
    ("kind", "axes"), [(AxisType.Auto, {"x": 8}), (AxisType.Explicit, {"x": 4, "y": 2})]
)
def test_large_factors_are_split_and_give_the_steps_of_one_device(kind, axes):
    mesh = jax.make_mesh(tuple(axes.values()), tuple(axes), (kind,) * len(axes))
    steps, first, state = sharded.large_run(mesh)
    for old, new in zip(*map(jax.tree.leaves, (first, state)), strict=True):
        assert old.size < 1000 or new.sharding.is_equivalent_to(old.sharding, old.ndim)
    large = [leaf for leaf in jax.tree.leaves(state.factors) if leaf.size > 2**14]
    assert len(large) == 12
    assert all(leaf.addressable_data(0).size == leaf.size // 8 for leaf in large)
    sharded.assert_steps_of_one_device(steps)
