"""Small networks, scored by their loss on held-out rows.

Models, data and budgets were sized with Adam alone, so that held-out loss is limited by
optimization rather than by overfitting. `benchmarks.quality.data` credits the data.
"""

import functools
import itertools
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
import optax
import scipy.ndimage

from benchmarks.quality import data, transformer
from benchmarks.quality.storage import on_disk
from tests.problems import layers
from tests.problems.layers import cross_entropy, hold_out, init_mlp, mlp, sample
from tests.problems.loops import Params, Problem, fit
from tests.problems.schedules import warmup_cosine

Init = Callable[[jax.Array], Params]


def tabular_mlp() -> Problem:
    """Classify the rows of `segment` when each value is missing with probability one half."""
    x, y = data.table("segment")
    train, test = hold_out(500, data.standardise(x), y)
    test = [np.repeat(array, 8, axis=0) for array in test]

    def loss(params: Params, key: jax.Array, x: jax.Array, y: jax.Array) -> jax.Array:
        seen = jax.random.bernoulli(key, 0.5, x.shape)
        return cross_entropy(mlp(params, jnp.hstack([x * seen, seen])), y)

    def batch_loss(params: Params, key: jax.Array) -> jax.Array:
        rows, missing = jax.random.split(key)
        return loss(params, missing, *sample(rows, 128, *train))

    return Problem(
        init=lambda key: init_mlp(key, [2 * x.shape[1], 128, 128, 7]),
        loss=batch_loss,
        evaluate=lambda params: loss(params, jax.random.key(0), *test),
    )


def autoencoder() -> Problem:
    """Reconstruct MNIST through 16 units; the loss is cross-entropy summed over pixels."""
    (train,), (test,) = hold_out(1000, data.table("mnist")[0].astype(np.uint8))

    def init(key: jax.Array) -> Params:
        encoder, decoder = jax.random.split(key)
        return {
            "encoder": init_mlp(encoder, [784, 128, 16]),
            "decoder": init_mlp(decoder, [16, 128, 784]),
        }

    def loss(params: Params, pixels: jax.Array) -> jax.Array:
        x = pixels / jnp.float32(255)
        logits = mlp(params["decoder"], mlp(params["encoder"], x))
        return optax.sigmoid_binary_cross_entropy(logits, x).sum(1).mean()

    return Problem(
        init=init,
        loss=lambda params, key: loss(params, *sample(key, 64, train)),
        evaluate=lambda params: loss(params, test),
    )


def cnn() -> Problem:
    """Classify MNIST with three convolutions, each normalised over the whole feature map."""
    channels = [1, 16, 32, 64]

    def init(key: jax.Array) -> Params:
        head, *keys = jax.random.split(key, len(channels))
        blocks = [
            {"conv": layers.init_layer(k, [3, 3, c_in], [c_out]), "norm": layers.init_norm(c_out)}
            for k, (c_in, c_out) in zip(keys, itertools.pairwise(channels), strict=True)
        ]
        return {"blocks": blocks, "head": layers.init_layer(head, channels[-1:], [10])}

    def predict(params: Params, images: jax.Array) -> jax.Array:
        x = images[..., None]
        for block, stride in zip(params["blocks"], (1, 2, 2), strict=True):
            x = layers.conv3x3(block["conv"], x, stride)
            x = jax.nn.relu(layers.norm(block["norm"], x, (1, 2, 3)))
        return layers.dense(params["head"], x.mean((1, 2)))

    return _digit_classifier(init, predict, degrees=0)


def residual_cnn() -> Problem:
    """Classify tilted MNIST with a strided stem and two residual blocks, normalised by pixel."""
    width = 24

    def init(key: jax.Array) -> Params:
        stem, head, *keys = jax.random.split(key, 4)
        blocks = [
            {"norm": layers.init_norm(width), "conv": layers.init_layer(k, [3, 3, width], [width])}
            for k in keys
        ]
        return {
            "stem": layers.init_layer(stem, [3, 3, 1], [width]),
            "blocks": blocks,
            "head": layers.init_layer(head, [width], [10]),
        }

    def predict(params: Params, images: jax.Array) -> jax.Array:
        x = layers.conv3x3(params["stem"], images[..., None], 2)
        for block in params["blocks"]:
            x += layers.conv3x3(block["conv"], jax.nn.relu(layers.norm(block["norm"], x)), 1)
        return layers.dense(params["head"], x.mean((1, 2)))

    return _digit_classifier(init, predict, degrees=15)


def source_transformer() -> Problem:
    """Predict Python source with a transformer of width 48."""
    init = functools.partial(transformer.init, width=48, head_axis=False)
    return _language_model(init, transformer.loss, data.python_source(), transformer.CONTEXT, 16)


def prose_transformer() -> Problem:
    """Predict the Python reference with a transformer of width 64 and 3-D attention kernels."""
    init = functools.partial(transformer.init, width=64, head_axis=True)
    return _language_model(init, transformer.loss, data.python_reference(), transformer.CONTEXT, 16)


def source_language_model() -> Problem:
    """Predict Python source at 2,048 tokens a batch, with two stacked blocks of width 48."""
    init = functools.partial(transformer.init_stacked, width=48, head_axis=False, depth=2)
    return _language_model(init, transformer.loss, data.python_source(), transformer.CONTEXT, 64)


