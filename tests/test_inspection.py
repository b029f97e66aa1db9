"""`eval_params` and `diagnostics` through optax's own wrappers."""

import functools

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import optax_kt
from tests.optimizers import OPTIMIZERS, each, path
from tests.problems.cases import OPTIMUM, START, distance, q
from tests.problems.training import train

# Each leaves the optimizer's path as it is.
WRAPPERS = {
    "chain": lambda opt: optax.chain(optax.clip(1e9), opt, optax.identity()),
    "named_chain": lambda opt: optax.named_chain(("only", opt)),
    "masked": lambda opt: optax.masked(opt, {"x": True, "rest": False}),
    "partition": lambda opt: optax.partition(
        {"ours": opt, "frozen": optax.set_to_zero(), "nothing": opt},
        {"x": "ours", "rest": "frozen"},
    ),
    "apply_if_finite": lambda opt: optax.apply_if_finite(opt, 5),
    "MultiSteps": lambda opt: optax.MultiSteps(opt, 1),
    "inject_hyperparams": lambda opt: optax.inject_hyperparams(lambda unused: opt)(1.0),
}


@functools.cache
def unwrapped(name):
    return train(OPTIMIZERS[name](0), q, START, 20, lambda weights: weights)


@each(["averaged", "kt_adam", "auto"])
@pytest.mark.parametrize("wrapper", WRAPPERS)
def test_wrapped_optimizers_converge_and_are_found(name, wrapper):
    def gradient(params, time):
        return {"x": q(params["x"]), "rest": optax.tree.zeros_like(params["rest"])}

    opt, start = (
        WRAPPERS[wrapper](OPTIMIZERS[name](0)),
        {"x": START, "rest": [np.ones((2, 2), np.float32)]},
    )
    weights, state, early = train(opt, gradient, start, 1500, lambda weights: weights["x"])
    _, plain_state, plain = unwrapped(name)
    np.testing.assert_allclose(early[:20], plain, rtol=1e-4)
    assert distance(weights["x"], OPTIMUM) < 0.03
    np.testing.assert_array_equal(weights["rest"][0], 1)
    readings = optax_kt.diagnostics(state)
    assert readings.keys() >= optax_kt.diagnostics(plain_state).keys()
    assert readings["count"] == 1500


def test_two_averages_in_a_partition_are_both_found_under_vmap():
    parts = {label: optax_kt.averaged(optax.sgd(1.0), power=0, interpolation=0) for label in "ab"}
    opt = optax.partition(parts | {"c": optax.sgd(1.0)}, list("abc"))

    def weights(size):
        points, state = path(opt, [0.0, 0.0, 0.0], [jnp.full(2, -size * k) for k in (1, 2, 3)])
        return jnp.stack(optax_kt.eval_params(state, [point[-1] for point in points]))

    np.testing.assert_allclose(
        jax.vmap(weights)(jnp.array([1.0, 2.0])), [[1, 2, 6], [2, 4, 12]], 1e-6
    )


@pytest.mark.parametrize("opt", [optax.adam(1.0), optax_kt.kt(), optax_kt.auto(total_steps=5)])
def test_params_come_back_unchanged_where_nothing_averages(opt):
    params = {"x": jnp.ones(2)}
    assert optax_kt.eval_params(opt.init(params), params) is params


def test_other_params_are_refused():
    with pytest.raises(ValueError, match=r"params\['x'\]` should have shape"):
        optax_kt.eval_params(optax_kt.auto().init({"x": jnp.ones(2)}), {"y": jnp.ones(2)})


def test_diagnostics_of_a_known_run_under_vmap():
    def readings(last):
        gradients = jnp.array([[-1, 0], [-1, jnp.nan], [last, jnp.inf]])
        return optax_kt.diagnostics(path(optax_kt.kt(grad_bound=1.0), jnp.zeros(2), gradients)[1])

    expected = {
        "count": [3, 3],
        "skipped": [2, 2],
        "clipped": [0, 1],
        "saturated": [0, 0],
        "min_wealth": [1, 0.5],
        "max_wealth": [2.5, 1],
    }
    found = jax.vmap(readings)(jnp.array([-1.0, 5.0]))
    chex.assert_trees_all_close(found, {key: np.array(x) for key, x in expected.items()}, rtol=1e-5)
    assert optax_kt.diagnostics(optax.adam(1.0).init(jnp.zeros(2))) == {}


def test_step_size_is_the_scale_of_the_next_step():
    opt = optax_kt.bet_step_size(optax.sgd(1.0))
    state = opt.init(jnp.zeros(()))
    update, _ = opt.update(jnp.array(-3.0), state)
    np.testing.assert_allclose(update, 3 * optax_kt.diagnostics(state)["step_size"], rtol=1e-6)
