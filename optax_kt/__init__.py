"""Learning-rate-free optimizers for JAX, built on coin betting."""

from optax_kt import theory
from optax_kt._betting._kt import KTState, kt
from optax_kt._inspection import diagnostics, eval_params
from optax_kt._presets._bet_step_size import bet_step_size
from optax_kt._presets._layout import describe
from optax_kt._presets._presets import auto, kronecker_direction, kt_adam
from optax_kt._upgrade._upgrade import upgrade
from optax_kt._wrappers._averaged import averaged
from optax_kt._wrappers._constrained import constrained
from optax_kt._wrappers._experts import experts
from optax_kt._wrappers._tracking._tracking import tracking

__all__ = [
    "KTState",
    "auto",
    "averaged",
    "bet_step_size",
    "constrained",
    "describe",
    "diagnostics",
    "eval_params",
    "experts",
    "kronecker_direction",
    "kt",
    "kt_adam",
    "theory",
    "tracking",
    "upgrade",
]