def prose_language_model() -> Problem:
    """Predict the Python reference at 2,048 tokens a batch, with three stacked blocks of 32."""
    init = functools.partial(transformer.init_stacked, width=32, head_axis=True, depth=3)
    return _language_model(init, transformer.loss, data.python_reference(), transformer.CONTEXT, 64)


def factorisation() -> Problem:
    """Predict a photograph's missing pixels from embeddings of their row and column."""
    grey = data.photograph()
    values = data.standardise(grey.ravel()).astype(np.float32)
    train, test = hold_out(20_000, *np.indices(grey.shape, np.int16).reshape(2, -1), values)

    def init(key: jax.Array) -> Params:
        rows, columns = jax.random.split(key)
        return {
            "rows": layers.init_embedding(rows, grey.shape[0], 24),
            "columns": layers.init_embedding(columns, grey.shape[1], 24),
        }

    def loss(params: Params, row: jax.Array, column: jax.Array, value: jax.Array) -> jax.Array:
        guess = jnp.vecdot(params["rows"]["embedding"][row], params["columns"]["embedding"][column])
        return optax.squared_error(guess, value).mean()

    return Problem(
        init=init,
        loss=lambda params, key: loss(params, *sample(key, 512, *train)),
        evaluate=lambda params: loss(params, *test),
    )


def finetune_digits() -> Problem:
    """Adapt an MLP trained on upright MNIST digits to digits turned by 30 degrees."""
    weights = _pretrained("digits")
    return _digit_mlp(degrees=30)._replace(init=lambda key: jax.tree.map(jnp.asarray, weights))


def finetune_text() -> Problem:
    """Adapt a feed-forward character model trained on Python source to the Python reference."""
    weights = _pretrained("text")
    problem = _character_mlp(data.python_reference())
    return problem._replace(init=lambda key: jax.tree.map(jnp.asarray, weights))


@on_disk
def _pretrained(name: str, steps: int = 4000) -> Params:
    problem = _digit_mlp(degrees=0) if name == "digits" else _character_mlp(data.python_source())
    optimizer = optax.adam(warmup_cosine(3e-3, steps))
    # Far from the benchmark's seeds, so that fine-tuning does not replay these batches.
    params, _ = fit(problem, optimizer, steps, seed=10_000)
    return jax.device_get(params)


def _digit_mlp(degrees: float) -> Problem:
    return _digit_classifier(lambda key: init_mlp(key, [14 * 14, 128, 128, 10]), mlp, degrees)


def _digit_classifier(
    init: Init, predict: Callable[[Params, jax.Array], jax.Array], degrees: float
) -> Problem:
    """Cross-entropy on 14 by 14 digits, each shifted at random by up to two pixels."""
    images, labels = data.mnist(14)
    images = scipy.ndimage.rotate(images, degrees, axes=(1, 2), reshape=False, order=1)
    padded = np.pad(np.round(255 * images).astype(np.uint8), [(0, 0), (2, 2), (2, 2)])
    train, test = hold_out(1000, padded, labels)
    crop = jax.vmap(lambda image, corner: jax.lax.dynamic_slice(image, corner, (14, 14)))

    def loss(params: Params, key: jax.Array, x: jax.Array, y: jax.Array) -> jax.Array:
        x = crop(x, jax.random.randint(key, (len(x), 2), 0, 5))
        return cross_entropy(predict(params, x / jnp.float32(255)), y)

    def batch_loss(params: Params, key: jax.Array) -> jax.Array:
        rows, shifts = jax.random.split(key)
        return loss(params, shifts, *sample(rows, 32, *train))

    return Problem(init, batch_loss, lambda params: loss(params, jax.random.key(0), *test))


def _character_mlp(passages: np.ndarray, context: int = 6, width: int = 16) -> Problem:
    def init(key: jax.Array) -> Params:
        tokens, rest = jax.random.split(key)
        return {
            "tokens": layers.init_embedding(tokens, data.VOCABULARY, width),
            "mlp": init_mlp(rest, [context * width, 256, data.VOCABULARY]),
        }

    def loss(params: Params, windows: jax.Array) -> jax.Array:
        x = params["tokens"]["embedding"][windows[:, :-1]]
        return cross_entropy(mlp(params["mlp"], x), windows[:, -1])

    return _language_model(init, loss, passages, context, batch=128)


def _language_model(
    init: Init,
    loss: Callable[[Params, jax.Array], jax.Array],
    passages: np.ndarray,
    context: int,
    batch: int,
) -> Problem:
    """Train on random windows of `context + 1` tokens; score on those that tile held-out text."""
    (train,), (test,) = hold_out(64, passages)
    text = train.ravel()
    tiles = np.lib.stride_tricks.sliding_window_view(test, context + 1, axis=1)[:, :: context + 1]
    tiles = tiles.astype(np.int32)

    def batch_loss(params: Params, key: jax.Array) -> jax.Array:
        starts = jax.random.randint(key, (batch, 1), 0, len(text) - context)
        return loss(params, jnp.asarray(text)[starts + jnp.arange(context + 1)].astype(int))

    def evaluate(params: Params) -> jax.Array:
        return jax.lax.map(functools.partial(loss, params), tiles).mean()

    return Problem(init, batch_loss, evaluate)
