"""Values against mpmath and SciPy, in both precisions."""

import math

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import optimize, stats

from optax_kt import theory
from tests.theory import reference
from tests.theory.reference import call, exact, grid, mp, tabulate

STEPS = [0, 1e-6, 0.002, 0.04, 0.06, 0.5, 1, 2, 2.5, 7, 10, 40, 100, 1e3, 1e5, 1e7, 1e9]
RATIOS = [0, 1e-6, 1e-3, 0.1, 1, 10, 1e3, 1e6, 1e9, 1e12]

true_log_potential = tabulate(reference.log_potential)
true_regret_bound = tabulate(reference.regret_bound)
true_adaptive_log_potential = tabulate(reference.adaptive_log_potential)
true_adaptive_regret_bound = tabulate(reference.adaptive_regret_bound)


def precisions(single, double):
    return pytest.mark.parametrize(("dtype", "tol"), [(np.float32, single), (np.float64, double)])


def assert_logs_close(found, expected, tol):
    assert np.max(np.abs(found - expected) / np.maximum(1, np.abs(expected))) <= tol


@precisions(2e-6, 2e-15)
def test_lambert_w(dtype, tol):
    (x,) = grid([0, *np.geomspace(1e-37, 3e38, 200), *np.linspace(0.01, 30, 100)])
    assert_allclose(call(theory.lambert_w, dtype, x), tabulate(mp.lambertw)(x), rtol=tol)
    assert call(theory.lambert_w, dtype, np.inf) == np.inf


@precisions(2e-5, 1e-13)
@pytest.mark.parametrize("shift", [0, 0.5, 100, 1e6])
def test_log_potential(dtype, tol, shift):
    t, share = grid(STEPS, [-1, 0, 1e-9, 1e-6, 1e-4, 1e-3, 0.01, 0.1, 0.49, 0.51, 0.9, 0.99999, 1])
    # Multiples of sqrt(t) are where the potential is near 1, so where the tolerance is tightest.
    s = np.concatenate([share * t, share * np.minimum(t, 8 * np.sqrt(t))])
    t = np.tile(t, 2)
    found = call(theory.log_potential, dtype, s, t, shift=shift)
    assert_logs_close(found, true_log_potential(s, t, shift), tol)


@precisions(1e-4, 1e-11)
def test_regret_bound(dtype, tol):
    ratio, t = grid(RATIOS, STEPS)
    eps = np.resize(np.float32([1, 1e-4, 30]), t.shape)
    u = ratio * eps
    assert_allclose(call(theory.regret_bound, dtype, u, t, eps), true_regret_bound(u, t, eps), tol)


@pytest.mark.parametrize("args", [(1e10, 1e4, 1e-30), (1e-36, 100, 1), (1, 1e18, 1), (1e30, 50, 1)])
def test_regret_bound_survives_intermediate_overflow(args):
    assert_allclose(call(theory.regret_bound, np.float32, *args), true_regret_bound(*args), 1e-4)


adaptive_rules = pytest.mark.parametrize(("d", "k", "r"), [(2**-7, 1, 1), (2, 2, 1 / 16)])


@precisions(2e-5, 1e-13)
@pytest.mark.parametrize(("d", "k"), [(2**-7, 1), (2, 2), (100, 3)])
def test_adaptive_log_potential(dtype, tol, d, k):
    args = grid([-3, 0, *np.geomspace(1e-3, 1e9, 25)], [0, 0.1, 10, 1e4, 1e9], [d])
    found = call(theory.adaptive_log_potential, dtype, *args, square_weight=k)
    assert_logs_close(found, true_adaptive_log_potential(*args, k), tol)


@precisions(1e-4, 1e-11)
@adaptive_rules
def test_adaptive_regret_bound(dtype, tol, d, k, r):
    args = grid(RATIOS, [0, 1e-3, 1, 100, 1e5, 1e9], [0.5], [d])
    found = call(theory.adaptive_regret_bound, dtype, *args, square_weight=k, first_release=r)
    assert_allclose(found, true_adaptive_regret_bound(*args, k, r), rtol=tol, atol=1e-40)


