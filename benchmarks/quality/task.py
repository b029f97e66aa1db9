"""What a task is. Lower scores are better on all of them."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Literal, get_args

import jax

from tests.problems.loops import Loop, Problem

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
