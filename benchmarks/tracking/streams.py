"""Streams whose best answer stays, wanders or jumps.

The design of `tracking` was chosen on `development()`, and never on `held_out()`.

The approval ratings (FiveThirtyEight), the water flow (Tecnojest) and the stock returns ship in
river. The CO2 record of Mauna Loa, the Pacific's temperature and the sunspots ship in statsmodels.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from river.datasets import SP500Stocks, WaterFlow
from scipy.signal import lfilter
from statsmodels.datasets import co2, elnino, sunspots

from benchmarks.reductions import approval_ratings

Motion = Callable[[np.random.Generator, int, int], np.ndarray]
SEEDS = range(5)


class Regression(NamedTuple):
    """The learner sees `labels`. Its score is the squared error on `truth`. Seeds come first."""

    features: np.ndarray
    labels: np.ndarray
    truth: np.ndarray


class Advice(NamedTuple):
    """The learner sees `losses`. Its score is its mean of `costs`. Seeds come first."""

    losses: np.ndarray
    costs: np.ndarray


Stream = Regression | Advice


def fixed(rng: np.random.Generator, rounds: int, size: int) -> np.ndarray:
    return np.tile(rng.normal(size=size), (rounds, 1))


def wandering(speed: float) -> Motion:
    """A random walk with steps of `speed`, drawn back so that its variance stays 1."""

    def motion(rng: np.random.Generator, rounds: int, size: int) -> np.ndarray:
        steps = speed * rng.normal(size=(rounds, size))
        steps[0] /= speed
        return lfilter([1], [1, -np.sqrt(1 - speed**2)], steps, axis=0)

    return motion


def jumping(period: int, *, regular: bool = True) -> Motion:
    """A new target every `period` rounds, or at random times that far apart on average."""

    def motion(rng: np.random.Generator, rounds: int, size: int) -> np.ndarray:
        jumps = np.arange(rounds) % period == 0 if regular else rng.random(rounds) < 1 / period
        return rng.normal(size=(rounds + 1, size))[jumps.cumsum()]

    return motion


def circling(period: int) -> Motion:
    def motion(rng: np.random.Generator, rounds: int, size: int) -> np.ndarray:
        turns = np.arange(rounds)[:, None] / period + rng.random(size)
        return np.sqrt(2) * np.sin(2 * np.pi * turns)

    return motion


def _stacked(draws: list) -> Stream:
    return type(draws[0])(*(np.array(field, np.float32) for field in zip(*draws, strict=True)))


def regression(
    motion: Motion,
    size: int = 10,
    noise: float = 0.5,
    scale: float = 1.0,
    *,
    correlation: float = 0.0,
    spread: float = 1.0,
    freedom: float = 1e6,
    rounds: int = 10_000,
) -> Stream:
    """Gaussian features and Student noise. The score leaves the noise out, so it is the regret."""

    def draw(seed: int) -> Regression:
        rng = np.random.default_rng([seed, size])
        own, shared = rng.normal(size=(rounds, size)), rng.normal(size=(rounds, 1))
        features = np.sqrt(1 - correlation) * own + np.sqrt(correlation) * shared
        truth = scale * np.sum(features * motion(rng, rounds, size), axis=1)
        labels = truth + scale * noise * rng.standard_t(freedom, rounds)
        return Regression(features * np.geomspace(1, spread, size), labels, truth)

    return _stacked([draw(seed) for seed in SEEDS])


def advice(
    motion: Motion, size: int = 5, *, gap: float = 0.0, noise: float = 0.0, rounds: int = 10_000
) -> Stream:
    """Coin flips, or Gaussian losses. The score is the regret against each round's best mean.

    The means follow `motion`. With a `gap`, they are equal but for the best.
    """

    def draw(seed: int) -> Advice:
        rng = np.random.default_rng([seed, size])
        skill = motion(rng, rounds, size)
        best = skill == skill.max(1, keepdims=True)
        means = 0.5 - (gap * best if gap else 0.15 * skill).clip(-0.5, 0.5)
        losses = rng.normal(means, noise) if noise else rng.random(means.shape) < means
        return Advice(losses, means - means.min(1, keepdims=True))

    return _stacked([draw(seed) for seed in SEEDS])


def recorded(features: np.ndarray, labels: np.ndarray) -> Stream:
    """Real data has no known target, so the score is the whole loss."""
    return _stacked([Regression(np.column_stack([features, np.ones(len(labels))]), labels, labels)])


def autoregression(series: np.ndarray, lags: int) -> Stream:
    """Predicts the next value from the last few, in units of the first 50 values."""
    series = (series - series[:50].mean()) / series[:50].std()
    windows = sliding_window_view(series, lags + 1)
    return recorded(windows[:, :-1], windows[:, -1])


def forecasters(forecasts: np.ndarray, outcomes: np.ndarray) -> Stream:
    errors = np.abs(forecasts - outcomes[:, None])
    return _stacked([Advice(errors, errors)])


def rules_of_thumb(series: np.ndarray, season: int) -> Stream:
    """The last value, its trend, two moving means, and last season's value and change."""
    windows = sliding_window_view(series, season + 2)
    past, last = windows[:, :-1], windows[:, -2]
    forecasts = [last, 2 * last - past[:, -2], past[:, -3:].mean(1), past[:, 1:].mean(1)]
    forecasts += [past[:, 1], last + past[:, 1] - past[:, 0]]
    return forecasters(np.column_stack(forecasts), windows[:, -1])


