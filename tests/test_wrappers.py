"""Averaging, constraints and experts."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from optax import projections

import optax_kt
from tests import reference
from tests.optimizers import path
from tests.problems.cases import distance
from tests.problems.training import train


@pytest.mark.parametrize(("power", "interpolation"), [(0, 0), (0, 1), (1, 0.5), (2, 0.9)])
def test_averaged_equals_the_weighted_mean_of_the_inner_iterates(power, interpolation):
    gradients = np.random.default_rng(0).normal(size=(40, 3))
    inner = optax.chain(optax.add_decayed_weights(0.1), optax.sgd(0.5))  # Needs its own iterate.
    opt = optax_kt.averaged(inner, power=power, interpolation=interpolation)
    points, state = path(opt, jnp.ones(3), jnp.array(gradients))

    iterates = [np.ones(3)]
    for gradient in gradients:
        iterates.append(0.95 * iterates[-1] - 0.5 * gradient)
    weights = [np.prod(np.arange(t, t + power)) for t in range(1, 42)]
    mean = np.average(iterates, axis=0, weights=weights)
    np.testing.assert_allclose(optax_kt.eval_params(state, points[-1]), mean, atol=1e-5)
    between = interpolation * mean + (1 - interpolation) * iterates[-1]
    np.testing.assert_allclose(points[-1], between, atol=1e-5)


@pytest.mark.parametrize("inner", [optax_kt.kt(), optax.adam(0.1)])
def test_the_average_follows_what_really_happened_behind_it(inner):
    opt = optax.chain(
        optax_kt.averaged(inner), optax.freeze([True, False]), optax.keep_params_nonnegative()
    )
    target = jnp.array([-1.0, 2.0])
    weights, _, _ = train(opt, lambda xs, t: [x - target for x in xs], [jnp.ones(2)] * 2, 1000)
    np.testing.assert_allclose(weights, [[1, 1], [0, 2]], atol=0.01)


def test_wrappers_pass_extra_arguments_to_what_they_wrap():
    def update(updates, state, params, *, value):
        return jax.tree.map(lambda u: jnp.full_like(u, value), updates), state

    base = optax.GradientTransformationExtraArgs(optax.init_empty_state, update)
    x = jnp.zeros(2)
    for wrap in (
        optax_kt.averaged,
        optax_kt.bet_step_size,
        lambda opt: optax_kt.constrained(opt, lambda tree: tree),
    ):
        opt = wrap(base)
        one, two = (opt.update(x, opt.init(x), x, value=value)[0] for value in (1.0, 2.0))
        assert one[0] > 0
        np.testing.assert_allclose(two, 2 * one)


CURVATURE, CENTRE = np.array([1.0, 4.0, 9.0]), np.array([2.0, -1.0, 0.6])
BOX = functools.partial(projections.projection_box, lower=[-0.5, -0.5], upper=[1.0, 1.0])


def on_boundary(point_at, excess):
    """Solves the Lagrange condition by bisection on its multiplier."""
    low, high = 0.0, 100.0
    for _ in range(60):
        middle = (low + high) / 2
        low, high = (middle, high) if excess(point_at(middle)) > 0 else (low, middle)
    return point_at(low)


SETS = {
    "box": (BOX, np.clip(CENTRE, -0.5, 1)),
    "ball": (
        projections.projection_l2_ball,
        on_boundary(lambda m: CURVATURE * CENTRE / (CURVATURE + m), lambda x: x @ x - 1),
    ),
    "simplex": (
        projections.projection_simplex,
        on_boundary(lambda m: np.maximum(CENTRE - m / CURVATURE, 0), lambda x: x.sum() - 1),
    ),
}
CONSTRAINED = {
    "kt": lambda projection: optax_kt.constrained(optax_kt.kt(), projection),
    "global": lambda projection: optax_kt.constrained(optax_kt.kt(group="global"), projection),
    "auto": lambda projection: optax_kt.constrained(optax_kt.auto(), projection),
    "average outside": lambda p: optax_kt.averaged(optax_kt.constrained(optax_kt.kt(), p)),
    "average inside": lambda p: optax_kt.constrained(optax_kt.averaged(optax_kt.kt()), p),
}


def split(vector):
    return [vector[:2], vector[2]]


def pull_to(centre):
    return lambda x, time: split(CURVATURE * (jnp.hstack(x) - centre(time)))


@pytest.mark.parametrize("name", CONSTRAINED)
@pytest.mark.parametrize("shape", SETS)
def test_constrained_stays_feasible_and_finds_the_true_optimum(shape, name):
    projection, optimum = SETS[shape]

    def infeasibility(x):
        return jnp.abs(jnp.hstack(projection(x)) - jnp.hstack(x)).max()

    opt, start = CONSTRAINED[name](projection), split(jnp.full(3, 1 / 3))
    end, _, outside = train(opt, pull_to(lambda time: CENTRE), start, 5000, infeasibility)
    assert outside.max() < 1e-5
    assert distance(jnp.hstack(end), optimum) < 0.01


@pytest.mark.parametrize("shape", SETS)
def test_constrained_leaves_the_boundary_promptly(shape):
    inside = np.array([0.3, 0.2, 0.5])
    gradient = pull_to(lambda time: jnp.where(time < 10_000, CENTRE, inside))
    opt = CONSTRAINED["kt"](SETS[shape][0])
    end, _, _ = train(opt, gradient, split(jnp.full(3, 1 / 3)), 10_500)
    assert distance(jnp.hstack(end), inside) < 0.03


def test_the_first_step_projects_an_infeasible_start():
    opt = CONSTRAINED["kt"](projections.projection_non_negative)
    points, _ = path(opt, jnp.array([-3.0, 2.0]), jnp.zeros((1, 2)))
    np.testing.assert_array_equal(points[0], [0, 2])


def test_experts_equal_orabona_and_pal():
    rng = np.random.default_rng(0)
    prior, losses = (
        np.array([0.5, 0.2, 0.2, 0.1, 0.0]),
        rng.uniform(size=(300, 5)) ** [1, 1, 1, 2, 3],
    )
    with jax.enable_x64():
        points, _ = path(optax_kt.experts(loss_range=3.0), jnp.array(prior), 3 * losses - 7)
    np.testing.assert_allclose(points, reference.experts(losses, prior), atol=1e-9)


@pytest.mark.parametrize("loss_range", [None, 1.0])
@pytest.mark.parametrize("noise", [0.0, 1.0])
def test_experts_stay_on_the_simplex_for_a_million_rounds(loss_range, noise):
    losses = noise * jax.random.uniform(jax.random.key(0), (1_000_000, 3))
    losses = (losses + jnp.array([1.0, 1.0, 0.0])) / 2
    points, state = path(
        optax_kt.experts(loss_range=loss_range), jnp.array([0.5, 0.5, 1e-30]), losses
    )
    assert points.min() >= 0
    np.testing.assert_allclose(points.sum(1), 1, atol=1e-6)
    assert points[-1, 2] > 0.99
    assert np.isfinite(state.wealth).all()


def test_experts_learn_the_range_of_the_losses():
    losses, prior = jax.random.uniform(jax.random.key(0), (100, 4)), jnp.full(4, 0.25)
    plain, scaled = (path(optax_kt.experts(), prior, s * losses)[0] for s in (1.0, 2.0**-70))
    np.testing.assert_array_equal(plain, scaled)
