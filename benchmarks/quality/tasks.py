"""Every task by name.

Convex tasks are split by data set: none occurs in both halves. The others are split by model,
objective or algorithm. MNIST is the only image collection at hand that is large enough, so
held-out networks share it with dev networks; `finetune-text` is pretrained on the dev
transformer's text; and all reinforcement learning is on CartPole.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax

from benchmarks.quality import convex, dqn, fits, networks, pinns
from benchmarks.quality.task import Split, Task
from tests.problems import fortunes, ppo
from tests.problems.loops import Loop, Problem

# Their host libraries take seconds to import.
lazy from benchmarks.quality import normalisation, odes, variational
lazy from tests.problems import finetuning

Build = Callable[[], Problem | Loop]


def _convex(
    split: Split, dataset: str, loss: convex.Loss, features: convex.Features, batch: int
) -> Task:
    build = partial(convex.linear_model, dataset, loss, features, batch)
    steps = 4000 if batch == 1 else 2000
    return Task(f"{dataset}-{loss}-{features}-b{batch}", "convex", split, steps, build)


def _language(name: str, split: Split, build: Build) -> Task:
    decay = {"weight_decay": 0.1}
    return Task(name, "language", split, 250, build, seeds=(0, 1), costly=True, settings=decay)


def _minilm(name: str, split: Split, body_rate: float, *args: Any) -> Task:
    options = {"seeds": (0, 1), "costly": True, "matrices": False, "rates": (body_rate, 1e-2)}
    return Task(name, "fine-tuning", split, 100, lambda: finetuning.classifier(*args), **options)


def _variational(split: Split, dataset: str, features: convex.Features) -> Task:
    def build() -> Problem | Loop:
        return getattr(variational, dataset)(features == "std")

    return Task(f"svi-{dataset}-{features}", "variational", split, 5000, build, matrices=False)


def _fit(name: str, split: Split, steps: int, build: Build) -> Task:
    return Task(name, "fit", split, steps, build, matrices=False)


_LONG_POLE = partial(ppo.ppo, 24, jax.nn.relu, carts=16, horizon=32, half_length=1.0)
_SHORT_POLE = partial(ppo.ppo, 28, jax.nn.silu, carts=8, horizon=64, half_length=0.25)

TASKS = {
    task.name: task
    for task in [
        Task("tabular-mlp", "network", "dev", 1000, networks.tabular_mlp),
        Task("autoencoder", "network", "dev", 1000, networks.autoencoder),
        Task(
            "source-transformer", "network", "dev", 1500, networks.source_transformer, costly=True
        ),
        Task("finetune-digits", "network", "dev", 600, networks.finetune_digits),
        Task("cnn", "network", "dev", 1000, networks.cnn),
        Task("residual-cnn", "network", "held-out", 1000, networks.residual_cnn),
        Task(
            "prose-transformer",
            "network",
            "held-out",
            1500,
            networks.prose_transformer,
            costly=True,
        ),
        Task("factorisation", "network", "held-out", 1500, networks.factorisation),
        Task("finetune-text", "network", "held-out", 1000, networks.finetune_text),
        Task("batchnorm-digits", "normalisation", "dev", 3000, lambda: normalisation.digits()),
        Task("batchnorm-mnist", "normalisation", "held-out", 1500, lambda: normalisation.mnist()),
        _language("source-lm", "dev", networks.source_language_model),
        _language("prose-lm", "held-out", networks.prose_language_model),
        _minilm("minilm2-head-first", "dev", 1e-4, "head-first", fortunes.DEV, 2),
        _minilm("minilm-head-first", "held-out", 1e-4, "head-first"),
        _minilm("minilm-lora", "held-out", 3e-3, "lora"),
        _minilm("minilm-full", "held-out", 1e-4, "full"),
        Task("ppo", "reinforcement", "dev", 1600, ppo.ppo),
        Task("ppo-long-pole", "reinforcement", "dev", 1600, _LONG_POLE),
        Task("ppo-short-pole", "reinforcement", "held-out", 1600, _SHORT_POLE),
        Task("dqn", "reinforcement", "dev", 3000, dqn.dqn),
        Task("dqn-long-pole", "reinforcement", "held-out", 3000, partial(dqn.dqn, (64, 32), 1.0)),
        Task("burgers-pinn", "differential", "dev", 3000, pinns.burgers),
        Task("neural-ode", "differential", "dev", 500, lambda: odes.neural_ode()),
        Task("helmholtz-pinn", "differential", "held-out", 2000, pinns.helmholtz),
        Task("sir", "differential", "dev", 500, lambda: odes.sir(), matrices=False),
        Task(
            "predator-prey",
            "differential",
            "held-out",
            300,
            lambda: odes.predator_prey(),
            matrices=False,
        ),
        _variational("dev", "breast_cancer", "raw"),
        _variational("dev", "breast_cancer", "std"),
        _variational("dev", "wine", "raw"),
        _variational("dev", "wine", "std"),
        _variational("held-out", "ccard", "raw"),
        _variational("held-out", "ccard", "std"),
        _fit("gaussian-process", "dev", 100, fits.gaussian_process),
        _fit("gamma-regression", "dev", 50, fits.gamma_regression),
        _fit("mixture", "held-out", 200, fits.mixture),
        _fit("co2-curve", "dev", 50, fits.carbon_dioxide),
        _fit("price-curve", "held-out", 60, fits.price_curve),
        _convex("dev", "breast_cancer", "logistic", "raw", 16),
        _convex("dev", "breast_cancer", "logistic", "std", 1),
        _convex("dev", "segment", "softmax", "raw", 1),
        _convex("dev", "segment", "softmax", "std", 16),
        _convex("dev", "mnist", "softmax", "raw", 16),
        _convex("dev", "diabetes", "squares", "raw", 16),
        _convex("dev", "diabetes", "squares", "std", 1),
        _convex("dev", "diabetes", "absolute", "raw", 1),
        _convex("dev", "diabetes", "absolute", "std", 16),
        _convex("dev", "shuttle", "logistic", "raw", 16),
        _convex("dev", "shuttle", "logistic", "std", 1),
        _convex("held-out", "fair", "logistic", "raw", 16),
        _convex("held-out", "fair", "logistic", "std", 1),
        _convex("held-out", "phishing", "logistic", "raw", 1),
        _convex("held-out", "wine", "softmax", "raw", 16),
        _convex("held-out", "digits", "softmax", "raw", 16),
        _convex("held-out", "digits", "softmax", "std", 1),
        _convex("held-out", "randhie", "squares", "raw", 1),
        _convex("held-out", "randhie", "squares", "std", 16),
        _convex("held-out", "randhie", "absolute", "raw", 16),
        _convex("held-out", "randhie", "absolute", "std", 1),
    ]
}
