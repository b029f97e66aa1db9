"""A character transformer with layers stacked for `scan`, sharded over 4 simulated devices.

Data: Python's language reference (Python Software Foundation), from `pydoc_data.topics`.
"""

import functools
from collections.abc import Sequence
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np
import optax
from jax.sharding import AxisType
from tqdm import tqdm

import optax_kt

# This must come before JAX's first computation. On real accelerators, leave it out.
jax.config.update("jax_platforms", "cpu")
jax.config.update("jax_num_cpu_devices", 4)

VOCABULARY, CONTEXT, BATCH = 128, 32, 32
LAYERS, WIDTH, HEADS = 4, 64, 4


def init() -> dict[str, Any]:
    """Each matrix is split over the devices by its rows."""
    rng = np.random.default_rng(0)

    def matrix(*shape: int) -> jax.Array:
        values = rng.normal(size=shape).astype(np.float32) / (2 * shape[-2] ** 0.5)
        return jax.device_put(values, jax.P(*[None] * (len(shape) - 2), "devices"))

    sizes = {"qkv": (1, 3), "out": (1, 1), "up": (1, 2), "down": (2, 1)}
    return {
        "characters": matrix(VOCABULARY, WIDTH),
        "positions": matrix(CONTEXT, WIDTH),
        "layers": {name: matrix(LAYERS, m * WIDTH, n * WIDTH) for name, (m, n) in sizes.items()},
        "head": matrix(WIDTH, VOCABULARY),
    }


def block(x: jax.Array, layer: dict[str, jax.Array]) -> tuple[jax.Array, None]:
    heads = (jax.nn.standardize(x) @ layer["qkv"]).reshape(*x.shape[:2], 3, HEADS, -1)
    mixed = jax.nn.dot_product_attention(*jnp.unstack(heads, axis=2), is_causal=True)
    x += mixed.reshape(x.shape) @ layer["out"]
    x += jax.nn.gelu(jax.nn.standardize(x) @ layer["up"]) @ layer["down"]
    return jax.lax.with_sharding_constraint(x, jax.P("devices")), None


@jax.jit
def loss(params: dict[str, Any], text: jax.Array) -> jax.Array:
    x = jax.nn.one_hot(text[:, :-1], VOCABULARY) @ params["characters"] + params["positions"]
    x, _ = jax.lax.scan(block, x, params["layers"])
    logits = jax.nn.standardize(x) @ params["head"]
    return optax.softmax_cross_entropy_with_integer_labels(logits, text[:, 1:]).mean()


def passages() -> np.ndarray:
    # Topics share paragraphs, which would leak into the held-out text.
    paragraphs = dict.fromkeys("\n\n".join(topics.values()).split("\n\n"))
    codes = np.frombuffer("\n\n".join(paragraphs).encode("ascii", "replace"), np.uint8)
    rows = codes[: len(codes) - len(codes) % (CONTEXT + 1)].reshape(-1, CONTEXT + 1)
    return np.random.default_rng(0).permutation(rows.astype(np.int32))


def train(name: str, opt: optax.GradientTransformation, steps: int) -> dict[int, float]:
    """The held-out loss by step."""

    @functools.partial(jax.jit, donate_argnums=(0, 1))
    def step(params: Any, state: optax.OptState, text: jax.Array) -> tuple:
        updates, state = opt.update(jax.grad(loss)(params, text), state, params)
        return optax.apply_updates(params, updates), state

    shard = functools.partial(jax.device_put, device=jax.P("devices"))
    held_out, text = np.split(passages(), [256])
    params, curve = init(), {}
    state = opt.init(params)
    batches = tqdm(np.random.default_rng(0).choice(text, (steps, BATCH)), desc=name)
    for number, batch in enumerate(batches, start=1):
        params, state = jax.block_until_ready(step(params, state, shard(batch)))
        if number % 20 == 0 or number == steps:
            curve[number] = float(loss(params, shard(held_out)))
            batches.set_postfix(held_out=curve[number])
    return curve


def main(steps: int = 300, adam_rates: Sequence[float] = (0.001, 0.003, 0.01)) -> None:
    optimizers = {"auto": optax_kt.auto(total_steps=steps)}
    for rate in adam_rates:
        schedule = optax.warmup_cosine_decay_schedule(0.0, rate, steps // 10, steps)
        optimizers[f"Adam {rate:g}"] = optax.adam(schedule)
    with jax.set_mesh(jax.make_mesh((jax.device_count(),), ("devices",), (AxisType.Auto,))):
        print(optax_kt.describe(init()))
        curves = {name: train(name, opt, steps) for name, opt in optimizers.items()}

    figure, axes = plt.subplots(figsize=(7, 4.5), layout="constrained")
    for name, curve in curves.items():
        print(f"{name}: {curve[steps]:.3f} nats per held-out character")
        axes.plot(curve.keys(), curve.values(), linewidth=2.5 if name == "auto" else 1, label=name)
    axes.set(title="Stacked transformer on a mesh", xlabel="step", ylabel="held-out loss")
    axes.legend()
    Path("output").mkdir(exist_ok=True)
    figure.savefig("output/stacked_transformer.png", dpi=150)
    plt.close(figure)


if __name__ == "__main__":
    main()
