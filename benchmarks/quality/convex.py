"""Linear models, started at zero and scored by their training objective above its minimum.

The minimum is found in float64: by Newton's method for the logistic and softmax losses, in closed
form for least squares, and by a linear programme for absolute loss. Several of the classification
sets are separable, so all of them carry the penalty `L2 / 2 * |kernel|^2`, which gives them a
minimum. Targets keep their own units. MNIST is pooled to 14 by 14 pixels in [0, 1].
"""

from typing import Literal

import jax
import jax.numpy as jnp
import numpy as np
import optax
lazy from scipy.optimize import linprog
lazy from sklearn.linear_model import LinearRegression, LogisticRegression

from benchmarks.quality import data
from benchmarks.quality.storage import on_disk
from tests.problems.layers import cross_entropy, dense, sample
from tests.problems.loops import Params, Problem

Loss = Literal["logistic", "softmax", "squares", "absolute"]
Features = Literal["raw", "std"]

L2 = 1e-4


def linear_model(dataset: str, loss: Loss, features: Features, batch: int) -> Problem:
    x, y = data.mnist(14) if dataset == "mnist" else data.table(dataset)
    x = x.reshape(len(x), -1)
    if features == "std":
        x = data.standardise(x)
    best = minimum(loss, x, y)
    outputs = int(y.max()) + 1 if loss == "softmax" else 1
    x, y = x.astype(np.float32), y.astype(np.float32)
    return Problem(
        init=lambda key: {"kernel": jnp.zeros((x.shape[1], outputs)), "bias": jnp.zeros(outputs)},
        loss=lambda params, key: objective(loss, params, *sample(key, batch, x, y)),
        evaluate=lambda params: objective(loss, params, x, y) - best,
    )


def objective(loss: Loss, params: Params, x: jax.Array, y: jax.Array) -> jax.Array:
    out = dense(params, x)
    penalty = L2 / 2 * jnp.sum(params["kernel"] ** 2)
    match loss:
        case "logistic":
            return optax.sigmoid_binary_cross_entropy(out[:, 0], y).mean() + penalty
        case "softmax":
            return cross_entropy(out, y) + penalty
        case "squares":
            return optax.l2_loss(out[:, 0], y).mean()
        case "absolute":
            return jnp.abs(out[:, 0] - y).mean()


@on_disk
def minimum(loss: Loss, x: np.ndarray, y: np.ndarray) -> float:
    """The least value of `objective`."""
    if loss == "absolute":
        # The dual has one constraint per weight, where the primal has one per row.
        design = np.column_stack([x, np.ones(len(x))])
        dual = linprog(-y, A_eq=design.T, b_eq=np.zeros(design.shape[1]), bounds=(-1, 1))
        return -dual.fun / len(x)
    if loss == "squares":
        model = LinearRegression().fit(x, y[:, None])
    else:
        model = LogisticRegression(alpha=L2 * len(x), solver="newton-cholesky", tol=1e-10)
        model.fit(x, y)
    with jax.enable_x64():
        params = {"kernel": model.coef_.T, "bias": model.intercept_}
        return float(objective(loss, params, jnp.asarray(x), jnp.asarray(y, float)))
