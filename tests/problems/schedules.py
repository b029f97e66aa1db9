"""The baselines' two schedules. The peak may be traced."""

import jax
import jax.numpy as jnp
import optax


def warmup_cosine(peak: float | jax.Array, steps: int) -> optax.Schedule:
    """A linear warm-up over 5% of the steps, then a cosine to zero."""
    shape = optax.warmup_cosine_decay_schedule(0.0, 1.0, max(steps // 20, 1), steps)
    return lambda count: peak * shape(count)


def warmup_linear(peak: float | jax.Array, steps: int) -> optax.Schedule:
    """A linear warm-up over 10% of the steps, a plateau, and a linear decay over the last 70%."""

    def schedule(count: jax.Array) -> jax.Array:
        ramps = jnp.minimum((count + 1) / (0.1 * steps), (steps - count) / (0.7 * steps))
        return peak * jnp.clip(ramps, 0, 1)

    return schedule
