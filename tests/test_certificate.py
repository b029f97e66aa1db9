"""`theory.certificate` against the true regret, summed in float64 from the parameters."""

import functools
import pickle
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import optax_kt
from optax_kt import theory
from tests import checkpoints
from tests.optimizers import path, step

pytestmark = pytest.mark.optimised  # Users get fused multiply-adds, which round differently.

LANES, ROUNDS, SIZE = 200, 150, 3
FLAGS = ("clipped", "skipped", "capped", "half_precision", "long_run")


class Adversary(NamedTuple):
    """Fixed gradients, whose sign is changed in some rounds after a look at the parameters."""

    start: np.ndarray
    gradients: np.ndarray
    stance: np.ndarray  # 1 makes the bet lose, -1 makes it win, and 0 leaves the sign.
    initial_wealth: np.ndarray
    max_wealth: np.ndarray


def adversaries(rng):
    def for_each_lane(*choices):
        return rng.choice(choices, (LANES, 1, 1))

    def rarely(*chances):
        return rng.random((LANES, ROUNDS, SIZE)) < for_each_lane(*chances)

    time = np.arange(ROUNDS)[:, None]
    noise = rng.standard_t(for_each_lane(0.7, 1.5, 30), (LANES, ROUNDS, SIZE))
    gradients = for_each_lane(0, 0.1, 1) * noise + for_each_lane(0.1, 0.57, 0.99999)
    gradients *= for_each_lane(1, 1, 1, 0.9, 1.1) ** time * np.where(rarely(0, 0, 0.02), 1e4, 1)
    gradients *= np.where(time == 0, for_each_lane(1, 1, 1e6, 1e-6), 1)
    gradients *= np.arange(SIZE) < for_each_lane(1, SIZE)
    gradients = np.where(rarely(0, 0, 0, 0.1, 0.9), np.nan, gradients)
    gradients = np.where(time < for_each_lane(3, 30, 60, ROUNDS), gradients, 0)
    turn = rng.integers(0, 60, (LANES, 1, 1))
    stance = np.where(time < turn, for_each_lane(-1, 0), for_each_lane(0, 1))
    stance = np.where(rarely(0, 0.3), 1, stance)
    wealth = for_each_lane(1e-3, 1, 1, 10).ravel()
    cap = wealth * for_each_lane(3, 1e3, 1e8).ravel()
    start = for_each_lane(0, 0, 1, 1e3)[:, 0] * rng.normal(size=(LANES, SIZE))
    return Adversary(start, gradients, stance, wealth, cap)


def two_leaves(vector):
    return [vector[..., :2], vector[..., 2]]


@functools.partial(jax.jit, static_argnums=(0, 1, 2))
def play(group, grad_bound, dtype, lanes):
    """The point and the gradient of each round, and the last state."""

    def lane(start, gradients, stance, wealth, cap):
        opt = optax_kt.kt(group=group, grad_bound=grad_bound, initial_wealth=wealth, max_wealth=cap)

        def one_round(carry, plan):
            x, (gradient, stance) = jnp.hstack(carry[0]), plan
            aimed = stance * jnp.sign(x - start.astype(dtype)) * jnp.abs(gradient)
            gradient = jnp.where(aimed == 0, gradient, aimed).astype(dtype)
            return step(opt, *carry, two_leaves(gradient)), (x, gradient)

        params = two_leaves(start.astype(dtype))
        (_, state), seen = jax.lax.scan(one_round, (params, opt.init(params)), (gradients, stance))
        return *seen, state

    return jax.vmap(lane)(*lanes)


certify_lanes = jax.jit(jax.vmap(theory.certificate))


def true_regret(points, gradients, comparator):
    """Rounds run along the last axis but one, and `points` begins with the start."""
    points, gradients = np.asarray(points, float), np.asarray(gradients, float)
    offsets = points - points[..., :1, :] - np.asarray(comparator, float)[..., None, :]
    return np.sum(np.where(np.isfinite(gradients), gradients, 0) * offsets, axis=(-2, -1))


@pytest.mark.parametrize("grad_bound", [None, 1.0])
@pytest.mark.parametrize(
    ("group", "dtype"), [("coordinate", "float32"), ("coordinate", "bfloat16"), ("leaf", "float32")]
)
def test_no_adversary_gets_more_regret_than_the_certificate(group, dtype, grad_bound):
    shares, beyond_theorem = [], []

    @given(st.integers(0, 2**31 - 1))
    @settings(max_examples=5, phases=["generate"])
    def check(seed):
        rng = np.random.default_rng(seed)
        points, gradients, state = play(group, grad_bound, dtype, adversaries(rng))
        downhill = -np.sign(np.nansum(np.asarray(gradients, float), axis=1)).astype(np.float32)
        for distance in (0, 0.125, 8, 2**20):
            earned = certify_lanes(state, two_leaves(distance * downhill))
            regret = true_regret(points, gradients, distance * downhill)
            assert np.all(regret <= earned.bound)
            assert np.all(earned.exact | earned.skipped)
            shares.append(np.nanmax(regret / earned.bound))
            beyond_theorem.append(np.any(regret > 10 * earned.on_coins))

    check()
    assert max(shares) > 0.8 and any(beyond_theorem)  # Or the adversaries would be harmless.


