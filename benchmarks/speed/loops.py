"""Six training loops, written as users write them."""

import itertools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from tests.problems.training import step

Layers = list[dict[str, jax.Array]]


class Loop(NamedTuple):
    """Regression with a ReLU network. One call of its program takes `steps` steps."""

    widths: tuple[int, ...]
    batch: int
    steps: int = 1  # More than one makes it a `scan`.
    seeds: int | None = None  # Under `vmap`.

    def start(self, opt: optax.GradientTransformation) -> tuple[Layers, Any]:
        """The parameters and the state, in buffers that can be donated."""

        def one(key: jax.Array) -> tuple[Layers, Any]:
            shapes = list(itertools.pairwise(self.widths))
            params = [
                {"kernel": jax.nn.initializers.he_normal()(key, shape), "bias": jnp.zeros(shape[1])}
                for key, shape in zip(jax.random.split(key, len(shapes)), shapes, strict=True)
            ]
            return params, opt.init(params)

        return jax.tree.map(jnp.copy, self._for_each_seed(one, 0))

    def batches(self, seed: int) -> tuple[jax.Array, jax.Array]:
        """The data for one call. The targets are noisy, so the gradients never die out."""

        def one(key: jax.Array) -> tuple[jax.Array, jax.Array]:
            rows = (self.steps, self.batch) if self.steps > 1 else (self.batch,)
            x_key, noise_key = jax.random.split(key)
            x = jax.random.normal(x_key, (*rows, self.widths[0]))
            return x, jnp.sin(x[..., :1]) + jax.random.normal(noise_key, (*rows, self.widths[-1]))

        return self._for_each_seed(one, seed)

    def program(self, opt: optax.GradientTransformation) -> jax.stages.Wrapped:
        """From `start` and `batches` to the next parameters and state."""

        def advance(carry: tuple, batch: tuple) -> tuple:
            return step(opt, *carry, jax.grad(_loss)(carry[0], *batch))

        def scan(carry: tuple, batches: tuple) -> tuple:
            return jax.lax.scan(lambda *args: (advance(*args), None), carry, batches)[0]

        call = scan if self.steps > 1 else advance
        return jax.jit(jax.vmap(call) if self.seeds else call, donate_argnums=0)

    def _for_each_seed(self, make: Callable[[jax.Array], Any], seed: int) -> Any:
        key = jax.random.key(seed)
        return jax.vmap(make)(jax.random.split(key, self.seeds)) if self.seeds else make(key)


def _loss(params: Layers, x: jax.Array, y: jax.Array) -> jax.Array:
    for layer in params[:-1]:
        x = jax.nn.relu(x @ layer["kernel"] + layer["bias"])
    return jnp.mean((x @ params[-1]["kernel"] + params[-1]["bias"] - y) ** 2)


LOOPS = {
    "Linear, `scan`": Loop((64, 1), batch=1, steps=2000),
    "MLP, `scan`": Loop((64, 128, 128, 1), batch=32, steps=100),
    "256 seeds, `vmap`": Loop((16, 32, 1), batch=16, steps=20, seeds=256),
    "40 layers, `jit`": Loop((64,) * 41, batch=32),
    "6M, `jit`": Loop((1024,) * 7, batch=64),
    "6M, `scan`": Loop((1024,) * 7, batch=64, steps=4),
}
