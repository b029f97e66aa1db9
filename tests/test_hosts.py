"""The presets on whole jobs, through the libraries and loops that users run them in."""

import functools

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import optimistix
import pytest
from sklearn.datasets import load_digits

import optax_kt
from benchmarks.quality import finetuning, storage
from benchmarks.quality.methods import METHODS, two_rates
from benchmarks.quality.scores import Scores
from benchmarks.quality.tasks import TASKS
from benchmarks.quality.training import fit
from tests.optimizers import OPTIMIZERS, PRESETS, each, step


def scores(problem, steps, name, seeds):
    opt = OPTIMIZERS[name](steps)
    run = jax.jit(lambda seed: fit(problem, opt, steps, seed, optax_kt.eval_params, (1.0,))[1][0])
    return np.array([run(seed) for seed in seeds])


@functools.cache
def strong_adam(task):
    results = Scores(storage.ROOT / "benchmarks" / "results" / "quality.jsonl")
    return results.finals(task, "strong Adam")


class Normalised(nn.Module):
    @nn.compact
    def __call__(self, x, training):
        for _ in range(2):
            x = nn.relu(nn.BatchNorm(not training)(nn.Dense(64)(x)))
        return nn.Dense(10)(x)


@each(PRESETS)
def test_flax_batch_norm_with_running_statistics(name):
    x, y = map(jnp.asarray, load_digits(return_X_y=True))
    order, model, opt = (
        np.random.default_rng(0).permutation(len(y)),
        Normalised(),
        OPTIMIZERS[name](3000),
    )
    x, y = x[order] / 16, y[order]

    def loss(params, statistics, rows):
        logits, changed = model.apply(
            {"params": params} | statistics, x[rows], True, mutable="batch_stats"
        )
        return optax.softmax_cross_entropy_with_integer_labels(logits, y[rows]).mean(), changed

    def advance(carry, rows):
        params, state, statistics = carry
        gradients, statistics = jax.grad(loss, has_aux=True)(params, statistics, rows)
        return (*step(opt, params, state, gradients), statistics), None

    statistics = model.init(jax.random.key(0), x, False)
    params, batches = (
        statistics.pop("params"),
        jax.random.randint(jax.random.key(1), (3000, 32), 400, len(y)),
    )
    (params, state, statistics), _ = jax.lax.scan(
        advance, (params, opt.init(params), statistics), batches
    )
    logits = model.apply(
        {"params": optax_kt.eval_params(state, params)} | statistics, x[:400], False
    )
    assert jnp.mean(logits.argmax(1) == y[:400]) >= 0.97


@each(PRESETS)
def test_numpyro_on_raw_features(name):
    task = TASKS["svi-breast_cancer-raw"]
    worst = scores(task.problem, task.steps, name, range(4)).max()
    assert worst <= (140 if name.startswith("auto") else 170)


@each(PRESETS)
def test_ppo_with_one_optimizer_for_actor_and_critic(name):
    task, adam = TASKS["ppo"], 1 / strong_adam("ppo")
    least = adam.mean() - adam.std(ddof=1) if name == "auto-horizon" else 0.9 * adam.mean()
    assert np.mean(1 / scores(task.problem, task.steps, name, range(3))) >= least


@each(PRESETS)
def test_optimistix_does_not_stop_before_the_minimum(name):
    target = jnp.array([103.0, 95.0, 100.5])
    solver = optimistix.OptaxMinimiser(OPTIMIZERS[name](2000), rtol=1e-6, atol=1e-6)
    solution = optimistix.minimise(
        lambda x, _: jnp.sum((x - target) ** 2), solver, jnp.full(3, 100.0), max_steps=2000
    )
    np.testing.assert_allclose(solution.value, target, atol=0.01)


@functools.cache
def minilm_accuracy(name):
    problem = finetuning.classifier("head-first", score="error")
    if name in OPTIMIZERS:
        return 1 - scores(problem, 100, name, [0]).item()
    adam = two_rates(METHODS["adam-linear"].factory)((1e-4, 1e-2), 100)
    return 1 - jax.jit(lambda: fit(problem, adam, 100, 0, checkpoints=(1.0,))[1][0])().item()


@pytest.mark.slow
@each(PRESETS)
def test_a_pretrained_encoder_survives_its_thaw(name):
    share = 1 if name == "auto-horizon" else 0.9
    assert minilm_accuracy(name) >= share * minilm_accuracy("adam")
