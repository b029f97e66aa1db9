"""The invariant of the second-order rule, on a float64 NumPy bettor written from docs/theory.md."""

import numpy as np
import pytest

from optax_kt import theory
from tests.theory.reference import exact

LANES, ROUNDS = 200, 150


def norm(x):
    return np.linalg.norm(x, axis=-1)


def fraction(total, v, d, k):
    return total / (1 + d + k * v + norm(total))[..., None]


def with_grant(wealth, squares, v, r):
    rate = np.where(wealth > 1, (squares <= 256) / 8, (squares <= 16) / 16)
    return wealth + rate * (1 - r) * (squares - v)


def log_potential(total, v, d, k):
    return exact(theory.adaptive_log_potential, norm(total), v, d, square_weight=k)


def random_vectors(rng, shape):
    """Norms of 1 for a third of them; the others spread over [0, 1]."""
    direction = rng.normal(size=shape)
    length = np.minimum(1, 1.5 * rng.random(shape[:-1])) ** rng.choice([1, 4], shape[:-1])
    return direction * (length / norm(direction))[..., None]


@pytest.mark.parametrize("dim", [1, 2, 5])
def test_no_round_raises_the_potential_more_than_the_wealth(dim):
    rng, count = np.random.default_rng(dim), 100_000
    spare, v, reach = 10 ** rng.uniform(-3, 4, (3, count))
    k, v = rng.choice([1, 1.5, 2, 8], count), v * (rng.random(count) < 0.8)
    d = k - 1 + spare
    total = reach[:, None] * random_vectors(rng, (count, dim))
    coin = random_vectors(rng, (count, dim))
    rise = log_potential(total + coin, v + norm(coin) ** 2, d, k) - log_potential(total, v, d, k)
    margin = np.log1p(np.sum(fraction(total, v, d, k) * coin, axis=-1)) - rise
    assert margin.min() > -1e-10


@pytest.mark.parametrize("dim", [1, 3])
@pytest.mark.parametrize(("d", "k", "r"), [(0.1, 1, 1), (100, 1, 1), (2, 2, 1 / 16)])
def test_the_guarantees_survive_an_adversary_that_also_doubles_the_bound(dim, d, k, r):
    rng, lanes = np.random.default_rng(0), np.arange(LANES)
    comparator = rng.normal(size=(LANES, dim)) * 10 ** rng.uniform(-2, 2, (LANES, 1))
    wealth, bound = np.full(LANES, r), np.ones(LANES)
    total, v, regret = np.zeros((LANES, dim)), np.zeros(LANES), np.zeros(LANES)
    for _ in range(ROUNDS):
        bet = wealth[:, None] * fraction(total, v, d, k)
        coins = random_vectors(rng, (8, LANES, dim))
        wins, costs = np.sum(bet * coins, axis=-1), np.sum((comparator - bet) * coins, axis=-1)
        squares = v + norm(coins) ** 2
        after = with_grant(wealth + wins, squares, v, r)
        margins = np.log(after) - log_potential(total + coins, squares, d, k)
        # Even lanes squeeze the invariant; odd lanes go for regret.
        pick = np.where(lanes % 2, costs.argmax(axis=0), margins.argmin(axis=0))
        coin = coins[pick, lanes]
        regret += bound * costs[pick, lanes]
        scale = np.where((norm(coin) > 1 - 1e-12) & (rng.random(LANES) < 0.05), 2, 1)
        wealth = r + (after[pick, lanes] - r) / scale
        total, v = (total + coin) / scale[:, None], (v + norm(coin) ** 2) / scale
        bound *= scale
        assert np.all(np.log(wealth / r) >= log_potential(total, v, d, k) - 1e-12)
        rule = {"caution": d, "square_weight": k, "first_release": r}
        earned = bound * exact(theory.adaptive_regret_bound, norm(comparator), v, **rule)
        assert np.all(regret <= earned * (1 + 1e-9))
    assert bound.max() > 4
    assert np.max(regret / earned) > 0.25  # Or the check above would be empty.


def test_the_bound_increases_with_the_square_sum():
    bounds = exact(theory.adaptive_regret_bound, [[0], [1], [1e6]], np.geomspace(1e-3, 1e9, 50))
    assert np.all(np.diff(bounds) > 0)


@pytest.mark.parametrize(
    "rule", [{"square_weight": 0.5}, {"first_release": 2}, {"caution": 1, "square_weight": 2}]
)
def test_rules_that_the_proof_does_not_cover_are_refused(rule):
    with pytest.raises(ValueError, match=f"{next(iter(rule))} must be"):
        theory.adaptive_regret_bound(1, 1, **rule)
