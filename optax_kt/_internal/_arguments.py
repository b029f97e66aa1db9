"""Checks on the arguments of optimizers. Traced values are let through."""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np
import optax


def is_traced(*values: Any) -> bool:
    return any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(values))


def check_scalar(
    name: str, value: Any, is_valid: Callable[[float], bool], expected: str, remedy: str
) -> None:
    """Raises unless `value` is one real number that `is_valid` accepts."""
    if is_traced(value):
        return
    number = np.asarray(value)
    is_real = jax.dtypes.issubdtype(number.dtype, np.floating) or number.dtype.kind in "iu"
    if not (is_real and number.ndim == 0 and is_valid(float(number))):
        raise ValueError(f"`{name}` must be {expected}, but got {value!r}. {remedy}")


def check_positive(name: str, value: Any, remedy: str) -> None:
    """Raises unless `value` is a positive number within the range of JAX's widest float."""
    info = np.finfo(jax.dtypes.canonicalize_dtype(float))
    low, high = float(info.tiny), float(info.max) / 8
    expected = f"a positive, finite number ({low:.0e} to {high:.0e})"
    check_scalar(name, value, lambda number: low <= number <= high, expected, remedy)


def as_optimizer(name: str, value: Any) -> optax.GradientTransformationExtraArgs:
    """The optimizer that a wrapper was given, made to accept extra arguments."""
    if not (hasattr(value, "init") and hasattr(value, "update")):
        raise TypeError(
            f"`{name}` must be an optax transformation, but got {value!r}. "
            "Call the factory first, as in `optax_kt.kt()` or `optax.adam(1.0)`."
        )
    return optax.with_extra_args_support(value)


def require_params(params: Any, needed_by: str) -> None:
    if params is None:
        raise ValueError(
            f"{needed_by} needs `params`. Pass them: `opt.update(grads, state, params)`."
        )
