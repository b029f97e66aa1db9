"""Real checkpoints of every optimizer, halfway through training a small network.

At a release, `python -m tests.checkpoints` adds that version's folder. Never rewrite one.
"""

import importlib.metadata
import pickle
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
from flax import serialization

import optax_kt
from tests.optimizers import OPTIMIZERS, step

FOLDER = Path(__file__).parent / "saved_states"
HALFWAY = 150
SHAPES = {
    "hidden": {"kernel": (4, 6), "bias": (6,)},
    "norm": {"scale": (6,), "shift": (6,)},
    "out": {"kernel": (6, 2), "bias": (2,)},
    "gain": (),
}
LABELS = {"hidden": "a", "norm": "c", "out": "a", "gain": "b"}

SAVED = OPTIMIZERS | {
    "direction": lambda steps: optax.chain(optax_kt.kronecker_direction(), optax.scale(0.01)),
    "chain": lambda steps: optax.chain(
        optax.clip_by_global_norm(10.0),
        optax_kt.auto(total_steps=steps, weight_decay=0.01),
        optax.scale_by_schedule(lambda count: 1.0),
    ),
    "MultiSteps": lambda steps: optax.MultiSteps(optax_kt.kt_adam(), 4),
    "inject_hyperparams": lambda steps: optax.inject_hyperparams(optax_kt.kt_adam)(
        total_steps=steps
    ),
    "partition": lambda steps: optax.partition(
        {"a": optax_kt.auto(), "b": optax_kt.kt(), "c": optax.adam(1e-3)}, LABELS
    ),
    "constrained-auto": lambda steps: optax_kt.constrained(
        optax_kt.auto(), optax.projections.projection_l2_ball
    ),
    "averaged-bet": lambda steps: optax_kt.averaged(optax_kt.bet_step_size(optax.adam(1.0))),
}


def start():
    """Entries that sum to 1, so that they suit `experts` too."""
    rng = np.random.default_rng(0)
    params = jax.tree.map(rng.random, SHAPES, is_leaf=lambda node: isinstance(node, tuple))
    total = sum(map(np.sum, jax.tree.leaves(params)))
    return jax.tree.map(lambda leaf: jnp.array(leaf / total, jnp.float32), params)


def loss(params, time):
    rows = 16 * time + jnp.arange(16.0)[:, None]
    x = jnp.sin(rows * jnp.array([1.1, 2.3, 0.7, 2.9]))
    y = jnp.sin(x[:, :2] + 2 * x[:, 2:]) + 0.2 * jnp.sin(rows * jnp.array([5.3, 4.1]))
    hidden = jnp.tanh(x @ params["hidden"]["kernel"] + params["hidden"]["bias"])
    hidden = hidden * (1 + params["norm"]["scale"]) + params["norm"]["shift"]
    out = (hidden @ params["out"]["kernel"] + params["out"]["bias"]) * (1 + params["gain"])
    return jnp.mean((out - y) ** 2)


def advance(opt, params, state, times):
    """The next params and state, and after each step the loss on a fixed set of batches."""

    def body(carry, time):
        gradients = jax.grad(loss)(carry[0], time)
        gradients["gain"] += jnp.where(time == 3, jnp.nan, 0)
        params, state = step(opt, *carry, gradients)
        losses = jax.vmap(loss, (None, 0))(optax_kt.eval_params(state, params), jnp.arange(8))
        return (params, state), losses.mean()

    return jax.lax.scan(body, (params, state), jnp.array(times))


def save(release):
    states, facts = {}, {}
    for name, make in SAVED.items():
        opt = make(2 * HALFWAY)
        (params, state), before = advance(opt, start(), opt.init(start()), range(HALFWAY))
        states[name] = state
        facts[name] = {
            "params": params,
            "eval_params": optax_kt.eval_params(state, params),
            "diagnostics": optax_kt.diagnostics(state),
            "losses_before": before,
            "losses_after": advance(opt, params, state, range(HALFWAY, 2 * HALFWAY))[1],
        }
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(release / "orbax", states)
    (release / "orbax" / "commit_success.txt").write_text("")  # It names an absolute path.
    (release / "flax.msgpack").write_bytes(serialization.to_bytes(states))
    (release / "facts.msgpack").write_bytes(serialization.to_bytes(facts))
    for name, state in states.items():
        (release / f"{name}.pickle").write_bytes(pickle.dumps(state))


if __name__ == "__main__":
    save(FOLDER / importlib.metadata.version("optax-kt"))
