"""`tracking`: against float64 references, adversaries, tuned peers and hard cases."""

import functools
import math
import pickle

import chex
import jax
import jax.numpy as jnp
import mpmath
import numpy as np
import optax
import pytest
from flax import serialization
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from jax.sharding import AxisType

import optax_kt
from benchmarks.cases.definitions import CASES, OPTIMUM, START, q, train
from benchmarks.tracking import scores, streams
from optax_kt import theory
from tests import jobs, sharded
from tests.optimizers import ALL, UNRELEASED, each, path, simplex_params, step

KT, EXPERTS = ALL["tracking"](0), ALL["experts-tracking"](0)
PLAIN_KT, PLAIN = optax_kt.kt(), optax_kt.experts()
UNIT_BOX = functools.partial(optax.projections.projection_box, lower=0.0, upper=1.0)
IN_BOX = optax_kt.tracking(optax_kt.constrained(optax_kt.kt(), UNIT_BOX))
PRIOR = np.array([0.5, 0.3, 0.2, 0.0], np.float32)
FRACTIONS = 0.9 / 4.0 ** np.arange(8)
RATES = 2.0 ** np.arange(-8, 8)
TRUST = np.append(4.0 ** -np.abs(np.arange(-8, 8)), 1 / 16)
TRUST /= TRUST.sum()


@functools.partial(jax.jit, static_argnums=0)
def points(opt, start, gradients):
    return path(opt, start, gradients)[0]


class Referee:
    def __init__(self, trust):
        self.prior = self.wealth = np.outer(np.full(8, 1 / 8), trust)

    def weights(self):
        return FRACTIONS @ self.wealth / np.sum(FRACTIONS @ self.wealth)

    def settle(self, losses, t):
        won = self.wealth * (1 + np.outer(FRACTIONS, self.weights() @ losses - losses))
        assert won.sum() == pytest.approx(1)
        self.wealth = won + (self.prior - won) / (t + 1) ** 2


