"""Trains an autoencoder once with no learning rate, and with Adam at each of seven rates.

Data: Alpaydin and Kaynak's 8x8 handwritten digits (UCI), as shipped in scikit-learn.
"""

from itertools import pairwise
from pathlib import Path

import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np
import optax
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split
from tqdm import tqdm

import optax_kt

WIDTHS = (64, 48, 12, 48, 64)
BATCH = 64
ADAM_RATES = (1e-4, 3e-4, 1e-3, 3e-3, 0.01, 0.03, 0.1)

Params = list[dict[str, jax.Array]]


def initial_params() -> Params:
    rng = np.random.default_rng(0)
    return [
        {"kernel": jnp.array(rng.normal(size=(m, n)) / m**0.5), "bias": jnp.zeros(n)}
        for m, n in pairwise(WIDTHS)
    ]


def loss(params: Params, images: jax.Array) -> jax.Array:
    """The squared error of an image after it has been squeezed through the narrowest layer."""
    x = images
    for layer in params[:-1]:
        x = jnp.tanh(x @ layer["kernel"] + layer["bias"])
    rebuilt = x @ params[-1]["kernel"] + params[-1]["bias"]
    return jnp.sum((rebuilt - images) ** 2, axis=1).mean()


def train(optimizer: optax.GradientTransformation, images: jax.Array, steps: int) -> Params:
    def step(carry: tuple, rows: jax.Array) -> tuple[tuple, None]:
        params, state = carry
        updates, state = optimizer.update(jax.grad(loss)(params, images[rows]), state, params)
        return (optax.apply_updates(params, updates), state), None

    params = initial_params()
    batches = np.random.default_rng(0).integers(len(images), size=(steps, BATCH))
    (params, state), _ = jax.lax.scan(step, (params, optimizer.init(params)), batches)
    return optax_kt.eval_params(state, params)


def plot(auto_loss: float, adam_losses: dict[float, float]) -> None:
    figure, axes = plt.subplots(figsize=(6.5, 4), layout="constrained")
    axes.loglog(*zip(*adam_losses.items(), strict=True), "o-", label="Adam, one run at each rate")
    axes.axhline(auto_loss, color="C1", linewidth=2.5, label="optax_kt.auto, one run and no rate")
    axes.yaxis.set_major_formatter("{x:g}")
    axes.yaxis.set_minor_formatter("{x:g}")
    axes.set(
        title="An autoencoder for handwritten digits",
        xlabel="Adam's peak learning rate (with warm-up and cosine decay)",
        ylabel="final held-out loss (lower is better)",
    )
    axes.legend(loc="upper center")
    Path("output").mkdir(exist_ok=True)
    figure.savefig("output/quickstart.png", dpi=150)
    plt.close(figure)


def main(steps: int = 1000) -> tuple[float, dict[float, float]]:
    images, held_out = map(jnp.array, train_test_split(load_digits().data / 16, random_state=0))

    def final_loss(optimizer: optax.GradientTransformation) -> jax.Array:
        return loss(train(optimizer, images, steps), held_out)

    @jax.jit
    def adam_loss(rate: float) -> jax.Array:
        shape = optax.warmup_cosine_decay_schedule(0.0, 1.0, steps // 10, steps)
        return final_loss(optax.adam(lambda count: rate * shape(count)))

    print("Training with optax_kt.auto")
    auto_loss = float(final_loss(optax_kt.auto(total_steps=steps)))
    adam_losses = {rate: float(adam_loss(rate)) for rate in tqdm(ADAM_RATES, desc="Tuning Adam")}

    print(f"\nHeld-out loss after {steps} steps\n{'auto':<12} {auto_loss:6.3f}")
    for rate, value in adam_losses.items():
        print(f"Adam {rate:<7g} {value:6.3f}")
    plot(auto_loss, adam_losses)
    print("Saved output/quickstart.png")
    return auto_loss, adam_losses


if __name__ == "__main__":
    main()
