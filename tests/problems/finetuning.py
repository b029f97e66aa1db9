"""MiniLM with a fresh linear head learns which file of `fortunes` a text is from.

The trained parameters are `{"body": ..., "head": ...}`. The score is held-out cross-entropy.
"""

from collections.abc import Sequence
from typing import Literal

import jax
import jax.numpy as jnp
import optax

from tests.problems import fortunes, minilm
from tests.problems.layers import cross_entropy, dense, hold_out, init_layer, sample
from tests.problems.loops import Carry, Loop, Params, Run, descend

Variant = Literal["full", "lora", "head-first"]

LENGTH, BATCH, HELD_OUT = 24, 8, 256
HEAD_STEPS = 40  # With "head-first", the body's gradients are zero for this long.
RANK = 8  # With "lora", on each query and value.


def classifier(
    variant: Variant,
    files: Sequence[str] = fortunes.HELD_OUT,
    depth: int = minilm.DEPTH,
    score: Literal["loss", "error"] = "loss",
) -> Loop:
    """With `score="error"`, the score is one minus the held-out accuracy."""
    texts, labels = fortunes.load(files)
    weights, tokens = minilm.load(texts, LENGTH, depth)
    train, test = hold_out(HELD_OUT, tokens, labels)

    def begin(optimizer: optax.GradientTransformationExtraArgs, key: jax.Array) -> Run:
        # Fetched at run time: as constants, 50 MB would be compiled into every program.
        shapes = jax.tree.map(lambda leaf: jax.ShapeDtypeStruct(leaf.shape, leaf.dtype), weights)
        pretrained = jax.pure_callback(lambda: weights, shapes)

        def predict(params: Params, tokens: jax.Array) -> jax.Array:
            body = _adapted(pretrained, params["body"]) if variant == "lora" else params["body"]
            return dense(params["head"], minilm.encode(body, tokens))

        def advance(carry: Carry, index: jax.Array, key: jax.Array) -> Carry:
            x, y = sample(key, BATCH, *train)

            def whole(params: Params) -> jax.Array:
                return cross_entropy(predict(params, x), y)

            def head_only(params: Params) -> jax.Array:
                return whole(params | {"body": jax.lax.stop_gradient(params["body"])})

            if variant == "head-first":
                branches = map(jax.value_and_grad, (head_only, whole))
                value, grads = jax.lax.cond(index < HEAD_STEPS, *branches, carry.params)
            else:
                value, grads = jax.value_and_grad(whole)(carry.params)
            return descend(optimizer, carry, value, grads)

        def evaluate(params: Params, _: None) -> jax.Array:
            batches = jnp.asarray(test[0]).reshape(-1, 32, LENGTH)
            logits = jax.lax.map(lambda x: predict(params, x), batches).reshape(HELD_OUT, -1)
            if score == "error":
                return jnp.mean(logits.argmax(1) != test[1])
            return cross_entropy(logits, test[1])

        head, adapters = jax.random.split(key)
        params = {
            "body": _adapters(adapters, depth) if variant == "lora" else pretrained,
            "head": init_layer(head, [minilm.WIDTH], [len(files)]),
        }
        return Run(Carry(optimizer.init(params), params), advance, evaluate)

    return Loop(begin)


def _adapters(key: jax.Array, depth: int) -> list[Params]:
    down = jax.random.normal(key, (depth, 2, minilm.WIDTH, RANK)) / minilm.WIDTH**0.5
    up = jnp.zeros((RANK, minilm.WIDTH))
    return [{"query": {"a": q, "b": up}, "value": {"a": v, "b": up}} for q, v in down]


def _adapted(weights: Params, adapters: list[Params]) -> Params:
    blocks = [
        block | {name: block[name] | adapter for name, adapter in layer.items()}
        for block, layer in zip(weights["blocks"], adapters, strict=True)
    ]
    return weights | {"blocks": blocks}
