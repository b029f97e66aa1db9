"""The presets keep their standing on some of the quality benchmark's tasks."""

import functools

import jax
import numpy as np
import pytest

import optax_kt
from benchmarks.quality import finetuning, storage
from benchmarks.quality.methods import METHODS, two_rates
from benchmarks.quality.scores import Scores
from benchmarks.quality.tasks import TASKS
from benchmarks.quality.training import fit
from tests.optimizers import OPTIMIZERS, PRESETS, each


def scores(problem, steps, name, seeds):
    opt = OPTIMIZERS[name](steps)
    run = jax.jit(lambda seed: fit(problem, opt, steps, seed, optax_kt.eval_params, (1.0,))[1][0])
    return np.array([run(seed) for seed in seeds])


@functools.cache
def strong_adam(task):
    results = Scores(storage.ROOT / "benchmarks" / "results" / "quality.jsonl")
    return results.finals(task, "strong Adam")


@pytest.mark.optimised
@each(PRESETS)
def test_ppo_with_one_optimizer_for_actor_and_critic(name):
    task, adam = TASKS["ppo"], 1 / strong_adam("ppo")
    least = adam.mean() - adam.std(ddof=1) if name == "auto-horizon" else 0.9 * adam.mean()
    assert np.mean(1 / scores(task.problem, task.steps, name, range(3))) >= least


@functools.cache
def minilm_accuracy(name):
    problem = finetuning.classifier("head-first", score="error")
    if name in OPTIMIZERS:
        return 1 - scores(problem, 100, name, [0]).item()
    adam = two_rates(METHODS["adam-linear"].factory)((1e-4, 1e-2), 100)
    return 1 - jax.jit(lambda: fit(problem, adam, 100, 0, checkpoints=(1.0,))[1][0])().item()


@pytest.mark.slow
@pytest.mark.optimised
@each(PRESETS)
def test_a_pretrained_encoder_survives_its_thaw(name):
    share = 1 if name == "auto-horizon" else 0.9
    assert minilm_accuracy(name) >= share * minilm_accuracy("adam")
