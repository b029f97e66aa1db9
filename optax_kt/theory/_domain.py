"""Argument handling: one dtype, one shape, and an error or NaN outside the domain."""

import functools
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np


class Rule(NamedTuple):
    """A condition on named arguments, written with operators so that NumPy and JAX both run it."""

    names: tuple[str, ...]
    holds: Callable[..., Any]
    requirement: str


def _finite(name: str) -> Rule:
    return Rule((name,), lambda x: abs(x) < np.inf, "finite")


def _non_negative(name: str) -> Rule:
    return Rule((name,), lambda x: (x >= 0) & (x < np.inf), "finite and non-negative")


def _positive(name: str) -> Rule:
    return Rule((name,), lambda x: (x > 0) & (x < np.inf), "finite and positive")


# An argument has the same name and the same domain in every function.
_RULES = (
    *map(_finite, ("comparator", "coin_sum", "y")),
    *map(_non_negative, ("num_steps", "square_sum", "shift", "kl")),
    *map(_positive, ("initial_wealth", "caution", "learning_rate", "accuracy", "alpha", "beta")),
    Rule(("square_weight",), lambda x: (x >= 1) & (x < np.inf), "finite and at least 1"),
    Rule(("first_release",), lambda x: (x > 0) & (x <= 1), "in (0, 1]"),
    Rule(("caution", "square_weight"), lambda d, k: d > k - 1, "above square_weight - 1"),
    Rule(("x",), lambda x: x >= 0, "non-negative"),
    Rule(("limit",), lambda x: x >= 0, "non-negative"),
    Rule(("coins",), lambda x: abs(x) <= 1, "in [-1, 1]; divide gradients by their bound"),
)
AT_LEAST_ONE_STEP = Rule(("num_steps",), lambda t: t >= 1, "at least 1")
WHOLE_STEPS = Rule(("num_steps",), lambda t: t == t.round(), "a whole number")
REACHABLE_SUM = Rule(
    ("coin_sum", "num_steps"), lambda s, t: abs(s) <= t, "at most num_steps in absolute value"
)


def choose[T](forms: Mapping[str, T], form: str) -> T:
    """Looks up the `form` argument of a function that has several."""
    if form not in forms:
        raise ValueError(f"form must be one of {', '.join(map(repr, forms))}; got {form!r}.")
    return forms[form]


def evaluate[T](
    kernel: Callable[..., T],
    *rules: Rule,
    function: Callable[..., Any] | None = None,
    **arguments: Any,
) -> T:
    """Checks the concrete arguments, then calls `kernel` under jit.

    The kernel gets `function`, if there is one, and then the arguments in order, broadcast to one
    shape and cast to one float dtype. Only `coins` keeps an axis of its own, the last.
    """
    arrays = _as_floats(arguments)
    if "coins" in arrays and arrays["coins"].ndim == 0:
        raise ValueError("coins must have an axis of rounds; got a scalar.")
    for rule in _applicable(rules, arrays):
        values = [arrays[name] for name in rule.names]
        if not any(isinstance(value, jax.core.Tracer) for value in values):
            _enforce(rule, [np.asarray(value) for value in values])
    return _guarded(kernel, function, rules, tuple(arrays), *arrays.values())


def _as_floats(arguments: Mapping[str, Any]) -> dict[str, Any]:
    """Casts to the widest float among the arrays, float32 at least. Python numbers follow."""
    arrays: dict[str, Any] = {}
    widths = []
    for name, value in arguments.items():
        if isinstance(value, int):  # NumPy would store a huge one as an object.
            value = float(value)
        array = arrays[name] = value if isinstance(value, jax.Array) else np.asarray(value)
        if array.dtype.kind not in "biufV":  # bfloat16 is of kind V.
            raise TypeError(f"{name} must be real numbers; got dtype {array.dtype}.")
        typed = hasattr(value, "dtype") and not getattr(value, "weak_type", False)
        if typed and array.dtype.kind in "fV":
            widths.append(array.dtype.itemsize)
    dtype = jax.dtypes.canonicalize_dtype(np.float64 if max(widths, default=8) > 4 else np.float32)
    with np.errstate(over="ignore"):  # The rules report a value that the dtype cannot hold.
        return {name: x if x.dtype == dtype else x.astype(dtype) for name, x in arrays.items()}


def _applicable(rules: tuple[Rule, ...], arrays: Mapping[str, Any]) -> Iterator[Rule]:
    yield from (rule for rule in _RULES if rule.names[0] in arrays)
    yield from rules


def _enforce(rule: Rule, values: list[np.ndarray]) -> None:
    valid = rule.holds(*values)
    if not valid.all():
        first = np.unravel_index(valid.argmin(), valid.shape)
        found = ", ".join(
            f"{name} = {np.broadcast_to(value, valid.shape)[first]!s}"
            for name, value in zip(rule.names, values, strict=True)
        )
        raise ValueError(f"{rule.names[0]} must be {rule.requirement}; got {found}.")


@functools.partial(jax.jit, static_argnums=(0, 1, 2, 3))
def _guarded(
    kernel: Callable[..., Any],
    function: Callable[..., Any] | None,
    rules: tuple[Rule, ...],
    names: tuple[str, ...],
    *values: jax.Array,
) -> Any:
    arrays = dict(zip(names, values, strict=True))
    shape = jnp.broadcast_shapes(
        *(x.shape[:-1] if name == "coins" else x.shape for name, x in arrays.items())
    )
    arrays = {
        name: jnp.broadcast_to(x, (*shape, x.shape[-1]) if name == "coins" else shape)
        for name, x in arrays.items()
    }
    valid = jnp.ones(shape, bool)
    for rule in _applicable(rules, arrays):
        holds = rule.holds(*(arrays[name] for name in rule.names))
        valid &= holds.all(axis=tuple(range(valid.ndim, holds.ndim)))

    def poison(result: jax.Array) -> jax.Array:
        # A product, not a select, so that gradients are NaN too.
        factor = jnp.where(valid, 1.0, jnp.nan).astype(result.dtype)
        return result * jnp.expand_dims(factor, range(valid.ndim, result.ndim))

    kernel = kernel if function is None else functools.partial(kernel, function)
    return jax.tree.map(poison, kernel(*arrays.values()))
