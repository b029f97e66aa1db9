"""The presets match Adam, at the rates that the benchmark found, on PPO and in fine-tuning."""

import functools

import jax
import numpy as np
import optax
import pytest

import optax_kt
from tests.optimizers import OPTIMIZERS, PRESETS, each
from tests.problems import finetuning, ppo
from tests.problems.loops import fit
from tests.problems.schedules import warmup_cosine, warmup_linear


def scores(problem, opt, steps, seeds):
    run = jax.jit(lambda seed: fit(problem, opt, steps, seed, optax_kt.eval_params)[1][0])
    return np.array([run(seed) for seed in seeds])


@functools.cache
def ppo_returns(name):
    opt = optax.adam(warmup_cosine(0.01, 1600)) if name == "adam" else OPTIMIZERS[name](1600)
    return 1 / scores(ppo.ppo(), opt, 1600, range(3))


@pytest.mark.optimised
@each(PRESETS)
def test_ppo_with_one_optimizer_for_actor_and_critic(name):
    adam = ppo_returns("adam")
    least = adam.mean() - adam.std(ddof=1) if name == "auto-horizon" else 0.9 * adam.mean()
    assert ppo_returns(name).mean() >= least


def two_rate_adam(steps):
    rates = {"body": 1e-4, "head": 1e-2}
    adams = {k: optax.nadam(warmup_linear(rate, steps), b2=0.99) for k, rate in rates.items()}
    return optax.partition(adams, {part: part for part in rates})


@functools.cache
def minilm_accuracy(make):
    return 1 - scores(finetuning.classifier("head-first", score="error"), make(100), 100, [0])[0]


@pytest.mark.slow
@pytest.mark.optimised
@each(PRESETS)
def test_a_pretrained_encoder_survives_its_thaw(name):
    share = 1 if name == "auto-horizon" else 0.9
    assert minilm_accuracy(OPTIMIZERS[name]) >= share * minilm_accuracy(two_rate_adam)
