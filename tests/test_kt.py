"""`kt` against its definition."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import optax_kt
from optax_kt._betting import _bettor
from tests import reference
from tests.optimizers import path
from tests.problems.cases import OPTIMUM, START, ZERO, distance, q
from tests.problems.training import train

GROUPS = pytest.mark.parametrize("group", ["coordinate", "leaf", "global"])
COLUMNS = {
    "coordinate": [[0], [1], [2], [3], [4]],
    "leaf": [[0, 1], [2, 3, 4]],
    "global": [range(5)],
}


def coins(steps, seed=0):
    return np.random.default_rng(seed).uniform(-1, 0.9, (steps, 5))


def two_leaves(opt, gradients):
    start = [jnp.zeros(2, float), jnp.zeros(3, float)]
    points, state = path(opt, start, [jnp.array(part) for part in np.split(gradients, [2], 1)])
    return np.hstack(points), state


def assert_matches(points, state, group, rule, gradients, tolerance):
    bets, wealth, total = zip(*(rule(gradients[:, part]) for part in COLUMNS[group]), strict=True)
    close = {"rtol": tolerance, "atol": tolerance}
    np.testing.assert_allclose(points, np.hstack(bets), **close)
    np.testing.assert_allclose(np.hstack(jax.tree.leaves(state.wealth)), wealth, **close)
    np.testing.assert_allclose(np.hstack(state.coin_sum), np.hstack(total), **close)
    assert state.count == len(gradients)


def test_reproduces_the_lectures_iterates():
    opt = optax_kt.kt(grad_bound=1.0)
    _, _, points = train(opt, lambda x, t: jnp.sign(x - 10), ZERO, 999, lambda x: x)
    np.testing.assert_allclose(points[:7], [0.5, 1, 1.875, 3.5, 6.5625, 12.375, 1.2890625], 3e-6)
    np.testing.assert_allclose(points[np.array([98, 998])], [7.184448078, 10.500977279], 1e-5)


@GROUPS
@pytest.mark.parametrize(("x64", "tolerance"), [(False, 2e-4), (True, 1e-11)])
def test_given_bound_equals_the_lecture(group, x64, tolerance):
    gradients = 3 * coins(300)
    with jax.enable_x64(x64):
        run = two_leaves(optax_kt.kt(grad_bound=2.5, initial_wealth=0.5, group=group), gradients)
    assert_matches(*run, group, lambda g: reference.lecture(g, 0.5, 2.5), gradients, tolerance)


@GROUPS
@pytest.mark.parametrize(("x64", "tolerance"), [(False, 2e-3), (True, 1e-10)])
def test_learned_bound_equals_its_definition(group, x64, tolerance):
    gradients = coins(300) * np.geomspace(1e-3, 1e2, 300)[:, None]
    gradients[:3], gradients[3, :2], gradients[100] = 0, 1e3, 1e6
    with jax.enable_x64(x64):
        run = two_leaves(optax_kt.kt(initial_wealth=2.0, group=group), gradients)
    assert_matches(*run, group, lambda g: reference.learned(g, 2.0), gradients, tolerance)


@GROUPS
def test_a_coin_that_would_win_past_the_cap_is_no_coin(group):
    gradients = np.vstack([coins(60) / 4 - 0.7, coins(60, seed=1)])
    with jax.enable_x64():
        points, state = two_leaves(
            optax_kt.kt(grad_bound=1.0, max_wealth=50.0, group=group), gradients
        )
        assert optax_kt.diagnostics(state)["saturated"] == 1
    assert_matches(points, state, group, lambda g: reference.lecture(g, 1, 1, 50), gradients, 1e-10)


@GROUPS
@pytest.mark.optimised
def test_stays_exactly_where_it_is_when_gradients_stop(group):
    gradients = coins(200) * (np.arange(200) < 20)[:, None]
    points, _ = two_leaves(optax_kt.kt(group=group), gradients)
    assert np.all(points[19] != 0)
    np.testing.assert_array_equal(points[-1], points[19])


@pytest.mark.optimised
def test_a_rarely_used_row_moves_as_if_only_those_steps_had_happened():
    dense = coins(10)
    sparse = np.zeros((10_000, 5))
    sparse[::1000] = dense
    opt = optax_kt.kt()
    np.testing.assert_array_equal(two_leaves(opt, sparse)[0][::1000], two_leaves(opt, dense)[0])


def test_each_leaf_follows_the_path_it_would_take_alone():
    opt, curvatures = optax_kt.kt(group="leaf"), [1.0, 1e-6]
    together, _, _ = train(
        opt, lambda xs, t: [c * q(x) for c, x in zip(curvatures, xs, strict=True)], [START] * 2, 25
    )
    for leaf, curvature in zip(together, curvatures, strict=True):
        alone, _, _ = train(opt, lambda x, t, c=curvature: c * q(x), START, 25)
        np.testing.assert_allclose(leaf, alone, rtol=1e-5)


def test_starts_cautiously():
    opt = optax_kt.kt()
    updates, _ = opt.update(jnp.array([1e-9, -1e9]), opt.init(jnp.zeros(2)))
    first_bet = (1 / 16 + 15 / 256) / 6  # The first release and one grant, over 1 plus the clock.
    np.testing.assert_allclose(updates, [-first_bet, first_bet], rtol=1e-3)


def test_vmap_over_initial_wealth_converges_and_equals_a_loop():
    def points(wealth):
        return train(optax_kt.kt(initial_wealth=wealth), q, START, 2000, lambda x: x)[2]

    wealths = [1e-8, 1e-4, 1.0]
    for lane, wealth in zip(jax.vmap(points)(jnp.array(wealths)), wealths, strict=True):
        np.testing.assert_allclose(lane, points(wealth), atol=1e-3)
        assert distance(lane[-1], OPTIMUM) < 0.03


@GROUPS
def test_derivative_in_the_initial_wealth(group):
    def end(wealth):
        opt = optax_kt.kt(initial_wealth=wealth, group=group)
        return train(opt, lambda x, t: q(x) * (t != 0), START, 10)[0].sum()

    np.testing.assert_allclose(jax.grad(end)(1.0), (end(1.02) - end(0.98)) / 0.04, rtol=1e-2)


@GROUPS
def test_three_bad_batches_in_a_row_are_only_skipped(group):
    gradients = coins(400)
    gradients[np.arange(400) % 4 > 0, 0], gradients[5:7, 1] = np.nan, np.inf
    opt = optax_kt.kt(group=group)
    points, state = two_leaves(opt, gradients)
    assert optax_kt.diagnostics(state)["skipped"] == 302
    np.testing.assert_array_equal(points, two_leaves(opt, np.nan_to_num(gradients, posinf=0))[0])


@GROUPS
@pytest.mark.parametrize("grad_bound", [None, 10.0])
def test_does_not_run_away_where_the_loss_is_undefined(group, grad_bound):
    """Fits a Gaussian. A negative variance has a NaN gradient, and pushes the mean away."""

    def loss(moments):
        mean, variance = moments
        return ((mean - 3) ** 2 + 0.01) / (2 * variance) + jnp.log(jnp.sqrt(variance))

    opt = optax_kt.kt(group=group, grad_bound=grad_bound)
    _, state, points = train(opt, lambda x, t: jax.grad(loss)(x), [2.0, 1.0], 20_000, jnp.stack)
    assert optax_kt.diagnostics(state)["skipped"] > 3
    assert np.abs(points).max() < 4
    np.testing.assert_allclose(np.median(points[-1000:], axis=0), [3, 0.01], atol=0.02)


@GROUPS
def test_recovers_from_a_first_gradient_of_any_size(group):
    @jax.jit
    def steps_needed(spike):
        opt = optax_kt.kt(group=group)
        gradient = lambda x, t: q(x) + spike * (t == 0)  # noqa: E731
        errors = train(opt, gradient, START, 500, lambda x: abs(x - OPTIMUM).max())[2]
        return jnp.where(errors[-1] < 0.03, jnp.argmax(errors < 0.03), jnp.inf)

    @given(st.floats(3, 37), st.sampled_from([-1, 1]))
    @settings(max_examples=20)
    def check(exponent, sign):
        assert steps_needed(sign * 10**exponent) <= 3 * steps_needed(0.0) < np.inf

    check()


@pytest.mark.parametrize("group", ["coordinate", "global", "experts"])
def test_a_change_to_the_round_changes_the_optimizer(group, monkeypatch):
    """With no winnings, wealth stays put, and `params` still follow the bets."""
    settle, gradients = _bettor.settle, coins(4) / 4 - 0.2
    monkeypatch.setattr(_bettor, "settle", lambda bettor, stake, c: settle(bettor, stake * 0, c))
    opt = optax_kt.experts() if group == "experts" else optax_kt.kt(group=group, grad_bound=1.0)
    with jax.disable_jit():  # Compiled programs hold the real rule.
        points, state = path(opt, jnp.full(5, 0.2), jnp.array(gradients))
    np.testing.assert_array_equal(state.wealth, 1)
    if group != "experts":
        np.testing.assert_allclose(points[-1], 0.2 - gradients.sum(0) / 5, rtol=1e-5)


@pytest.mark.parametrize(
    ("opt", "size"),
    [
        (optax_kt.kt(grad_bound=1.0), 8),
        (optax_kt.kt(), 16),
        (optax_kt.kt_adam(total_steps=9), 17),
        (optax_kt.kt_adam(), 21),
        (optax_kt.auto(total_steps=9), 13.25),  # A mean square for each row of 16.
        (optax_kt.auto(), 17.25),
    ],
)
def test_state_bytes_for_each_parameter(opt, size):
    embedding = jax.ShapeDtypeStruct((250_000, 16), jnp.float32)
    state = jax.eval_shape(opt.init, embedding)
    total = sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(state))
    assert size <= total / embedding.size < size + 0.001
