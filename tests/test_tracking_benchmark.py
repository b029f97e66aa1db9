"""`tracking` on the benchmarks' streams and hard cases."""

import numpy as np
import pytest

from benchmarks.tracking import scores, streams
from tests.optimizers import OPTIMIZERS, path
from tests.problems.cases import CASES

KT, EXPERTS = OPTIMIZERS["tracking"](0), OPTIMIZERS["experts-tracking"](0)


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
    found = path(scores.fixed_share(2.0, 0.1), weights, losses)[0]
    for loss, point in zip(losses, found, strict=True):
        weights = weights * np.exp(-2 * loss)
        weights = 0.9 * weights / weights.sum() + 0.1 / 4
        np.testing.assert_allclose(point, weights, rtol=1e-4)


@pytest.mark.parametrize(
    "case",
    [
        "Gradient -1 for 100,000 steps, then a pull to 10",
        "10,000 alternating signs, then a pull to 10",
        "bfloat16 parameters",
    ],
)
def test_hard_cases(case):
    assert CASES[case].error(lambda steps: KT) <= CASES[case].tolerance
