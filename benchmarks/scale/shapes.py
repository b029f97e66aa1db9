"""The parameter shapes of well-known transformers."""

from typing import Any, NamedTuple

import jax


class Transformer(NamedTuple):
    depth: int
    width: int
    hidden: int
    keys: int  # The width of the keys and of the values.
    vocabulary: int
    is_llama: bool  # A gated MLP and no biases.
    is_tied: bool = True

    def params(self, stacked: bool) -> dict[str, Any]:
        d, stack = self.width, (self.depth,) if stacked else ()
        kernels = {"query": (d, d), "key": (d, self.keys), "value": (d, self.keys), "out": (d, d)}
        kernels |= {"up": (d, self.hidden), "down": (self.hidden, d)}
        kernels |= {"gate": (d, self.hidden)} if self.is_llama else {}

        def layer(name: str, *shape: int) -> dict[str, jax.ShapeDtypeStruct]:
            bias = {} if self.is_llama else {"bias": floats(*stack, shape[-1])}
            return {name: floats(*stack, *shape)} | bias

        block = {name: layer("kernel", *shape) for name, shape in kernels.items()}
        block |= {name: layer("scale", d) for name in ("attention_norm", "mlp_norm")}
        head = {} if self.is_tied else {"head": {"kernel": floats(d, self.vocabulary)}}
        blocks = block if stacked else [block] * self.depth
        return {"tokens": {"embedding": floats(self.vocabulary, d)}, "blocks": blocks} | head


def floats(*shape: int) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(shape, "float32")


MODELS = {
    "GPT-2 small": Transformer(12, 768, 3072, 768, 50304, is_llama=False),
    "Llama 1B": Transformer(16, 2048, 8192, 512, 128256, is_llama=True),
    "Llama 7B": Transformer(32, 4096, 11008, 4096, 32000, is_llama=True, is_tied=False),
}
# Rank 8 on the queries and values of MiniLM.
LORA = [{"lora_a": floats(384, 8), "lora_b": floats(8, 384)}] * 12