def reference_on_the_simplex(losses, own_points):
    prior = PRIOR[:3].astype(float)
    referee, candidates, bound, spreads = Referee(TRUST), np.tile(prior, (17, 1)), 0, []
    for t, (loss, own) in enumerate(zip(losses, own_points, strict=True), start=1):
        spreads.append(np.ptp(loss))
        bound = min(max(bound, spreads[-1]), 2 * bound) or spreads[-1]
        loss = (loss - loss.min()) / max(bound, spreads[-1])
        if math.log2(t).is_integer():
            bound = min(bound, max(spreads[t // 2 :]))
        referee.settle(candidates @ loss, t)
        followers = candidates[:16] * np.exp(-np.outer(RATES, loss))
        followers /= followers.sum(1, keepdims=True)
        candidates = np.vstack([followers + (prior - followers) / (2**20 + t), own])
        yield referee.weights() @ candidates


def reference_in_space(gradients, own_points):
    referee, unit, x = Referee([1023 / 1024, 1 / 1024]), 0, np.zeros(gradients.shape[1])
    own, trace, squares, long, short = x, x, x + np.abs(gradients[0]).max() ** 2, 0, 0
    size = habit = math.log(0.01)
    for t, (gradient, next_own) in enumerate(zip(gradients, own_points, strict=True), start=1):
        cost = gradient @ (own - x)
        unit = max(abs(cost), 0.99 * unit)
        if cost:
            referee.settle(np.array([0, cost / unit]), t)

        def usual(squares, t=t):
            return np.sqrt((t * squares + 6 * squares.mean()) / (t + 6))

        most = min(3 * math.sqrt(t), 30) * usual(squares)
        gradient = gradient.clip(-most, most)
        squares = squares + (gradient**2 - squares) / t
        pull = -gradient @ trace / (np.linalg.norm(trace) * math.sqrt(squares.mean()) or 1)
        long, short = long + (pull**2 - long) / t, short + (pull**2 - short) / min(t, 30)
        usual_pull = math.sqrt(np.median([short / 16, long, 400 * short])) or 1
        size += (0.04 + 5 / (t + 6)) * pull / usual_pull
        size += min(0.01, 0.02 * math.sqrt(short) / usual_pull) * np.clip(habit - size, -1, 1)
        habit += (size - habit) / max(t / 16, 1)

        own, weight = next_own, referee.weights()[1]
        target = x - math.exp(size) * gradient / usual(squares)
        target += bool(cost) * weight**2 * (own - target)
        trace, x = 15 / 16 * trace + (target - x) / math.exp(size), target
        yield x + weight * (own - x)


@settings(max_examples=15)
@given(st.integers(0, 2**31))
def test_experts_follow_the_reference(seed):
    rng = np.random.default_rng(seed)
    losses = rng.normal(rng.random(3), size=(80, 3)) * np.exp(2 * rng.normal(size=(80, 1)))
    losses = losses.astype(np.float32)
    own = points(PLAIN, PRIOR[:3], losses)
    expected = list(reference_on_the_simplex(losses.astype(float), np.array(own, float)))
    np.testing.assert_allclose(points(EXPERTS, PRIOR[:3], losses), expected, atol=2e-5)


def test_kt_follows_the_reference():
    rng = np.random.default_rng(0)
    gradients = rng.standard_t(1.5, size=(4, 150, 3)) + np.sin(np.arange(150) / 9)[:, None]
    with jax.enable_x64():
        for sequence in gradients:
            own = np.array(points(PLAIN_KT, np.zeros(3), sequence))
            expected = list(reference_in_space(sequence, own))
            np.testing.assert_allclose(points(KT, np.zeros(3), sequence), expected, rtol=1e-6)


@settings(max_examples=60)
@given(arrays(np.float32, (12, 4), elements=st.floats(width=32)))
def test_experts_stay_on_the_simplex_whatever_the_losses(losses):
    weights = np.array(points(EXPERTS, PRIOR, losses))
    assert weights.min() >= 0 and not weights[:, 3].any()
    np.testing.assert_allclose(weights.sum(1), 1, atol=1e-6)


@settings(max_examples=60)
@given(arrays(np.float32, (12, 4), elements=st.floats(width=32)))
def test_points_stay_finite_and_in_their_set_whatever_the_gradients(gradients):
    assert np.isfinite(points(KT, PRIOR, gradients)).all()
    assert np.abs(points(IN_BOX, 3 * PRIOR, gradients) - 0.5).max() <= 0.5 + 1e-5


def exact_bound(kl, steps, start):
    total, end = mpmath.mpf(0), start
    while end < start + steps:
        begin, end = end, min(1 << end.bit_length(), start + steps)
        n = end - begin
        total += min(
            n,
            *(
                (kl + mpmath.log(2**20 + end)) / e
                + n * e / 8
                + (mpmath.log(16 * end**2 / p) - n * (b + mpmath.log(1 - b))) / b
                for e, p in zip(RATES, TRUST, strict=False)
                for b in FRACTIONS
            ),
        )
    return float(total)


@settings(max_examples=12)
@given(st.floats(0, 20), st.integers(0, 2**23), st.integers(0, 2**23))
def test_the_bound_is_its_formula(kl, steps, start):
    with jax.numpy_dtype_promotion("strict"), jax.numpy_rank_promotion("raise"):
        found = theory.tracking_regret_bound(kl, steps, start)
    assert found == pytest.approx(exact_bound(kl, steps, start), rel=1e-4)


def test_the_bound_grows_like_the_root_of_the_interval_and_has_a_domain():
    steps = 10.0 ** np.arange(4, 9)
    assert np.all(theory.tracking_regret_bound(2.0, steps, 2**30) < 20 * np.sqrt(steps))
    with pytest.raises(ValueError, match="start must be non-negative"):
        theory.tracking_regret_bound(2.0, 10, -1)


def adversary(kind, weights, time, key):
    """Four experts. The first is perfect for a long while; then the attack begins."""
    last = jnp.array([1.0, 1.0, 1.0, 0.0])
    attacks = [
        last,
        (weights >= weights.max()).astype(float),
        last * (weights > 0.05),
        jnp.where(time // 3000 % 2 == 0, last, last[::-1]),
        jax.random.bernoulli(key, 0.35 + 0.15 * last).astype(float),
        jnp.where(weights[3] > 0.9, 1 - last, last * (time % 3 == 0)),
    ]
    return jnp.where(time < 20_000, last[::-1], jnp.stack(attacks)[kind])


@functools.partial(jax.jit, static_argnums=0)
def regrets_under_attack(opt):
    def play(kind):
        def round_(carry, time):
            losses = adversary(kind, carry[0], time, jax.random.fold_in(jax.random.key(0), time))
            return step(opt, *carry, losses), carry[0] @ losses - losses

        start = jnp.full(4, 0.25)
        return jax.lax.scan(round_, (start, opt.init(start)), jnp.arange(40_000))[1]

    return jax.vmap(play)(jnp.arange(6))


def test_the_bound_holds_on_every_interval_where_exponential_weights_break_it():
    cuts = np.arange(0, 40_001, 400)
    begin, end = (cuts[index] for index in np.triu_indices(len(cuts), 1))
    bounds = np.array(theory.tracking_regret_bound(math.log(4), end - begin, begin))

    def share_of_the_bound(opt):
        totals = np.pad(np.array(regrets_under_attack(opt), float), ((0, 0), (1, 0), (0, 0)))
        totals = totals.cumsum(1)
        return np.max((totals[:, end] - totals[:, begin]).max(2) / bounds)

    assert share_of_the_bound(EXPERTS) <= 1 < share_of_the_bound(scores.fixed_share(0.1, 0.0))


@pytest.mark.parametrize("spike", [0, 3000])
def test_experts_still_switch_after_a_spike(spike):
    losses = np.eye(3, dtype=np.float32)[np.where(np.arange(3130) < 3100, 0, 1)]
    losses[spike] *= 1e6
    weights = points(EXPERTS, PRIOR[:3], 1 - losses)
    assert weights[3099, 0] > 0.99 and weights[-1, 1] > 0.9


@pytest.mark.parametrize(
    ("opt", "stream"),
    [
        (KT, streams.regression(streams.jumping(700), size=6, noise=0.01, rounds=3000)),
        (EXPERTS, streams.advice(streams.jumping(700), size=6, gap=0.25, rounds=3000)),
    ],
    ids=["kt", "experts"],
)
def test_a_jumping_target_is_followed_nearly_as_by_a_tuned_peer(opt, stream):
    tuned = scores.best_peer(stream)[1].mean()
    assert 0.5 * tuned < scores.score(lambda: opt, stream).mean() < 2 * tuned


def test_the_benchmarks_fixed_share_is_the_textbooks():
    losses, weights = np.random.default_rng(0).random((20, 4)), np.full(4, 0.25)
    found = points(scores.fixed_share(2.0, 0.1), weights, losses)
    for loss, point in zip(losses, found, strict=True):
        weights = weights * np.exp(-2 * loss)
        weights = 0.9 * weights / weights.sum() + 0.1 / 4
        np.testing.assert_allclose(point, weights, rtol=1e-4)


def test_a_target_is_followed_into_and_out_of_a_set():
    targets = jnp.array([[3.0, 0.25, -1.0], [0.5, 2.0, 0.75]])
    errors = train(
        IN_BOX,
        lambda x, t: x - targets[t // 2000 % 2],
        jnp.zeros(3),
        8000,
        lambda x: jnp.abs(x - UNIT_BOX(targets)).max(1),
    )[2]
    assert errors[4200:6000, 0].max() < 0.01 and errors[6200:, 1].max() < 0.01


@pytest.mark.parametrize(
    "case",
    [
        "Q times 1e20",
        "100 zero gradients first",
        "First gradient times 1e6",
        "Gradient -1 for 100,000 steps, then a pull to 10",
        "10,000 alternating signs, then a pull to 10",
        "Optimum 1e6 away",
        "An idle weight is edited",
        "bfloat16 parameters",
    ],
)
def test_hard_cases(case):
    assert CASES[case].error(lambda steps: KT) <= CASES[case].tolerance


@pytest.mark.parametrize("opt", [KT, EXPERTS], ids=["kt", "experts"])
def test_the_scale_of_the_loss_and_rounds_without_a_gradient_move_nothing(opt):
    gradients = np.random.default_rng(1).normal(size=(12, 4)).astype(np.float32)
    gradients[8:] = 0
    plain, *scaled = (points(opt, PRIOR, 2.0**power * gradients) for power in (0, -60, 60))
    np.testing.assert_allclose(scaled, [plain, plain], atol=1e-6)
    np.testing.assert_allclose(plain[8:], 4 * [plain[7]], atol=1e-7)


def test_a_weight_frozen_behind_does_not_upset_the_others():
    def gradient(x, time):
        noise = jax.random.normal(jax.random.fold_in(jax.random.key(0), time), (2, 3))
        return [q(x[0]) + noise[0], q(x[1]) + noise[1]]

    opt = optax.chain(KT, optax.freeze([False, True]))
    errors = train(opt, gradient, [START, START], 3000, lambda x: abs(x[0] - OPTIMUM).max())[2]
    assert errors[200:].max() < 1


def test_the_initial_wealth_sets_the_scale_also_when_it_is_traced():
    def scaled_path(wealth):
        opt = optax_kt.tracking(optax_kt.kt(initial_wealth=wealth, grad_bound=2.0, group="global"))
        return path(opt, jnp.zeros(2), jnp.sin(jnp.arange(1.0, 21.0)).reshape(10, 2))[0] / wealth

    small, large = jax.vmap(scaled_path)(jnp.array([1e-3, 100.0]))
    np.testing.assert_allclose(small, large, atol=1e-6)
    assert np.abs(small).max() > 0.005


def test_a_model_that_fits_its_data_does_not_relapse():
    assert jobs.relapse_after_fit(lambda steps: KT, jobs.Draw()) < 0.01


@pytest.mark.parametrize(
    "opt",
    [
        optax.adam(1e-3),
        optax_kt.averaged(optax_kt.kt()),
        optax.chain(optax.clip(1.0), optax_kt.experts()),
        optax_kt.constrained(optax.adamw(1e-3), UNIT_BOX),
        KT,
    ],
)
def test_other_optimizers_are_refused(opt):
    with pytest.raises(TypeError, match=r"`tracking` wraps `kt.* put the rest around it"):
        optax_kt.tracking(opt).init(PRIOR)


def test_a_factory_and_missing_params_are_refused():
    with pytest.raises(TypeError, match="Call the factory first"):
        optax_kt.tracking(optax_kt.kt)
    with pytest.raises(ValueError, match="`tracking` needs `params`"):
        KT.update(PRIOR, KT.init(PRIOR))


@pytest.mark.parametrize("opt", [KT, EXPERTS, IN_BOX], ids=["kt", "experts", "constrained"])
def test_the_state_can_be_read_and_upgraded(opt):
    params, state = PRIOR, opt.init(PRIOR)
    for loss in np.eye(4, dtype=np.float32):
        params, state = step(opt, params, state, loss)
    assert optax_kt.eval_params(state, params) is params
    readings = optax_kt.diagnostics(state)
    assert readings["count"] == 4 and ("step_size" in readings) == (opt is not EXPERTS)
    for saved in (pickle.dumps(state), serialization.to_state_dict(state)):
        chex.assert_trees_all_equal(optax_kt.upgrade(saved, opt, PRIOR), state)


def test_constrained_keeps_its_types_under_strict_promotion():
    opt = optax_kt.tracking(optax_kt.constrained(optax_kt.kt(), lambda tree: tree))
    params = simplex_params() | {"half": jnp.zeros(2, jnp.bfloat16)}
    with jax.numpy_dtype_promotion("strict"), jax.numpy_rank_promotion("raise"):
        state = opt.init(params)
        after = jax.eval_shape(opt.update, params, state, params)
    chex.assert_trees_all_equal_shapes_and_dtypes((params, state), after)


@each(UNRELEASED)
def test_sharded_parameters_equal_one_device_or_are_refused(name):
    opt, outcomes = ALL[name](0), []
    for mesh in (sharded.mesh_of(1), sharded.mesh_of(8, AxisType.Explicit)):
        with jax.set_mesh(mesh):
            after = sharded.advance(opt, *sharded.fresh(opt, mesh), range(10), mesh)
        outcomes.append(sharded.outcome(*after)[0])
    np.testing.assert_allclose(*outcomes, atol=2e-3 * np.abs(outcomes[0]).max())

    specs = sharded.SPECS, sharded.state_specs(opt, after[1])
    split = jax.shard_map(
        lambda params, state: step(opt, params, state, params),
        mesh=mesh,
        in_specs=specs,
        out_specs=specs,
    )
    with pytest.raises(ValueError, match="needs whole `params`"):
        jax.eval_shape(split, *after)
