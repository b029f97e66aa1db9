"""The presets' warm-up and decay. The horizon may be traced, as under `inject_hyperparams`."""

import jax
import jax.numpy as jnp
import optax
from jax.typing import ArrayLike

_WARM_UP_SHARE = 0.2
_DECAY_SHARE = 0.7
_WARM_UP_WITHOUT_HORIZON = 100


def _as_float(value: ArrayLike) -> jax.Array:
    return jnp.asarray(value).astype(jnp.float32)


def warm_up(total_steps: ArrayLike | None) -> optax.Schedule:
    """Rises linearly to 1. The bet lags the rise, which offsets its leaning to small steps."""
    steps = (
        _WARM_UP_WITHOUT_HORIZON if total_steps is None else _WARM_UP_SHARE * _as_float(total_steps)
    )
    return lambda count: jnp.minimum(_as_float(count) + 1, steps + 1) / (steps + 1)


def decay(total_steps: ArrayLike) -> optax.Schedule:
    """Holds at 1, falls linearly to 0 at `total_steps`, and stays there."""
    total = _as_float(total_steps)
    return lambda count: jnp.clip((total - _as_float(count)) / (_DECAY_SHARE * total), 0, 1)


def max_step_size(weight_decay: ArrayLike) -> jax.Array:
    """Weight decay may take at most a tenth of a weight in one step; more would oscillate."""
    return 0.1 / jnp.maximum(_as_float(weight_decay), 1e-30)
