"""Blends four simulated forecasters whose quality changes, with and without `tracking`.

The forecasters take turns at being the best, and one of them breaks down for a while. `experts`
turns ever more slowly. `tracking(experts())` keeps up.
"""

from pathlib import Path

import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np
import optax

import optax_kt

DAYS, FORECASTERS = 6000, 4


def noise_levels() -> np.ndarray:
    day = np.arange(DAYS)[:, None]
    levels = np.where(day // 750 % FORECASTERS == np.arange(FORECASTERS), 0.3, 1.0)
    levels[3400:4200, 0] = 3.0
    return levels


def blend_weights(optimizer: optax.GradientTransformation, misses: np.ndarray) -> np.ndarray:
    """Each day's weights, learned from the squared errors of the blend on the days before."""

    def learn(carry: tuple, miss: jax.Array) -> tuple[tuple, jax.Array]:
        weights, state = carry
        update, state = optimizer.update(2 * (weights @ miss) * miss, state, weights)
        return (optax.apply_updates(weights, update), state), weights

    equal = jnp.full(FORECASTERS, 1 / FORECASTERS)
    return np.array(jax.lax.scan(learn, (equal, optimizer.init(equal)), misses)[1])


def main() -> dict[str, float]:
    levels = noise_levels()
    misses = np.random.default_rng(0).normal(scale=levels)
    blends = {
        "the best blend, knowing the noise": levels**-2 / np.sum(levels**-2, 1, keepdims=True),
        "experts()": blend_weights(optax_kt.experts(), misses),
        "tracking(experts())": blend_weights(optax_kt.tracking(optax_kt.experts()), misses),
    }

    figure, panels = plt.subplots(len(blends), figsize=(10, 7), sharex=True, layout="constrained")
    errors = {"plain mean": float(np.mean(misses.mean(1) ** 2))}
    for axes, (name, weights) in zip(panels, blends.items(), strict=True):
        errors[name] = float(np.mean(np.sum(weights * misses, 1) ** 2))
        axes.stackplot(range(DAYS), weights.T)
        axes.set(title=f"{name}: mean squared error {errors[name]:.3f}", ylabel="weights")
        axes.margins(0)
    panels[-1].set(xlabel="day")
    Path("output").mkdir(exist_ok=True)
    figure.savefig("output/changing_forecasters.png", dpi=100)
    plt.close(figure)
    for name, error in errors.items():
        print(f"{name:<34} mean squared error {error:.3f}")
    return errors


if __name__ == "__main__":
    main()
