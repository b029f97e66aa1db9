"""A misplaced or mangled state gets the right result, or an error with the cause and the remedy."""

import functools

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx, serialization

import optax_kt
from optax_kt import theory
from tests.optimizers import OPTIMIZERS, each, simplex_params, step

IN_CHAIN = pytest.mark.parametrize("wrap", [lambda opt: opt, optax.chain], ids=["bare", "chain"])


def without_classes(state):
    """As Orbax and Flax restore it when they are given no target."""

    def as_orbax_does(node):
        node = node._asdict() if hasattr(node, "_asdict") else node
        if isinstance(node, dict):
            return {name: as_orbax_does(field) for name, field in node.items()}
        return list(map(as_orbax_does, node)) if isinstance(node, tuple | list) else node

    return as_orbax_does(state), serialization.to_state_dict(state)


@each()
def test_swapped_arguments_are_named(name):
    opt, params = OPTIMIZERS[name](10), simplex_params()
    state = opt.init(params)
    for update in (opt.update, jax.jit(opt.update)):
        for arguments in [(state, params), (state, params, params), (params, params, state)]:
            with pytest.raises(TypeError, match=r"place. Call `opt.update\(grads, state, params\)"):
                update(*arguments)
        with pytest.raises(TypeError, match=r"check the call: `opt.update\(grads, state, params\)"):
            update(params, params)
    with pytest.raises(TypeError, match=r"place. Call `eval_params\(state, params\)"):
        optax_kt.eval_params(params, state)


@each()
@IN_CHAIN
def test_a_state_restored_without_a_target_is_sent_to_upgrade(name, wrap):
    opt, params = wrap(OPTIMIZERS[name](10)), simplex_params()
    for restored in without_classes(opt.init(params)):
        for use in (
            functools.partial(opt.update, params, params=params),
            functools.partial(optax_kt.eval_params, params=params),
            optax_kt.diagnostics,
        ):
            with pytest.raises(TypeError, match=r"without a target.*optax_kt\.upgrade\("):
                use(restored)


@each(name for name in OPTIMIZERS if not name.startswith("experts"))
def test_the_nnx_state_of_an_optimizer_is_refused(name):
    model = nnx.Linear(3, 2, rngs=nnx.Rngs(0))
    state = nnx.state(nnx.Optimizer(model, OPTIMIZERS[name](10), wrt=nnx.Param))
    with pytest.raises(TypeError, match=r"pass `optimizer\.opt_state`"):
        optax_kt.eval_params(state, nnx.state(model, nnx.Param))
    with pytest.raises(TypeError, match=r"pass `optimizer\.opt_state`"):
        optax_kt.diagnostics(state)


@functools.cache
def states_by_kind():
    optimizers = optax.adam(1.0), *(make(10) for make in OPTIMIZERS.values())
    return {type(state): state for state in (opt.init(simplex_params()) for opt in optimizers)}


@each()
def test_the_state_of_another_kind_of_optimizer_is_refused(name):
    opt, params = OPTIMIZERS[name](10), simplex_params()
    own_kind = type(opt.init(params))
    for kind, state in states_by_kind().items():
        if kind is not own_kind:
            with pytest.raises(TypeError, match="`init` never returns"):
                opt.update(params, state, params)


@each(["averaged", "kt_adam"])
def test_eval_params_under_lookahead_is_the_average_of_the_fast_weights(name):
    opt = optax.lookahead(OPTIMIZERS[name](10), sync_period=3, slow_step_size=0.5)
    params = optax.LookaheadParams.init_synced(simplex_params())
    state = opt.init(params)
    for _ in range(10):
        params, state = step(opt, params, state, optax.tree.ones_like(params.fast))
    average = optax_kt.eval_params(state.fast_state, params.fast)
    assert all(np.all(average["bias"] != weights["bias"]) for weights in params)
    expected = optax.LookaheadParams.init_synced(average)
    chex.assert_trees_all_equal(optax_kt.eval_params(state, params), expected)


@each(["averaged", "kt_adam"])
@pytest.mark.parametrize("shape", [lambda x: {"a": x[:2], "b": x[2:]}, lambda x: x.reshape(2, 3)])
def test_eval_params_under_flatten_is_the_average_of_the_vector(name, shape):
    opt = optax.flatten(OPTIMIZERS[name](10))
    params = shape(jnp.zeros(6))
    state = opt.init(params)
    for _ in range(10):
        params, state = step(opt, params, state, shape(jnp.arange(6.0) - 2.5))
    vector = jnp.hstack([leaf.ravel() for leaf in jax.tree.leaves(params)])
    average = optax_kt.eval_params(state, vector)
    assert np.all(average != vector)
    chex.assert_trees_all_equal(optax_kt.eval_params(state, params), shape(average))


def test_eval_params_under_flatten_of_some_leaves_needs_just_those():
    opt = optax.masked(optax.flatten(OPTIMIZERS["averaged"](10)), {"kernel": True, "bias": False})
    params = simplex_params()
    state = opt.init(params)
    with pytest.raises(ValueError, match=r"`optax\.flatten` gets only some"):
        optax_kt.eval_params(state, params)
    part = {"kernel": params["kernel"]}
    chex.assert_trees_all_equal(optax_kt.eval_params(state, part), part)


@pytest.mark.parametrize("group", ["coordinate", "leaf", "global"])
@pytest.mark.parametrize("grad_bound", [None, 400.0])
def test_an_edited_initial_wealth_begins_a_new_game(group, grad_bound):
    def advance(opt, params, state, steps):
        for _ in range(steps):
            params, state = step(opt, params, state, jax.tree.map(lambda x: x - 10, params))
        return params, state

    kt = functools.partial(optax_kt.kt, group=group, grad_bound=grad_bound)
    opt, rich, start = kt(), kt(initial_wealth=100.0), simplex_params()
    edited = optax.tree.set(opt.init(start), initial_wealth=100)
    chex.assert_trees_all_equal(
        advance(opt, start, edited, 5), advance(rich, start, rich.init(start), 5)
    )

    before, state = advance(opt, start, opt.init(start), 5)
    after, state = advance(opt, before, optax.tree.set(state, initial_wealth=100), 1)
    assert np.all((before["bias"] < after["bias"]) & (after["bias"] < 10))
    assert optax_kt.diagnostics(state)["min_wealth"] > 100 / 16 - 1e-3
    assert theory.certificate(state, start).bound == np.inf


@pytest.mark.parametrize("preset", [optax_kt.auto, optax_kt.kt_adam])
def test_an_edit_of_total_steps_in_the_state_is_not_ignored(preset):
    with pytest.raises(KeyError, match="total_steps"):
        optax.tree.set(preset(total_steps=10).init(jnp.zeros(2)), total_steps=20)
