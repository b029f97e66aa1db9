"""Online conformal prediction: an interval that holds 90% of tomorrow's returns, calm or storm.

The interval is plus or minus a radius, and the radius minimises the pinball loss. Its gradient
only says whether the day was covered, so gradient descent needs a rate in the data's own units.

Data: the daily returns of ten S&P 500 stocks from 2013 to 2018, as shipped in river.
"""

from pathlib import Path

import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np
import optax
from river.datasets import SP500Stocks

import optax_kt

COVERAGE = 0.9
WINDOW = 100


def pinball(radius: jax.Array, error: jax.Array) -> jax.Array:
    return jnp.maximum(COVERAGE * (error - radius), (COVERAGE - 1) * (error - radius))


def daily_radii(optimizer: optax.GradientTransformation, errors: np.ndarray) -> np.ndarray:
    """Each day's radius, chosen before that day's error is seen."""

    def day(carry: tuple, error: jax.Array) -> tuple[tuple, jax.Array]:
        radius, state = carry
        update, state = optimizer.update(jax.grad(pinball)(radius, error), state, radius)
        return (optax.apply_updates(radius, update), state), radius

    start = jnp.zeros(())
    return np.array(jax.lax.scan(day, (start, optimizer.init(start)), errors)[1])


def main() -> dict[str, tuple[float, float, float]]:
    returns = np.array([portfolio for _, portfolio in SP500Stocks()])
    errors = np.abs(returns)  # The forecast is a return of 0.
    optimizers = {"tracking(kt())": optax_kt.tracking(optax_kt.kt()), "kt()": optax_kt.kt()}
    optimizers |= {f"descent at {rate}": optax.sgd(rate) for rate in (0.002, 0.02, 0.2, 2.0)}

    figure, (top, bottom) = plt.subplots(2, figsize=(11, 7), sharex=True, layout="constrained")
    top.plot(errors, ".", color="silver", markersize=3)
    results = {}
    for name, optimizer in optimizers.items():
        radii = daily_radii(optimizer, errors)
        covered = errors <= radii
        recent = np.convolve(covered, np.ones(WINDOW) / WINDOW, "valid")
        results[name] = covered.mean(), recent.min(), float(pinball(radii, errors).mean())
        summary = "covers {:.1%}, and {:.0%} at worst; pinball loss {:.4f}".format(*results[name])
        print(f"{name:<17} {summary}")
        style = {"linewidth": 2, "zorder": 3} if "tracking" in name else {"linewidth": 0.8}
        style |= {"alpha": 0.3} if name == "descent at 2.0" else {}
        top.plot(radii, label=name, **style)
        bottom.plot(np.arange(WINDOW, len(errors) + 1), recent, **style)

    top.set(title="The size of each day's return, and the radius", ylabel="%", ylim=(0, 4))
    bottom.axhline(COVERAGE, color="black", linestyle=":")
    bottom.set(title=f"Coverage of the last {WINDOW} days", xlabel="day", ylim=(0.6, 1))
    figure.legend(loc="outside right center")
    Path("output").mkdir(exist_ok=True)
    figure.savefig("output/prediction_intervals.png", dpi=120)
    plt.close(figure)
    return results


if __name__ == "__main__":
    main()