def development() -> dict[str, Stream]:
    polls, approval = approval_ratings()
    flow = np.array([flow for _, flow in WaterFlow()])
    many = {"size": 30, "noise": 0.3, "scale": 5.0, "correlation": 0.3, "rounds": 6000}
    return {
        "fixed": regression(fixed),
        **{f"wanders by {v}": regression(wandering(v)) for v in (0.002, 0.01, 0.05)},
        **{f"jumps every {n:,}": regression(jumping(n)) for n in (500, 2500)},
        "wanders by 0.01, times 100": regression(wandering(0.01), scale=100),
        "wanders by 0.01, times 0.01": regression(wandering(0.01), scale=0.01),
        "one weight, jumps every 1,000": regression(jumping(1000), size=1, rounds=4000),
        "one weight, circles in 400": regression(circling(400), size=1, rounds=4000),
        "features of unlike scale, wanders by 0.01": regression(wandering(0.01), spread=30.0),
        "little noise, jumps every 1,000": regression(jumping(1000), noise=0.03),
        "almost no noise, jumps every 30,000": regression(jumping(30_000), 3, 1e-3, rounds=61_000),
        "30 correlated, fixed": regression(fixed, **many),
        "30 correlated, wanders by 0.003": regression(wandering(0.003), **many),
        "30 correlated, circles in 3,000": regression(circling(3000), **many),
        "30 correlated, jumps about every 1,500": regression(jumping(1500, regular=False), **many),
        "real: approval from polls": recorded((polls - 40) / 5, (approval - 40) / 5),
        "real: water flow from its past": autoregression(flow, 3),
        "fixed best": advice(fixed, gap=0.2),
        **{f"skill wanders by {v}": advice(wandering(v)) for v in (0.01, 0.03, 0.1)},
        **{f"best jumps every {n:,}": advice(jumping(n), gap=0.2) for n in (500, 2500)},
        "real: pollsters": forecasters(polls, approval),
        "real: rules for water flow": rules_of_thumb(flow, 24),
    }


def held_out() -> dict[str, Stream]:
    returns = np.array([list(row.values()) for row, _ in SP500Stocks()])
    carbon = co2.load().data["co2"].interpolate().to_numpy()
    sea = elnino.load().data.drop(columns="YEAR").to_numpy().ravel()
    spots = sunspots.load().data["SUNACTIVITY"].to_numpy()
    few = {"size": 3, "noise": 1.0, "freedom": 3.0, "rounds": 6000}
    many = {"size": 20, "noise": 0.2, "scale": 0.3, "correlation": 0.6, "rounds": 6000}
    crowd = {"size": 20, "noise": 0.3, "rounds": 6000}
    return {
        "heavy tails, fixed": regression(fixed, **few),
        "heavy tails, wanders by 0.005": regression(wandering(0.005), **few),
        "heavy tails, wanders by 0.1": regression(wandering(0.1), **few),
        "heavy tails, jumps about every 300": regression(jumping(300, regular=False), **few),
        "20 correlated, fixed": regression(fixed, **many),
        "20 correlated, wanders by 0.005": regression(wandering(0.005), **many),
        "20 correlated, circles in 5,000": regression(circling(5000), **many),
        "20 correlated, jumps about every 1,000": regression(jumping(1000, regular=False), **many),
        "real: a stock from nine others": recorded(returns[:, 1:], returns[:, 0]),
        "real: CO2 from its past": autoregression(carbon, 4),
        "real: sea temperature from its past": autoregression(sea, 12),
        "20 experts, fixed best": advice(fixed, gap=0.05, **crowd),
        **{f"20 experts, wander by {v}": advice(wandering(v), **crowd) for v in (0.02, 0.2)},
        "20 experts, circle in 2,000": advice(circling(2000), **crowd),
        "20 experts, jump about every 300": advice(jumping(300, regular=False), gap=0.2, **crowd),
        "real: rules for CO2": rules_of_thumb(carbon, 52),
        "real: rules for sea temperature": rules_of_thumb(sea, 12),
        "real: rules for sunspots": rules_of_thumb(spots, 11),
    }