@functools.partial(jax.jit, static_argnums=0)
def certified(opt, start, gradients, comparator):
    points, state = path(opt, start, gradients)
    return jnp.vstack([start, points[:-1]]), theory.certificate(state, comparator)


LEARNED, GIVEN = optax_kt.kt(), optax_kt.kt(grad_bound=1.0)


@pytest.mark.parametrize(
    ("opt", "start", "gradients", "comparator", "slack"),
    [
        (LEARNED, 0, [-1] * 20 + [1000], 0, 5),  # Clipped.
        (LEARNED, 0, [-1e6] + [-1] * 20, 1e3, 1.1),  # Clipped afterwards.
        (GIVEN, 0, [-0.99999] * 28 + [0.99999] * 28, 0, 100),  # Rounded, after a peak.
        (GIVEN, 1e8, [-1] * 5, 3, 5),  # Rounded, far from 0.
        (GIVEN, 0, [-1] * 56, 1e9, 2),  # Capped.
    ],
)
def test_runs_that_the_theorem_does_not_cover(opt, start, gradients, comparator, slack):
    gradients = np.array(gradients, np.float32)[:, None]
    points, earned = certified(opt, np.float32([start]), gradients, np.float32([comparator]))
    regret = true_regret(points, gradients, [comparator])
    assert earned.on_coins < regret <= earned.bound < slack * regret


def test_gaussian_noise_leaves_a_useful_bound():
    gradients = np.random.default_rng(0).normal(size=(200, 500, 1)).astype(np.float32)
    comparators = -np.sign(gradients.sum(1))
    run = functools.partial(certified, LEARNED, np.zeros(1, np.float32))
    points, earned = jax.vmap(run)(gradients, comparators)
    assert earned.exact.all() and earned.clipped.mean() > 0.9
    assert np.all(true_regret(points, gradients, comparators) <= earned.bound)
    assert np.median(earned.bound / earned.on_coins) < 1.1


@pytest.mark.parametrize("opt", [LEARNED, GIVEN])
@pytest.mark.parametrize(
    ("flag", "gradients", "dtype"),
    [
        ("clipped", [1, 2], "float32"),
        ("skipped", [1, np.nan], "float32"),
        ("capped", [1] * 300, "float32"),
        ("half_precision", [1, 1], "bfloat16"),
        ("long_run", [1, 1], "float32"),
    ],
)
def test_the_certificate_says_what_happened(flag, gradients, dtype, opt):
    opt = optax.chain(optax.identity(), opt)
    _, state = path(opt, jnp.zeros((), dtype), jnp.array(gradients, dtype))
    if flag == "long_run":
        state = optax.tree.set(state, count=jnp.int32(2**24 + 1))
    earned = theory.certificate(state, 1.0)
    assert [name for name in FLAGS if getattr(earned, name)] == [flag]
    assert earned.exact == (flag != "skipped")


def test_a_clean_run_earns_the_theorems_bound_in_the_units_of_the_loss():
    gradients, comparator = jnp.array([[1.0, 0.0], [-0.5, 0.0], [0.25, 0.0]]), jnp.array([3.0, 9.0])
    small, large = (certified(LEARNED, jnp.zeros(2), s * gradients, comparator)[1] for s in (1, 64))
    np.testing.assert_allclose(small.bound, theory.adaptive_regret_bound(3.0, 1.3125), rtol=1e-3)
    np.testing.assert_allclose(large.bound, 64 * small.bound, rtol=1e-5)


def test_one_bettor_for_all_earns_the_bound_for_the_comparators_norm():
    opt = optax_kt.kt(group="global", grad_bound=1.0)
    _, state = path(opt, two_leaves(jnp.zeros(3)), two_leaves(jnp.full((5, 3), 0.5)))
    earned = theory.certificate(state, two_leaves(jnp.array([2.0, 3.0, 6.0])))
    np.testing.assert_allclose(earned.bound, theory.regret_bound(7.0, 5), rtol=1e-5)


def test_a_state_that_cannot_tell_gives_no_finite_bound():
    x = jnp.zeros(())
    _, state = GIVEN.update(x + 1, GIVEN.init(x))
    states = {
        "overflow": path(GIVEN, x, jnp.full(3, 3e38))[1],
        "another bound": optax_kt.kt(grad_bound=2.0).update(x + 1, state)[1],
        "unknown start": GIVEN.init(jax.eval_shape(lambda: x)),
    }
    for state in states.values():
        earned = theory.certificate(state, 1e-9)
        assert earned.bound == np.inf and not earned.exact


def test_a_state_from_before_the_ledger_keeps_only_the_theorems_bound():
    opt, params = checkpoints.SAVED["kt-global"](0), checkpoints.start()
    saved = (checkpoints.FOLDER / "0.1.0" / "kt-global.pickle").read_bytes()
    state = optax_kt.upgrade(pickle.dumps(optax_kt.upgrade(saved, opt, params)), opt, params)
    earned = theory.certificate(state, params)
    assert 0 < earned.on_coins < earned.bound == np.inf


def test_only_kt_has_a_certificate():
    with pytest.raises(ValueError, match="exactly one `kt`"):
        theory.certificate(optax_kt.experts().init(jnp.ones(1)), jnp.zeros(1))
