"""The reductions benchmark repeats the published figures."""

import pytest

import optax_kt
from benchmarks.reductions import hadamard_regret


@pytest.mark.parametrize(("k", "published"), [(2, 243), (32, 136)])
def test_hadamard_regret_is_the_published_one(k, published):
    regret = hadamard_regret(optax_kt.experts(loss_range=1.0), k)
    assert regret == pytest.approx(published, rel=0.015)
