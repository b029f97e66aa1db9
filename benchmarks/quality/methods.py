"""The optimizers under test, each as a factory `(rate, steps, **task.settings) -> optimizer`.

Adam and Muon have two recipes each, and a task's baseline is the better one:

- cosine: optax's defaults, a 5% warm-up and a cosine to zero;
- linear: a 10% warm-up and a linear decay over the last 70%; Adam also gets Nesterov momentum and
  `b2=0.99`.

The cosine also goes to `direction` and to the peers whose docs advise a schedule. Schedule-free
AdamW gets the warm-up only. There is no weight decay unless a task sets it, and then on every leaf.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Literal

import jax
import optax
from optax import contrib

import optax_kt
from benchmarks.quality.task import NETWORKS, Task
from benchmarks.quality.training import Factory
from tests.problems.loops import Params, Weights, last_iterate
from tests.problems.schedules import warmup_cosine, warmup_linear

Group = Literal["adam", "muon", "peer", "ours", "ablation"]
Optimizer = optax.GradientTransformation
Scalar = jax.Array | float

ADAM = "strong Adam"
MUON = "tuned Muon"
RECIPES = {ADAM: ("adam-linear", "adam-cosine"), MUON: ("muon-linear", "muon-cosine")}
PRESETS = ("auto(T)", "auto()", "kt_adam(T)", "kt_adam()")


@dataclasses.dataclass(frozen=True)
class Method:
    """An optimizer, and how to run and score it."""

    group: Group
    factory: Factory
    weights: Weights = last_iterate
    tuned: bool = False
    budget: float = 1.0  # The fraction of a task's steps that it gets.
    applies: Callable[[Task], bool] = lambda task: True

    def steps(self, task: Task) -> int:
        return round(self.budget * task.steps)


def nonzero_start(steps: int) -> optax.Schedule:
    """The cosine one step ahead: Prodigy divides 0 by 0 at a rate of zero."""
    schedule = warmup_cosine(1.0, steps)
    return lambda count: schedule(count + 1)


@functools.cache  # The same factory each time, so that its program is compiled once.
def two_rates(factory: Factory) -> Factory:
    """A factory that takes a pair of rates, for `params["body"]` and `params["head"]`."""

    def partitioned(rates: tuple[Scalar, Scalar], steps: int, **settings: float) -> Optimizer:
        body, head = (factory(rate, steps, **settings) for rate in rates)
        return optax.partition({"body": body, "head": head}, {"body": "body", "head": "head"})

    return partitioned


def _adam_cosine(rate: Scalar, steps: int, weight_decay: float = 0.0) -> Optimizer:
    return optax.adamw(warmup_cosine(rate, steps), weight_decay=weight_decay)


def _adam_linear(rate: Scalar, steps: int, weight_decay: float = 0.0) -> Optimizer:
    schedule = warmup_linear(rate, steps)
    return optax.adamw(schedule, b2=0.99, weight_decay=weight_decay, nesterov=True)


def _direction(rate: Scalar, steps: int, weight_decay: float = 0.0) -> Optimizer:
    return optax.chain(
        optax_kt.kronecker_direction(),
        optax.add_decayed_weights(-weight_decay),  # The direction already points downhill.
        optax.scale_by_schedule(warmup_cosine(rate, steps)),
    )


def muon_axes(params: Params) -> Params:
    """View each kernel as inputs by outputs. As Muon's authors advise, Adam gets the embeddings."""

    def axes(path: jax.tree_util.KeyPath, leaf: jax.Array) -> contrib.MuonDimensionNumbers | None:
        names = jax.tree_util.keystr(path, simple=True, separator="/").split("/")
        if names[-1] != "kernel":
            return None
        own = tuple(range("stack" in names, leaf.ndim))  # Stacked layers stay separate matrices.
        inputs = 1 if {"query", "key", "value"} & set(names) else len(own) - 1
        return contrib.MuonDimensionNumbers(own[:inputs], own[inputs:])

    return jax.tree.map_with_path(axes, params)


def _muon(schedule: Callable[[Scalar, int], optax.Schedule]) -> Method:
    def factory(rate: Scalar, steps: int, weight_decay: float = 0.0) -> Optimizer:
        return contrib.muon(
            schedule(rate, steps),
            weight_decay=weight_decay,
            adam_weight_decay=weight_decay,
            muon_weight_dimension_numbers=muon_axes,
            consistent_rms=0.2,  # As recommended; one rate then serves Muon's leaves and Adam's.
        )

    return Method("muon", factory, tuned=True, applies=lambda task: task.matrices)


def _peer(factory: Factory, weights: Weights = last_iterate, tuned: bool = False) -> Method:
    skipped = ("language", "fine-tuning")  # Too costly for what they would add.
    return Method("peer", factory, weights, tuned, applies=lambda task: task.kind not in skipped)


def _schedule_free_params(state: optax.OptState, params: Params) -> Params:
    # A task may have chained a clip in front.
    own = state if isinstance(state, contrib.ScheduleFreeState) else state[-1]
    return contrib.schedule_free_eval_params(own, params)


def _eval_params(state: optax.OptState, params: Params) -> Params:
    return optax_kt.eval_params(state, params)


def _kt(factory: Factory) -> Method:
    return Method(
        "ours", factory, _eval_params, applies=lambda task: task.kind in ("convex", "network")
    )


def _preset(factory: Factory) -> Method:
    return Method("ours", factory, _eval_params)


def _auto(_: Scalar, steps: int, **settings: float) -> Optimizer:
    return optax_kt.auto(total_steps=steps, **settings)


METHODS = {
    "adam-linear": Method("adam", _adam_linear, tuned=True),
    "adam-cosine": Method("adam", _adam_cosine, tuned=True),
    "muon-linear": _muon(warmup_linear),
    "muon-cosine": _muon(warmup_cosine),
    "auto(T)": _preset(_auto),
    "auto(T/2)": Method(
        "ours", _auto, _eval_params, budget=0.5, applies=lambda task: task.kind in NETWORKS
    ),
    "auto()": _preset(lambda _, steps, **kw: optax_kt.auto(**kw)),
    "kt_adam(T)": _preset(lambda _, steps, **kw: optax_kt.kt_adam(total_steps=steps, **kw)),
    "kt_adam()": _preset(lambda _, steps, **kw: optax_kt.kt_adam(**kw)),
    "kt()": _kt(lambda _, steps: optax_kt.kt()),
    "averaged(kt())": _kt(lambda _, steps: optax_kt.averaged(optax_kt.kt())),
    "direction": Method(
        "ablation", _direction, tuned=True, applies=lambda task: task.kind != "fine-tuning"
    ),
    "prodigy": _peer(lambda _, steps: contrib.prodigy(nonzero_start(steps))),
    "mechanize(adam)": _peer(lambda _, steps: contrib.mechanize(_adam_cosine(1.0, steps))),
    "cocob": _peer(lambda _, steps: contrib.cocob()),
    "schedule_free_adamw": _peer(
        lambda rate, steps: contrib.schedule_free_adamw(rate, warmup_steps=max(steps // 20, 1)),
        _schedule_free_params,
        tuned=True,
    ),
}
