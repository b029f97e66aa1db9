"""The sentence encoder all-MiniLM-L6-v2 (Reimers et al., Apache 2.0) in plain JAX, without dropout.

Its weights and tokenizer come from huggingface.co on first use.
"""

import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from huggingface_hub import hf_hub_download
from safetensors.numpy import load_file
from tokenizers import Tokenizer

from tests.problems.layers import dense
from tests.problems.loops import Params

MODEL = "sentence-transformers/all-MiniLM-L6-v2"
WIDTH, HEADS, DEPTH = 384, 12, 6
PADDING = 0

_DENSE = {
    "query": "attention.self.query",
    "key": "attention.self.key",
    "value": "attention.self.value",
    "out": "attention.output.dense",
    "up": "intermediate.dense",
    "down": "output.dense",
}
_NORMS = {"attention_norm": "attention.output.LayerNorm", "mlp_norm": "output.LayerNorm"}


def load(texts: Sequence[str], length: int, depth: int = DEPTH) -> tuple[Params, np.ndarray]:
    """The first `depth` layers with only the embeddings that `texts` use, and `texts` as tokens."""
    used, tokens = np.unique(_tokenise(texts, length), return_inverse=True)
    file = load_file(hf_hub_download(MODEL, "model.safetensors"))

    def linear(name: str) -> Params:
        return {"kernel": file[f"{name}.weight"].T.copy(), "bias": file[f"{name}.bias"]}

    def norm(name: str) -> Params:
        return {"scale": file[f"{name}.weight"], "bias": file[f"{name}.bias"]}

    weights = {
        "tokens": {"embedding": file["embeddings.word_embeddings.weight"][used]},
        "positions": {"embedding": file["embeddings.position_embeddings.weight"][:length]},
        "segment": file["embeddings.token_type_embeddings.weight"][0],
        "norm": norm("embeddings.LayerNorm"),
        "blocks": [
            {ours: linear(f"encoder.layer.{i}.{theirs}") for ours, theirs in _DENSE.items()}
            | {ours: norm(f"encoder.layer.{i}.{theirs}") for ours, theirs in _NORMS.items()}
            for i in range(depth)
        ],
    }
    # Renumbering must leave the padding at 0, even if no text is short enough to need it.
    if used[0] != PADDING:
        weights["tokens"]["embedding"] = np.pad(weights["tokens"]["embedding"], [(1, 0), (0, 0)])
        tokens += 1
    return weights, tokens.reshape(len(texts), length).astype(np.int32)


def encode(weights: Params, tokens: jax.Array) -> jax.Array:
    """The mean over each text's tokens. A layer that has `a` and `b` adds their product (LoRA)."""
    real = tokens != PADDING
    x = weights["tokens"]["embedding"][tokens] + weights["positions"]["embedding"]
    x = _norm(weights["norm"], x.reshape(-1, WIDTH) + weights["segment"])
    for block in weights["blocks"]:
        x = _norm(block["attention_norm"], x + _attention(block, x, real))
        hidden = jax.nn.gelu(_dense(block["up"], x), approximate=False)
        x = _norm(block["mlp_norm"], x + _dense(block["down"], hidden))
    return jnp.mean(x.reshape(*tokens.shape, WIDTH), axis=1, where=real[..., None])


def _tokenise(texts: Sequence[str], length: int) -> np.ndarray:
    tokenizer = Tokenizer.from_file(hf_hub_download(MODEL, "tokenizer.json")).compile()
    tokens = np.full((len(texts), length), PADDING)
    for row, text in zip(tokens, texts, strict=True):
        *start, end = (token for token in tokenizer.encode(text).ids if token != PADDING)
        kept = [*start[: length - 1], end]
        row[: len(kept)] = kept
    return tokens


def _attention(block: Params, x: jax.Array, real: jax.Array) -> jax.Array:
    query, key, value = (
        _dense(block[name], x).reshape(*real.shape, HEADS, -1).swapaxes(1, 2)
        for name in ("query", "key", "value")
    )
    scores = query @ key.mT / math.sqrt(WIDTH // HEADS)
    mixed = jax.nn.softmax(jnp.where(real[:, None, None], scores, -1e9)) @ value
    return _dense(block["out"], mixed.swapaxes(1, 2).reshape(x.shape))


def _dense(layer: Params, x: jax.Array) -> jax.Array:
    return dense(layer, x) + x @ layer["a"] @ layer["b"] if "a" in layer else dense(layer, x)


def _norm(layer: Params, x: jax.Array) -> jax.Array:
    return jax.nn.standardize(x, epsilon=1e-12) * layer["scale"] + layer["bias"]
