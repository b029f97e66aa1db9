"""`tracking`: against float64 references, adversaries and hard cases."""

import functools
import math
import pickle
from typing import NamedTuple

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
from optax_kt import theory
from tests import jobs, sharded
from tests.optimizers import OPTIMIZERS, each, path, simplex_params, step

KT, EXPERTS = OPTIMIZERS["tracking"](0), OPTIMIZERS["experts-tracking"](0)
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


def rms(vector):
    return math.sqrt(np.mean(vector**2))


def reference_follower(gradients):
    """Yields a step and the longest stride, and is sent the move that was made.

    It keeps rates and sizes, where the library has ratios.
    """
    level = last = peak = floor = long = np.abs(gradients[0]).max()
    squares, trace, pulls = np.ones(3), np.zeros(3), np.zeros(2)
    longest = used = 0.01
    age = quiet = top = streak = 0
    for t, gradient in enumerate(gradients, start=1):
        calmness = min(3 * (floor / level) ** 2, 1)
        most = max(min(3 * math.sqrt(t), 30) * long, 2 * last) * np.sqrt(
            (t * squares + 6) / (t + 6)
        )
        last, gradient = rms(gradient), gradient.clip(-most, most)
        age, quiet, top = (1, 0, 0) if quiet > 100 else (age + 1, quiet, top)
        peak = max(rms(gradient), 0.8 * peak)
        level = min(math.sqrt(level**2 + (rms(gradient) ** 2 - level**2) / min(age, 16)), 4 * peak)
        long = math.sqrt(long**2 + (rms(gradient) ** 2 - long**2) / age)
        rise = (level / floor) ** (1 / min(age, 200))
        floor, top = floor * rise, max(top, floor * rise)
        has_plunged = quiet or floor > np.clip(6000 / age, 6, 30) * level
        quiet = quiet + 1 if has_plunged and long > 8 * level else 0
        if t == 1:
            calm = loud = 0.01 / level
        calm /= max(rise, 1) if calm > loud else 1
        squares = squares + ((gradient / level) ** 2 - squares) / t
        squares /= squares.mean()

        pull = -gradient @ trace / (np.linalg.norm(trace) or 1)
        pulls += (pull**2 - pulls) / [age, min(age, 16)]
        coin = pull / (math.sqrt(np.median([pulls[1] / 4, pulls[0], 400 * pulls[1]])) or 1)
        win = coin * (0.035 + 8 / (min(t, age + 50) + 10) + 0.15 * streak**2)
        streak += (np.clip(coin, -1, 1) - streak) / 16
        longest *= math.exp(win * min(used / longest, 1) ** 2)
        calm *= math.exp(win * calmness * calm / (calmness * calm + (1 - calmness) * loud))
        calm = min(calm, longest / floor, 100 * longest / top)
        loud *= math.exp(win * (1 - calmness))
        loud *= (calm / loud) ** (0.1 * calmness * (calm * min(floor, level) / longest) ** 2)
        loud = min(loud, longest / level)

        direction = -gradient / np.sqrt((t * squares + 6) / (t + 6))
        rate = min(calmness * calm + (1 - calmness) * loud, 1.5 * longest / rms(direction))
        trace -= (
            0.15 * min(rate / loud, 1) * direction * (gradient @ trace) / (gradient @ direction)
        )
        used = rate * level
        trace = 63 / 64 * trace + (yield rate * direction, longest) / used


