"""The recipes of docs/hosts.md, which check `auto(total_steps=...)`, with the other presets."""

import functools
import types

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from scipy.spatial.distance import cdist

from tests import pages
from tests.optimizers import OPTIMIZERS, PRESETS, each

OTHER_PRESETS = each(name for name in PRESETS if name != "auto-horizon")


@pytest.fixture(scope="module")
def recipes():
    return types.SimpleNamespace(**pages.run(pages.HOSTS))


@OTHER_PRESETS
def test_numpyro_on_raw_features(recipes, name):
    worst = recipes.negative_elbos(OPTIMIZERS[name](5000)).max()
    assert worst <= (140 if name == "auto" else 170)


@OTHER_PRESETS
def test_optimistix_does_not_stop_before_the_minimum(recipes, name):
    np.testing.assert_allclose(recipes.minimum(OPTIMIZERS[name](2000)), recipes.target, atol=0.01)


@pytest.mark.optimised
@OTHER_PRESETS
def test_flax_batch_norm_with_running_statistics(recipes, name):
    assert recipes.accuracy(OPTIMIZERS[name](3000)) >= 0.97


def test_svgd_is_as_good_as_with_tuned_adam(recipes):
    normal = np.random.default_rng(0).normal(size=(3000, 2))
    spread = cdist(normal, normal).mean()

    def whitened_particles(opt, centre, width, bend):
        """The target is the standard normal after `whiten`."""

        def whiten(x):
            first, second = (x - centre) / width
            return jnp.array([first, second - bend * first**2])

        return jax.vmap(whiten)(recipes.particles(opt, lambda x: -jnp.sum(whiten(x) ** 2) / 2))

    def energy_distance(points):
        return 2 * cdist(points, normal).mean() - cdist(points, points).mean() - spread

    @jax.jit
    def adams(rate, *target):
        shape = optax.warmup_cosine_decay_schedule(0.0, 1.0, 25, 500)
        return whitened_particles(optax.adam(lambda count: rate * shape(count)), *target)

    ours = jax.jit(functools.partial(whitened_particles, OPTIMIZERS["kt_adam-horizon"](500)))
    for target in [(10.0, 1.0, 0.0), (0.0, 1.0, 1.0), (0.1, 0.01, 0.0), (100.0, 20.0, 0.0)]:
        tuned = min(energy_distance(adams(rate, *target)) for rate in np.logspace(-2, 1, 7))
        assert energy_distance(ours(*target)) <= 1.2 * tuned
