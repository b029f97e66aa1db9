"""Fine-tunes a pretrained encoder to tell which module of Python a docstring is from.

The model is all-MiniLM-L6-v2 (Reimers et al., Apache 2.0), downloaded from huggingface.co and used
under its flat PyTorch names. Data: the standard library (Python Software Foundation).
"""

import ast
import functools
import sysconfig
from collections.abc import Sequence
from pathlib import Path

import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np
import optax
from huggingface_hub import hf_hub_download
from safetensors.numpy import load_file
from tokenizers import Tokenizer
from tqdm import tqdm

import optax_kt

MODEL = "sentence-transformers/all-MiniLM-L6-v2"
PACKAGES = ("asyncio", "email", "importlib", "logging", "unittest", "xml")
WIDTH, HEADS, LENGTH, BATCH = 384, 12, 24, 16
WORDS = "embeddings.word_embeddings.weight"

Params = dict[str, jax.Array]


def docstrings() -> tuple[np.ndarray, np.ndarray]:
    """Their first tokens, padded with 0, and their packages."""
    labels = {}
    for label, package in enumerate(PACKAGES):
        for file in sorted(Path(sysconfig.get_path("stdlib"), package).rglob("*.py")):
            nodes = (
                n for n in ast.walk(ast.parse(file.read_bytes())) if type(n) is ast.FunctionDef
            )
            labels |= {text[:100]: label for text in map(ast.get_docstring, nodes) if text}
    tokenizer = Tokenizer.from_file(hf_hub_download(MODEL, "tokenizer.json")).compile()
    tokens = np.zeros((len(labels), LENGTH), np.int32)
    for row, text in zip(tokens, labels, strict=True):
        ids = tokenizer.encode(text).ids[:LENGTH]
        row[: len(ids)] = ids
    order = np.random.default_rng(0).permutation(len(labels))
    return tokens[order], np.array(list(labels.values()))[order]


def pretrained(layers: int, words: np.ndarray) -> dict[str, np.ndarray]:
    """The first layers, the embeddings of `words`, and a fresh head."""
    weights = load_file(hf_hub_download(MODEL, "model.safetensors"))
    kept = ("embeddings.", *(f"encoder.layer.{layer}." for layer in range(layers)))
    params = {k: v for k, v in weights.items() if k.startswith(kept) and v.dtype == np.float32}
    head = np.random.default_rng(0).normal(size=(len(PACKAGES), WIDTH)) / WIDTH**0.5
    return params | {WORDS: weights[WORDS][words], "head.weight": head, "head.bias": 0 * head[:, 0]}


def predict(params: Params, tokens: jax.Array) -> jax.Array:
    def linear(name: str, x: jax.Array) -> jax.Array:
        return x @ params[f"{name}.weight"].T + params[f"{name}.bias"]

    def norm(name: str, x: jax.Array) -> jax.Array:
        x = jax.nn.standardize(x, epsilon=1e-12)
        return x * params[f"{name}.LayerNorm.weight"] + params[f"{name}.LayerNorm.bias"]

    real = tokens > 0
    x = params[WORDS][tokens] + params["embeddings.position_embeddings.weight"][:LENGTH]
    x = norm("embeddings", x + params["embeddings.token_type_embeddings.weight"][0])
    for layer in range(sum(name.endswith("query.weight") for name in params)):
        at = f"encoder.layer.{layer}"
        heads = (
            linear(f"{at}.attention.self.{name}", x).reshape(*tokens.shape, HEADS, -1)
            for name in ("query", "key", "value")
        )
        mixed = jax.nn.dot_product_attention(*heads, mask=real[:, None, None]).reshape(x.shape)
        x = norm(f"{at}.attention.output", x + linear(f"{at}.attention.output.dense", mixed))
        hidden = jax.nn.gelu(linear(f"{at}.intermediate.dense", x), approximate=False)
        x = norm(f"{at}.output", x + linear(f"{at}.output.dense", hidden))
    return linear("head", x.mean(1, where=real[..., None]))


@jax.jit
def loss(params: Params, tokens: jax.Array, labels: jax.Array) -> jax.Array:
    return optax.softmax_cross_entropy_with_integer_labels(predict(params, tokens), labels).mean()


def train(
    name: str, opt: optax.GradientTransformation, start: dict, data: tuple, steps: int
) -> dict[int, float]:
    """The held-out loss by step."""

    @functools.partial(jax.jit, donate_argnums=(0, 1))
    def step(params: Params, state: optax.OptState, *batch: jax.Array) -> tuple:
        updates, state = opt.update(jax.grad(loss)(params, *batch), state, params)
        return optax.apply_updates(params, updates), state

    held_out, (tokens, labels) = zip(*(np.split(array, [256]) for array in data), strict=True)
    params = jax.tree.map(jnp.array, start)
    state, curve = opt.init(params), {0: float(loss(params, *held_out))}
    batches = tqdm(np.random.default_rng(0).integers(len(labels), size=(steps, BATCH)), desc=name)
    for number, rows in enumerate(batches, start=1):
        params, state = step(params, state, tokens[rows], labels[rows])
        if number % 10 == 0 or number == steps:
            curve[number] = float(loss(params, *held_out))
            batches.set_postfix(held_out=curve[number])
    return curve


def main(
    steps: int = 100, layers: int = 3, adam_rates: Sequence[float] = (1e-4, 3e-4, 1e-3, 3e-3)
) -> dict[str, dict[int, float]]:
    tokens, labels = docstrings()
    words, tokens = np.unique(tokens, return_inverse=True)
    optimizers = {"auto": optax_kt.auto(total_steps=steps)}
    for rate in adam_rates:
        schedule = optax.warmup_cosine_decay_schedule(0.0, rate, steps // 10, steps)
        optimizers[f"Adam {rate:g}"] = optax.adam(schedule)
    start, data = pretrained(layers, words), (tokens, labels)
    curves = {name: train(name, opt, start, data, steps) for name, opt in optimizers.items()}

    figure, axes = plt.subplots(figsize=(7, 4.5), layout="constrained")
    for name, curve in curves.items():
        print(f"{name:<12} held-out loss {curve[steps]:.3f}")
        axes.plot(curve.keys(), curve.values(), linewidth=2.5 if name == "auto" else 1, label=name)
    axes.set(title="Fine-tuning MiniLM", xlabel="step", ylabel="held-out loss")
    axes.legend()
    Path("output").mkdir(exist_ok=True)
    figure.savefig("output/finetune_minilm.png", dpi=150)
    plt.close(figure)
    return curves


if __name__ == "__main__":
    main()
