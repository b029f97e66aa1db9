"""Each preset gets each job right by default, also at other sizes, seeds and scales."""

import functools

import jax
import optax
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests import jobs
from tests.optimizers import OPTIMIZERS, PRESETS, each

# The largest error that is right.
LIMITS = {
    jobs.freeze_behind: 0.04,
    jobs.schedule_behind: 0.005,
    jobs.clamp_behind: 0.03,
    jobs.entries_frozen_behind: 0.01,
    jobs.frozen_mid_run: 0.001,
    jobs.thawed_mid_run: 2,
    jobs.more_features_than_rows: 1.1,
    jobs.collinear_columns: 2,
    jobs.bias_before_batch_norm: 1,
    jobs.relapse_after_fit: 0.01,
    jobs.separable_rows: 0.01,
    jobs.linear_policy: 0.06,
    jobs.undefined_region: 0.01,
    jobs.bad_batches: 0.005,
    jobs.variational_on_raw_features: {"auto": 140, "kt_adam": 170},
    jobs.gaussian_process_in_100_steps: 0.01,
    jobs.bfloat16_long_run: 0.02,
    jobs.leaves_of_unlike_scale: 0.03,
    jobs.wandering_target: 1.5,
    jobs.loss_scale_falls: 0.005,
    jobs.far_targets: 0.016,  # Adam's at a rate of 0.01.
}

# Other sizes of each kind of job. Where the limit is `None`, it is 1.2 times Adam's error.
VARIANTS = [
    (jobs.freeze_behind, {"width": 12}, None),
    (jobs.schedule_behind, {"width": 48}, 0.005),
    (jobs.clamp_behind, {"shape": (5, 4)}, 0.03),
    (jobs.entries_frozen_behind, {"features": 9, "outputs": 2}, 0.01),
    (jobs.frozen_mid_run, {"width": 12, "when": 150}, 0.001),
    (jobs.thawed_mid_run, {"width": 12, "when": 300}, 2),
    (jobs.more_features_than_rows, {"rows": 8, "features": 25}, None),
    (jobs.collinear_columns, {"rank": 3, "features": 30}, 2),
    (jobs.bias_before_batch_norm, {"width": 24, "depth": 1}, 1),
    (jobs.relapse_after_fit, {"rows": 100, "width": 24, "steps": 15_000}, 0.01),
    (jobs.separable_rows, {"rows": 30, "features": 50}, 0.01),
    (jobs.linear_policy, {"actions": 10, "rollouts": 500, "unit": 0.1}, 0.15),
    (jobs.undefined_region, {"spread": 0.03, "start": (-1.0, 0.5)}, 0.01),
    (jobs.leaves_of_unlike_scale, {"shapes": ((4, 2), (2,))}, 0.03),
    (jobs.wandering_target, {"features": 50, "batch": 8, "pace": 0.003}, 1.5),
]

# These take longer to run than to compile.
LONG = [
    jobs.bfloat16_long_run,
    jobs.bias_before_batch_norm,
    jobs.linear_policy,
    jobs.relapse_after_fit,
]


def case_of(job, *more):
    marks = [pytest.mark.optimised] if job in LONG else []
    return pytest.param(job, *more, id=job.__name__, marks=marks)


def adam(steps):
    return optax.adam(optax.warmup_cosine_decay_schedule(0, 0.01, steps // 20, steps))


@each(PRESETS)
@pytest.mark.parametrize("job", [case_of(job) for job in LIMITS])
def test_job(job, name):
    limit = LIMITS[job]
    limit = limit[name.removesuffix("-horizon")] if isinstance(limit, dict) else limit
    assert jax.jit(lambda: job(OPTIMIZERS[name], jobs.Draw()))() <= limit


@functools.cache
def compiled(job, make, **sizes):
    return jax.jit(functools.partial(job, make, **sizes))


@each(PRESETS)
@pytest.mark.parametrize(("job", "sizes", "limit"), [case_of(*variant) for variant in VARIANTS])
def test_job_at_other_sizes_seeds_and_scales(job, sizes, limit, name):
    @given(seed=st.integers(1, 10_000), exponent=st.floats(-8, 8))
    @settings(max_examples=100 if job is jobs.undefined_region else 4, phases=["generate"])
    def check(seed, exponent):
        error = compiled(job, OPTIMIZERS[name], **sizes)(jobs.Draw(seed, 10.0**exponent))
        assert error <= (limit or 1.2 * compiled(job, adam, **sizes)(jobs.Draw(seed)))

    check()
