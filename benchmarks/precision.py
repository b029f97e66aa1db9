"""Whether `auto` needs its full-precision products. It shows something only on an NVIDIA GPU."""

import functools
import itertools
import os
from unittest import mock

import jax
import jax.numpy as jnp
import joblib

from benchmarks.markdown import table, write
from benchmarks.quality.methods import METHODS
from benchmarks.quality.tasks import TASKS
from benchmarks.quality.training import train
from optax_kt._presets import _eigenbasis

NAMES = ("prose-transformer", "autoencoder", "digits-softmax-raw-b16", "segment-softmax-raw-b1")
PRECISIONS = ("float32", "tensorfloat32")


def score(name: str, precision: str) -> str:
    """The loss when the products in the eigenbases have this precision."""
    jax.clear_caches()
    with mock.patch.object(
        _eigenbasis, "_einsum", functools.partial(jnp.einsum, precision=precision)
    ):
        losses = train(TASKS[name], METHODS["auto(T)"].factory).final[0]
    return f"{losses.mean():.4g} ±{losses.std(ddof=1):.2g}"


def main() -> None:
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"  # The processes share the GPU.
    jobs = list(itertools.product(NAMES, PRECISIONS))
    results = joblib.Parallel(n_jobs=len(jobs))(joblib.delayed(score)(*job) for job in jobs)
    scores = dict(zip(jobs, results, strict=True))
    rows = [[name, *(scores[name, precision] for precision in PRECISIONS)] for name in NAMES]
    header = ["Loss of `auto(T)`", *(f"`{precision}`" for precision in PRECISIONS)]
    write(f"precision_{jax.default_backend()}", table(header, rows))


if __name__ == "__main__":
    main()
