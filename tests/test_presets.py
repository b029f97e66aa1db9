"""`auto`, `kt_adam` and the direction."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import optax_kt
from tests.optimizers import path
from tests.problems.cases import OPTIMUM, START, distance, q
from tests.problems.training import train

PRESETS = pytest.mark.parametrize("preset", [optax_kt.auto, optax_kt.kt_adam])


@PRESETS
def test_updates_are_zero_after_total_steps(preset):
    _, _, points = train(preset(total_steps=300), q, START, 400, lambda x: x)
    assert distance(points[299], OPTIMUM) < 0.03
    np.testing.assert_array_equal(points[-1], points[299])


@PRESETS
@pytest.mark.parametrize("total_steps", [1, 2])
def test_the_shortest_runs_descend(preset, total_steps):
    end, _, _ = train(
        preset(total_steps=total_steps), lambda x, t: x - 1, jnp.zeros(2), total_steps
    )
    assert np.all(end > 0)


@PRESETS
@pytest.mark.parametrize("mask", [[True, False], lambda params: [True, False]])
def test_weight_decay_is_decoupled_and_masked(preset, mask):
    """A unit step balances the decay at `1 / weight_decay`, whatever the loss's scale."""
    opt = preset(total_steps=3000, weight_decay=0.5, mask=mask)
    end, _, _ = train(opt, lambda xs, t: [1e3 * (x - 10) for x in xs], [0.0, 0.0], 3000)
    np.testing.assert_allclose(end, [2, 10], atol=0.1)


@PRESETS
def test_layers_find_their_own_step_sizes(preset):
    def gradient(params, time):
        noise = jax.random.normal(jax.random.fold_in(jax.random.key(0), time), (2, 20))
        return [x - far * (1 + n) for x, far, n in zip(params, (1e-2, 1e2), noise, strict=True)]

    (near, far), state, _ = train(preset(), gradient, [jnp.zeros(20)] * 2, 2000)
    assert distance(near / 1e-2, 1) < 0.3 and distance(far / 1e2, 1) < 0.3
    readings = optax_kt.diagnostics(state)
    assert 1e3 < readings["max_rate"] / readings["min_rate"] < 1e5


@pytest.mark.parametrize("total_steps", [None, 40])
def test_the_rate_is_what_was_applied_and_respects_its_limit(total_steps):
    """Under a constant gradient, Adam's step is 1, and at the limit nothing is carried."""
    opt = optax_kt.kt_adam(total_steps=total_steps, max_step_size=0.02)
    points, state = path(opt, jnp.ones(()), jnp.ones(30))
    readings = optax_kt.diagnostics(state)
    schedule = 1.3**-0.5 if total_steps is None else 11 / 28
    np.testing.assert_allclose(readings["step_size"], 0.02, rtol=1e-5)
    np.testing.assert_allclose(readings["rate"], 0.02 * schedule, rtol=1e-5)
    np.testing.assert_allclose(points[-2] - points[-1], readings["rate"], rtol=1e-3)


@PRESETS
@pytest.mark.parametrize("steps", [50, 200])
def test_short_runs_converge(preset, steps):
    assert distance(train(preset(total_steps=steps), q, START, steps)[0], OPTIMUM) < 0.1


@PRESETS
def test_calls_without_params_converge_and_may_alternate_with_others(preset):
    opt, x = preset(), jnp.asarray(START)
    state, update = opt.init(x), jax.jit(opt.update)
    for time in range(600):
        updates, state = update(q(x), state, x if 100 <= time < 110 else None)
        x += updates
    assert distance(optax_kt.eval_params(state, x), OPTIMUM) < 0.03


def test_a_step_that_rounding_swallows_grows_until_it_shows():
    start, opt = np.float32(1e4), optax_kt.bet_step_size(optax.adam(1.0))
    assert distance(train(opt, lambda x, t: x - 10_001, start, 1000)[0], 10_001) < 0.03


