"""The hard cases of the benchmark, and those that only this library's state can answer."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import optax_kt
from tests.optimizers import DEFAULTS, OPTIMIZERS, each
from tests.problems.cases import CASES, OPTIMUM, START, ZERO, distance, q
from tests.problems.training import train

# These are in docs/choosing.md. Rounding decides where in its jitter a run ends, so it may pass.
LIMITS = {
    ("kt", "Norm clip 5 in front, on Q times 1e4"): "The last bet jitters on a kinked loss.",
}
LONG = ["3e7 steps, the target moving at 2e7", "Rare large noise leaves no bias"]


def pairs():
    for name in [*DEFAULTS, "auto-horizon"]:
        for case in CASES:
            reason = LIMITS.get((name, case))
            marks = [pytest.mark.xfail(reason=reason, strict=False)] if reason else []
            marks += [pytest.mark.optimised] if case in LONG else []
            yield pytest.param(name, case, marks=marks)


@pytest.mark.parametrize(("name", "case"), list(pairs()))
def test_hard_case(name, case):
    assert CASES[case].error(OPTIMIZERS[name]) <= CASES[case].tolerance


def test_averaging_removes_the_jitter_of_clipped_gradients():
    case = CASES["Norm clip 5 in front, on Q times 1e4"]
    assert case.error(OPTIMIZERS["averaged"]) <= case.tolerance
    assert case.error(OPTIMIZERS["kt"]) < 0.15


@each([*DEFAULTS, "kt-leaf", "kt-global", "averaged", "constrained"])
@pytest.mark.optimised
def test_a_power_of_two_in_the_loss_leaves_the_path_unchanged(name):
    @jax.jit
    def points(scale):
        return train(OPTIMIZERS[name](0), lambda x, t: scale * q(x), START, 60, lambda x: x)[2]

    for scale in (2.0**-66, 2.0**66):
        np.testing.assert_array_equal(points(scale), points(1.0))


@each(DEFAULTS)
def test_a_lane_at_the_optimum_stays_while_another_converges(name):
    starts = jnp.stack([OPTIMUM, START])
    ends, state, _ = jax.vmap(lambda start: train(OPTIMIZERS[name](0), q, start, 2000))(starts)
    np.testing.assert_array_equal(ends[0], OPTIMUM)
    assert distance(ends[1], OPTIMUM) < 0.03
    assert all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(state))


@each([*DEFAULTS, "kt-given", "kt-global", "bet_step_size"])
@pytest.mark.parametrize("dtype", ["float16", "float32"])
def test_diagnostics_show_saturation(name, dtype):
    def push(steps):
        start = ZERO.astype(dtype)
        return train(OPTIMIZERS[name](0), lambda x, t: jnp.full_like(x, -400), start, steps)

    assert optax_kt.diagnostics(push(5)[1])["saturated"] == 0
    weights, state, _ = push(2000)
    assert optax_kt.diagnostics(state)["saturated"] == 1
    assert 0 < weights < (3e4 if dtype == "float16" else 3e8)