@precisions(1e-5, 1e-12)
@adaptive_rules
def test_adaptive_experts_bound_inverts_the_potential(dtype, tol, d, k, r):
    def root(kl, t, d):
        level = kl + mp.log(1 + (1 / r - 1) * min(t, 256) / 8)
        return reference.crossing(
            lambda s: reference.adaptive_log_potential(s, t, d, k) - level, 1e10
        )

    args = grid([0, 1e-6, 1, 15, 1e4], [0, 1, 100, 1e9], [d])
    rule = {"square_weight": k, "first_release": r}
    found = call(theory.adaptive_experts_regret_bound, dtype, *args, **rule)
    assert_allclose(found, tabulate(root)(*args), rtol=tol, atol=1e-20)


def true_lower_bound(u, t):
    """Solves the defining equation on the binomial distribution, with eps = 1."""
    reach = min(t // 2 + 1, 8 * math.isqrt(t) + 8)
    heads = np.arange(t // 2 - reach, t // 2 + reach + 1)
    mass, prize = stats.binom.pmf(heads, t, 0.5), u * np.abs(2 * heads - t)
    return optimize.brentq(
        lambda b: mass @ np.maximum(prize + 1 - b, 0) - 1, -1, u * t + 2, xtol=1e-15
    )


@precisions(1e-4, 1e-8)
def test_regret_lower_bound(dtype, tol):
    u, t = grid([0, 1e-6, 0.01, 0.3, 1, 10, 1e4, 1e12], [0, 1, 2, 3, 10, 41, 100, 10_001, 1e7])
    expected = [true_lower_bound(float(a), int(b)) for a, b in zip(u, t, strict=True)]
    found = call(theory.regret_lower_bound, dtype, -4 * u, t, 4)
    assert_allclose(found / 4, expected, rtol=tol, atol=1e-14)


def test_lower_bound_is_below_the_upper_bound_and_of_its_order():
    u, t = grid([1, 100, 1e6, 1e12], [1, 5, 100, 1e4, 1e9])
    ratio = call(theory.regret_lower_bound, np.float32, u, t) / exact(theory.regret_bound, u, t, 1)
    assert ratio.min() > 0.5
    assert ratio.max() <= 1 + 1e-6


def lambert_form(u, t, eps):
    w = mp.lambertw(mp.e * (t * u / eps) ** 2)
    return eps + u * mp.sqrt(t * w) - eps / mp.sqrt(mp.e * t) * mp.exp(w / 2)


CLOSED_FORMS = {
    "lambert": lambert_form,
    "log": lambda u, t, eps: (
        u * mp.sqrt(t * mp.log1p(mp.e * (t * u / eps) ** 2)) + eps - eps / mp.sqrt(mp.e * t)
    ),
    "orabona_pal": lambda u, t, eps: (
        u * mp.sqrt(t * mp.log1p(24 * (t * u / eps) ** 2))
        + eps * (1 - 1 / (mp.e * mp.sqrt(mp.pi * t)))
    ),
    "lecture": lambda u, t, eps: u * mp.sqrt(4 * t * mp.log1p(2 * u * t / eps)) + eps,
    "real_clock": lambda u, t, eps: (
        u * mp.sqrt((t + 1) * mp.log1p((t + 1) * (1 + mp.pi * t / 2) * (u / eps) ** 2))
        + eps * (1 - 1 / mp.sqrt(1 + mp.pi * t / 2))
    ),
}


@pytest.mark.parametrize("form", CLOSED_FORMS)
def test_closed_form_matches_its_formula_and_is_above_the_exact_bound(form):
    steps = [t for t in STEPS if t >= 1 or (form == "real_clock" and not 0 < t < 0.1)]
    args = grid(RATIOS, steps, [0.25])
    found = call(theory.closed_form_regret_bound, np.float32, *args, form=form)
    assert_allclose(found, tabulate(CLOSED_FORMS[form])(*args), rtol=1e-5, atol=1e-7)
    assert np.all(found >= exact(theory.regret_bound, *args) * (1 - 1e-6) - 1e-7)


def test_experts_bound_matches_its_formula():
    found = exact(theory.experts_regret_bound, [0, 2, 2], [1, 0, 100])
    assert_allclose(found, [1, 0, math.sqrt(100 * (5 + math.log(100)))])