def reference_in_space(gradients, own_points):
    referee, unit, promise, swings = Referee([1023 / 1024, 1 / 1024]), 0, 0, 0
    x = gap = move = np.zeros(3)
    own_steps = np.diff(own_points, axis=0, prepend=0)
    follower = reference_follower(gradients)
    for t, (gradient, own_step) in enumerate(zip(gradients, own_steps, strict=True), start=1):
        stride, longest = follower.send(move if t > 1 else None)
        before, cost = referee.weights()[1], gradient @ gap
        unit = max(abs(cost), 0.99 * unit)
        if cost:
            referee.settle(np.array([0, cost / unit]), t)
        weight = referee.weights()[1]
        most = 3 * math.sqrt(weight) * longest
        blend = (1 - weight) * stride + np.clip(weight * own_step, -most, most)
        swings = swings + 1 if gradient @ move > promise > 0 else 0
        blend /= 1 + gradient @ move / promise if swings > 1 else 1

        drawn = bool(cost) * weight**2 * (gap + own_step - stride)
        shift = (weight - before) * gap + (1 - weight) * drawn
        move = blend + shift.clip(-abs(blend) / 2, abs(blend) / 2)
        x, gap, promise = x + move, gap + own_step - stride - drawn, -gradient @ move
        yield x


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
    gradients = rng.standard_t(1.5, size=(4, 400, 3)) + np.sin(np.arange(400) / 9)[:, None]
    gradients[:2, 150:] *= 1e-3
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

    def reweigh(losses, totals, weights):
        return jax.nn.softmax(-0.1 * (totals + losses)) - weights, totals + losses

    exponential_weights = optax.GradientTransformation(jnp.zeros_like, reweigh)
    assert share_of_the_bound(EXPERTS) <= 1 < share_of_the_bound(exponential_weights)


@pytest.mark.parametrize("spike", [0, 3000])
def test_experts_still_switch_after_a_spike(spike):
    losses = np.eye(3, dtype=np.float32)[np.where(np.arange(3130) < 3100, 0, 1)]
    losses[spike] *= 1e6
    weights = points(EXPERTS, PRIOR[:3], 1 - losses)
    assert weights[3099, 0] > 0.99 and weights[-1, 1] > 0.9


