"""Measured regret against the bounds, and invariants over random trees and wrappers."""

import functools

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import optax_kt
from optax_kt import theory
from tests.optimizers import BALL, path, simplex_params, step
from tests.problems.training import train

ROUNDS = 150
SEEDS = st.integers(0, 2**31 - 1)


@functools.partial(jax.jit, static_argnums=0)
def against_adversary(opt, seed, target, spite):
    """Gradients of norm at most 1 that pull to `target` or, at rate `spite`, oppose the bet."""

    def play(carry, key):
        x, state = carry
        size_key, spite_key = jax.random.split(key)
        aim = jnp.where(jax.random.bernoulli(spite_key, spite), x, x - target)
        size = jnp.where(jnp.any(x != 0), jax.random.uniform(size_key), 1)
        gradient = size * jnp.where(aim > 0, 0.5, -0.5)
        return step(opt, x, state, gradient), (x, gradient)

    start, keys = jnp.zeros(4), jax.random.split(jax.random.key(seed), ROUNDS)
    (_, state), (points, gradients) = jax.lax.scan(play, (start, opt.init(start)), keys)
    return jnp.sum(gradients * (points - target)), state


@pytest.mark.parametrize("group", ["coordinate", "global"])
@given(seed=SEEDS, drift=st.floats(-0.3, 0.3), growth=st.floats(1, 1e4))
@settings(max_examples=30)
def test_wealth_stays_above_the_potential_while_the_bound_doubles(group, seed, drift, growth):
    noise = np.random.default_rng(seed).standard_t(2, (ROUNDS, 3))
    gradients = (noise + drift) * np.geomspace(1, growth, ROUNDS)[:, None]
    state = last_state(group, gradients)
    size = np.abs(state.coin_sum) if group == "coordinate" else np.linalg.norm(state.coin_sum)
    potential = theory.adaptive_log_potential(size, state.square_sum)
    assert np.all(np.log(16 * state.wealth) >= potential - 1e-4)


@functools.partial(jax.jit, static_argnums=0)
def last_state(group, gradients):
    return path(optax_kt.kt(group=group), jnp.zeros(3), gradients)[1]


VECTOR_KT = optax_kt.kt(grad_bound=1.0, group="global")
IN_BALL = optax_kt.constrained(VECTOR_KT, optax.projections.projection_l2_ball)


@given(SEEDS, st.floats(-1, 1), st.floats(0, 0.5))
@settings(max_examples=30)
def test_constrained_regret_is_within_the_inner_bound(seed, radius, spite):
    regret, _ = against_adversary(IN_BALL, seed, jnp.full(4, radius / 2), spite)
    assert regret <= theory.regret_bound(radius, ROUNDS)


@pytest.mark.parametrize("loss_range", [None, 1.0])
def test_experts_regret_is_within_its_bound(loss_range):
    play = jax.jit(functools.partial(path, optax_kt.experts(loss_range=loss_range)))

    @given(SEEDS, st.floats(0, 0.5), st.floats(0.01, 5))
    @settings(max_examples=30)
    def check(seed, edge, evenness):
        rng = np.random.default_rng(seed)
        prior = rng.dirichlet(np.full(6, evenness)) * 0.994 + 0.001
        losses = (rng.random((ROUNDS, 6)) < 0.5 - edge * rng.random(6)).astype(float)
        losses[0] = np.arange(6) != prior.argmin()  # The learned bound then starts near the range.
        points, state = play(prior, losses)
        regrets = np.sum(np.vstack([prior, points[:-1]]) * losses) - losses.sum(0)
        bound = theory.experts_regret_bound if loss_range else theory.adaptive_experts_regret_bound
        assert np.all(regrets <= state.bound * bound(-np.log(prior), ROUNDS))
        assert prior @ state.wealth <= 1 + 1e-4

    check()


@functools.partial(jax.jit, static_argnums=0)
def mean_excess_loss(interpolation, target, seed):
    """For |x - target| with gradients whose sign is wrong a quarter of the time."""
    opt = optax_kt.averaged(optax_kt.kt(grad_bound=1.0), power=0, interpolation=interpolation)

    def gradient(x, time):
        key = jax.random.fold_in(jax.random.key(seed), time)
        return jnp.sign(x - target) * jnp.where(jax.random.bernoulli(key, 0.75, x.shape), 1, -1)

    return jnp.abs(train(opt, gradient, jnp.zeros(500), ROUNDS - 1)[0] - target).mean() / 2


@given(st.sampled_from([0.0, 0.5, 1.0]), st.floats(-300, 300), SEEDS)
@settings(max_examples=20)
def test_the_average_is_within_the_online_to_batch_rate(interpolation, target, seed):
    excess = mean_excess_loss(interpolation, target, seed)
    assert excess <= theory.online_to_batch_rate(target, ROUNDS)


LEAVES = st.tuples(
    st.sampled_from([(), (1,), (3,), (2, 3), (2, 1, 3), (0, 2)]),
    st.sampled_from(["float16", "bfloat16", "float32", "complex64"]),
)
BASES = [
    optax_kt.kt(),
    optax_kt.kt(grad_bound=1.0),
    optax_kt.kt(group="leaf"),
    optax_kt.kt(group="global"),
    optax_kt.kt_adam(total_steps=200, weight_decay=0.1),
    optax_kt.auto(),
]
WRAPPERS = [
    optax_kt.averaged,
    lambda opt: optax_kt.constrained(opt, BALL),
    lambda opt: optax.apply_if_finite(opt, 1),
    lambda opt: optax.masked(opt, lambda tree: jax.tree.map(lambda _: True, tree)),
]


@given(
    st.lists(LEAVES, min_size=1, max_size=3),
    st.sampled_from(BASES),
    st.lists(st.sampled_from(WRAPPERS), max_size=2),
    st.tuples(st.floats(-38, 38), st.floats(-38, 38)),
    st.floats(-2, 2),
)
@settings(max_examples=40)
def test_state_stays_finite_positive_and_typed(leaves, opt, wrappers, exponents, drift):
    for wrap in wrappers:
        opt = wrap(opt)
    start = [jnp.ones(shape, dtype) for shape, dtype in leaves]
    scales = np.logspace(*exponents, 300)
    rng = np.random.default_rng(0)
    with np.errstate(over="ignore"):
        gradients = [
            np.einsum("t,t...->t...", scales, drift + rng.normal(size=(300, *shape))).astype(dtype)
            for shape, dtype in leaves
        ]
    points, state = path(opt, start, gradients)
    chex.assert_tree_all_finite((points, state))
    chex.assert_trees_all_equal_shapes_and_dtypes(state, opt.init(start))
    assert optax_kt.diagnostics(state).get("min_wealth", 1) > 0


@pytest.mark.parametrize("loss_range", [None, 1.0])
def test_experts_survive_the_largest_losses(loss_range):
    losses = 3e38 * jax.random.uniform(jax.random.key(0), (50, 8), minval=-1)
    prior = jnp.hstack([leaf.ravel() for leaf in simplex_params().values()])
    points, state = path(optax_kt.experts(loss_range=loss_range), prior, losses)
    chex.assert_tree_all_finite(state)
    np.testing.assert_allclose(points.sum(1), 1, atol=1e-6)