@PRESETS
def test_an_entry_that_is_never_finite_again_does_not_stop_the_others(preset):
    def gradient(x, time):
        return q(x).at[0].add(jnp.where(time >= 3, jnp.nan, 0))

    assert distance(train(preset(), gradient, START, 1000)[0][1:], OPTIMUM[1:]) < 0.03


def test_the_bet_finds_the_scale_that_the_base_lacks():
    found = []
    for rate in (1e-3, 1.0, 1e2):
        end, state, _ = train(optax_kt.bet_step_size(optax.sgd(rate)), q, START, 300)
        assert distance(end, OPTIMUM) < 0.03
        found.append(rate * optax_kt.diagnostics(state)["step_size"])
    assert max(found) < 1  # Beyond 1, descent on Q diverges.
    assert min(found) > 0.01


def test_auto_solves_a_regression_on_correlated_uncentred_features():
    rng = np.random.default_rng(0)
    x = 30 + rng.normal(size=(200, 6)) @ rng.normal(size=(6, 6))
    y = x @ rng.normal(size=6) + 50

    def loss(params):
        return jnp.mean((x @ params["w"] + params["b"] - y) ** 2)

    def final_loss(preset):
        start = {"w": jnp.zeros(6), "b": 0.0}
        return loss(train(preset(total_steps=1000), lambda p, t: jax.grad(loss)(p), start, 1000)[0])

    assert final_loss(optax_kt.auto) < 1e-2 * final_loss(optax_kt.kt_adam)


def test_weights_that_never_had_a_gradient_never_move():
    frozen = np.random.default_rng(0).random((6, 5)) < 0.3
    frozen[2] = True
    gradients = jax.random.normal(jax.random.key(0), (100, 6, 5)) - 0.5
    points, _ = path(optax_kt.auto(), jnp.zeros((6, 5)), jnp.where(frozen, 0, gradients))
    np.testing.assert_array_equal(points[-1] == 0, frozen)


def test_lanes_that_refresh_at_different_steps_equal_a_loop():
    opt, gradients = (
        optax_kt.kronecker_direction(),
        jax.random.normal(jax.random.key(0), (18, 4, 3)),
    )
    states = [path(opt, jnp.zeros((4, 3)), gradients[:steps])[1] for steps in (16, 17)]
    stacked = jax.tree.map(lambda *lanes: jnp.stack(lanes), *states)
    steps, _ = jax.vmap(opt.update, (None, 0))(gradients[-1], stacked)
    expected = [opt.update(gradients[-1], state)[0] for state in states]
    np.testing.assert_allclose(steps, expected, atol=1e-3)


def test_the_direction_turns_with_the_problem():
    """Once its bases have settled, rotated gradients give rotated steps. Adam's do not."""
    rng = np.random.default_rng(0)
    left, right = (np.linalg.qr(rng.normal(size=(n, n)))[0] for n in (4, 3))
    gradients = rng.normal(size=(600, 4, 3)) * np.outer([1, 2, 4, 8], [1, 3, 9])

    def last_step(gradients):
        points, _ = path(optax_kt.kronecker_direction(), jnp.zeros((4, 3)), jnp.array(gradients))
        return points[-1] - points[-2]

    expected = left @ last_step(gradients) @ right
    np.testing.assert_allclose(last_step(left @ gradients @ right), expected, atol=0.01)


@pytest.mark.parametrize("total_steps", [None, 4000])
def test_weight_decay_may_be_a_schedule(total_steps):
    """The balance moves from `1 / 0.5` to `1 / 0.2` with the decay."""
    opt = optax_kt.kt_adam(
        total_steps=total_steps, weight_decay=lambda count: jnp.where(count < 1000, 0.5, 0.2)
    )
    _, _, points = train(opt, lambda x, t: jnp.sign(x - 10), 0.0, 4000, lambda x: x)
    np.testing.assert_allclose([points[999], points[-1]], [2, 5], atol=0.1)