def test_a_target_is_followed_into_and_out_of_a_set():
    targets = jnp.array([[3.0, 0.25, -1.0], [0.5, 2.0, 0.75]])

    def loss(x, time):
        return jnp.sum((x - targets[time // 2000 % 2]) ** 2) / 2

    def distances(x, *_):
        return jnp.abs(x - UNIT_BOX(targets)).max(1)

    errors = jobs.Draw().fit(IN_BOX, loss, jnp.zeros(3), 8000, distances)[1]
    assert errors[4200:6000, 0].max() < 0.01 and errors[6200:, 1].max() < 0.01


SETS = {
    "box": UNIT_BOX,
    "ball": optax.projections.projection_l2_ball,
    "diamond": optax.projections.projection_l1_ball,
    "simplex": optax.projections.projection_simplex,
}


@pytest.mark.parametrize("project", SETS.values(), ids=SETS)
def test_a_target_that_jumps_around_a_set_is_reached_and_held(project):
    opt = optax_kt.tracking(optax_kt.constrained(PLAIN_KT, project))

    @jax.jit
    def errors(draw):
        targets = 0.5 + 1.2 * draw.normal(0, 0, 4, 5)
        best = jax.vmap(project)(targets)

        def loss(x, time):
            return jnp.sum((x - targets[time // 2000]) ** 2) / 2

        def distance(x, _, time):
            return jnp.abs(x - best[time // 2000]).max()

        return draw.fit(opt, loss, project(jnp.zeros(5)), 8000, distance)[1].reshape(4, 2000)

    @given(seed=st.integers(0, 10_000), exponent=st.floats(-6, 6))
    @settings(max_examples=10, phases=["generate"])
    def check(seed, exponent):
        assert errors(jobs.Draw(seed, 10.0**exponent))[:, 1000:].max() < 0.01

    check()


# Arrays of a `Bowl` broadcast to the axes round, seed and entry.
SHAPE = ROUNDS, SEEDS, SIZE = 5000, 8, 6
TIME, SEED, ENTRY = np.ogrid[:ROUNDS, :SEEDS, :SIZE]


class Bowl(NamedTuple):
    """A quadratic loss for each seed."""

    curvature: np.ndarray  # A matrix for each seed.
    target: np.ndarray
    noise: np.ndarray = 0.0
    scale: np.ndarray = 1.0  # Of the gradient.
    behind: np.ndarray = 1.0  # The factor for the updates.
    edit: np.ndarray = 0.0  # Added to the parameters.
    clamp: np.ndarray = -np.inf  # The parameters are kept above this.
    defined: np.ndarray = -np.inf  # Below this, an entry's gradient is NaN, and the others turn.


def bowl(*, condition=10.0, noise=0.0, pace=0.0):
    rng = np.random.default_rng(int(condition))
    axes = np.linalg.qr(rng.normal(size=(SEEDS, SIZE, SIZE)))[0]
    target = rng.normal(size=SHAPE[1:]) + pace * rng.normal(size=SHAPE).cumsum(0)
    curvature = axes * np.geomspace(1, 1 / condition, SIZE) @ axes.transpose(0, 2, 1)
    return Bowl(curvature, target, noise * rng.normal(size=SHAPE))


@jax.jit
@functools.partial(jax.vmap, in_axes=(0, 1), out_axes=1)
def _descend(curvature, rounds):
    def round_(carry, now):
        x, state = carry
        gradient = now.scale * (curvature @ (x - now.target) + now.noise)
        outside = x < now.defined
        gradient = jnp.where(outside, jnp.nan, jnp.where(outside.any(), -gradient, gradient))
        updates, state = KT.update(gradient, state, x)
        x = jnp.maximum(x + now.behind * updates + now.edit, now.clamp)
        return (x, state), x

    return jax.lax.scan(round_, (jnp.zeros(SIZE), KT.init(jnp.zeros(SIZE))), rounds)[1]


def descend(problem, **changes):
    """The points from a start at 0. All problems share one compilation."""
    curvature, *fields = problem._replace(**changes)
    rounds = (np.broadcast_to(np.float32(field), SHAPE) for field in fields)
    return np.array(_descend(np.float32(curvature), Bowl(None, *rounds)), float)


def misses(problem, **changes):
    target = changes.get("target", problem.target)
    return np.linalg.norm(descend(problem, **changes) - target, axis=2)


def test_extreme_scales_spiky_starts_and_far_targets_converge():
    problem = bowl()
    scale = np.where(SEED % 2, 1e20, 1e-20) * np.where(SEED // 2 > TIME, 1e6, 1)
    assert misses(problem, scale=scale)[-1].max() < 1e-4
    late = descend(problem, scale=TIME >= 100, target=1e6 * problem.target)
    assert not late[:100].any() and abs(late / 1e6 - problem.target)[-1].max() < 1e-4


def test_an_entry_whose_gradient_stops_stays_put_and_keeps_an_edit():
    since, idle = TIME - 10 - 300 * SEED, SEED % 3 >= ENTRY
    stopped, edit = idle & (since >= 0), 5 * idle * (since == 50)
    x = descend(bowl(noise=0.3, pace=0.01), scale=~stopped, edit=edit)
    np.testing.assert_array_equal(x[1:][stopped[1:]], np.float32(x[:-1] + edit[1:])[stopped[1:]])


@pytest.mark.parametrize("factor", [0, 1e-4])
@pytest.mark.parametrize("entries", [2, SIZE])
def test_updates_that_are_withheld_for_a_while_cause_no_burst(factor, entries):
    withheld = (300 * (SEED // 2) <= TIME) & (TIME < 3000) & (entries > ENTRY)
    errors = misses(bowl(noise=0.1 * (SEED % 2), pace=0.01), behind=np.where(withheld, factor, 1))
    assert all(errors[3000:].max(0) < 2 * errors[2999] + 0.3) and errors[4000:].mean(0).max() < 0.3


def test_a_freeze_a_clamp_or_a_schedule_behind_upsets_nothing():
    problem, free = bowl(condition=1, noise=0.1), SEED % 5 < ENTRY
    assert abs(descend(problem, behind=free) - free * problem.target)[500:].max() < 0.2
    assert abs(descend(problem, clamp=0) - problem.target.clip(0))[500:].max() < 0.2
    assert misses(problem, behind=np.sin(np.pi * TIME / ROUNDS) ** 2)[1500:].max() < 0.3


def test_a_target_beside_an_undefined_region_is_reached():
    problem = bowl(condition=1)
    target = -abs(problem.target)
    errors = misses(problem, target=target, defined=target - 10.0 ** -(1 + SEED % 3))
    assert errors[-1].max() < 1e-3 and (errors[50:] < 2 * errors[0]).all()


def test_bad_batches_cost_little():
    problem = bowl(noise=0.1, pace=0.01)
    is_bad = (np.random.default_rng(0).random((ROUNDS, SEEDS, 1)) < 0.1) | (abs(TIME - 2000) < 25)
    spoiled = misses(problem, scale=np.where(is_bad, np.nan, 1))
    assert all(spoiled[500:].mean(0) < 1.3 * misses(problem)[500:].mean(0))


@pytest.mark.parametrize("condition", [1, 10, 100])
def test_the_error_does_not_flare_without_noise(condition):
    problem = bowl(condition=condition)
    target = problem.target * 10.0 ** (SEED % 3 - 1)
    errors = misses(problem, target=target) / np.linalg.norm(target, axis=2)
    assert (errors < 10 * np.minimum.accumulate(errors).clip(1e-5)).all()
    assert errors[-1].max() < 1e-4


def test_a_target_is_still_followed_after_the_scale_of_the_loss_changes():
    problem = bowl(noise=0.1, pace=0.02)
    usual = misses(problem)[2600:3600].mean(0)
    progress = np.clip((TIME - 2000) / (1 + 15 * SEED), 0, 1)
    for factor in (1e-8, 1e-4, 0.03, 1e4):
        assert all(misses(problem, scale=factor**progress)[2600:3600].mean(0) < 1.3 * usual)


def test_a_jump_after_a_long_calm_is_followed_at_once():
    problem = bowl(condition=2, noise=1e-3)
    errors = misses(problem, target=np.where(TIME < 4500, 1, -1) * problem.target)
    assert all(errors[4520] < 0.1 * errors[4500])


@pytest.mark.parametrize("opt", [KT, EXPERTS], ids=["kt", "experts"])
def test_the_scale_of_the_loss_and_rounds_without_a_gradient_move_nothing(opt):
    gradients = np.random.default_rng(1).normal(size=(12, 4)).astype(np.float32)
    gradients[8:] = 0
    plain, *scaled = (points(opt, PRIOR, 2.0**power * gradients) for power in (0, -60, 60))
    np.testing.assert_allclose(scaled, [plain, plain], atol=1e-6)
    np.testing.assert_allclose(plain[8:], 4 * [plain[7]], atol=1e-7)


def test_the_initial_wealth_sets_the_scale_also_when_it_is_traced():
    def scaled_path(wealth):
        opt = optax_kt.tracking(optax_kt.kt(initial_wealth=wealth, grad_bound=2.0, group="global"))
        return path(opt, jnp.zeros(2), jnp.sin(jnp.arange(1.0, 21.0)).reshape(10, 2))[0] / wealth

    small, large = jax.vmap(scaled_path)(jnp.array([1e-3, 100.0]))
    np.testing.assert_allclose(small, large, atol=1e-6)
    assert np.abs(small).max() > 0.005


@pytest.mark.parametrize(
    "job",
    [
        functools.partial(jobs.relapse_after_fit, rows=32, width=8, steps=12_000),
        jobs.undefined_region,
    ],
    ids=["relapse_after_fit", "undefined_region"],
)
def test_job(job):
    error = jax.jit(lambda seed: job(lambda steps: KT, jobs.Draw(seed)))
    assert max(map(error, range(2))) < 0.01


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


@each(["tracking", "experts-tracking"])
def test_sharded_parameters_equal_one_device_or_are_refused(name):
    opt, outcomes = OPTIMIZERS[name](0), []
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
