"""What a task is. Lower scores are better on all of them."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, Literal, NamedTuple, get_args

import jax
import optax

Params = dict[str, Any]
Kind = Literal[
    "network",
    "normalisation",
    "language",
    "fine-tuning",
    "reinforcement",
    "differential",
    "variational",
    "fit",
    "convex",
]
Split = Literal["held-out", "dev"]

KINDS: tuple[Kind, ...] = get_args(Kind)
SPLITS: tuple[Split, ...] = get_args(Split)
NETWORKS: tuple[Kind, ...] = ("network", "normalisation", "language")


class Problem(NamedTuple):
    """A loss to descend, as pure functions that close over their data."""

    init: Callable[[jax.Array], Params]
    loss: Callable[[Params, jax.Array], jax.Array]  # On the batch that the key draws.
    evaluate: Callable[[Params], jax.Array]


class Carry(NamedTuple):
    """All that changes in training."""

    state: optax.OptState
    params: Params
    rest: Any = None  # Running statistics, environments and the like.


class Run(NamedTuple):
    """One run of a `Loop`."""

    start: Carry
    advance: Callable[[Carry, jax.Array, jax.Array], Carry]  # Takes the round's index and key.
    evaluate: Callable[[Params, Any], jax.Array]  # Takes the weights to score and `Carry.rest`.


class Loop(NamedTuple):
    """A problem that has state besides its weights, or that calls the optimizer itself."""

    begin: Callable[[optax.GradientTransformationExtraArgs, jax.Array], Run]
    stride: int = 1  # Optimizer steps in one round of `Run.advance`.
    replicas: int = 1  # Runs under one `vmap`. Their score is the harmonic mean.


@dataclasses.dataclass(frozen=True, eq=False)
class Task:
    """A problem and its budget of optimizer steps. The data are loaded on first use."""

    name: str
    kind: Kind
    split: Split
    steps: int
    build: Callable[[], Problem | Loop] = dataclasses.field(repr=False)
    seeds: tuple[int, ...] = (0, 1, 2)
    costly: bool = False  # If so, rates are searched on the first seed alone.
    matrices: bool = True  # Whether Muon applies.
    rates: tuple[float, ...] = (1e-2,)  # Where the search starts. Two are for body and head.
    settings: dict[str, float] = dataclasses.field(default_factory=dict)  # For every optimizer.

    @functools.cached_property
    def problem(self) -> Problem | Loop:
        # The first use may be under jit, whose tracers must not end up in the cached data.
        with jax.core.eval_context():
            return self.build()
