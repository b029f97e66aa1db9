"""Repeats the experiments of Orabona and Pál (2016), and combines real forecasters.

Run `python -m benchmarks.reductions`. It writes benchmarks/results/reductions.md and
docs/images/reductions_regression.png.

The approval ratings are FiveThirtyEight's, as shipped in river. `benchmarks.quality.data` credits
the other data.
"""

from collections.abc import Callable
from pathlib import Path

import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np
import optax
from river.datasets import TrumpApproval
from scipy.linalg import hadamard  # type: ignore[import-untyped]

import optax_kt
from benchmarks.markdown import table
from benchmarks.quality import data
from benchmarks.quality.storage import ROOT
from tests.problems.training import unroll

RESULTS = ROOT / "benchmarks" / "results" / "reductions.md"
PLOT = ROOT / "docs" / "images" / "reductions_regression.png"

HADAMARD_ROUNDS = 32_768
PUBLISHED_REGRET = {2: 243, 32: 136}
RATES = np.geomspace(1e-2, 1e4, 61)
POLLSTERS = ("gallup", "ipsos", "morning_consult", "rasmussen", "you_gov")


def iterates(
    optimizer: optax.GradientTransformation,
    start: jax.Array,
    gradient: Callable[..., jax.Array],
    *rounds: np.ndarray,
) -> jax.Array:
    """The point played in each round, before `gradient(point, *that_round)` is revealed."""
    rounds = jax.tree.map(jnp.asarray, rounds)

    def revealed(point: jax.Array, time: jax.Array) -> jax.Array:
        return gradient(point, *(column[time] for column in rounds))

    points = unroll(optimizer, revealed, start, len(rounds[0]), lambda point, *_: point)[2]
    return jnp.concatenate([start[None], points[:-1]])


def uniform(size: int) -> jax.Array:
    return jnp.full(size, 1 / size)


def hadamard_regret(optimizer: optax.GradientTransformation, k: int) -> float:
    """The final regret against the best of 126 experts, of which `k` are slightly better."""
    signs = hadamard(64, float)[1:]
    losses = np.tile(np.concatenate([signs, -signs]).T, (HADAMARD_ROUNDS // 64, 1))
    losses[:, :k] -= 0.025
    losses /= 2
    weights = iterates(optimizer, uniform(losses.shape[1]), lambda _, loss: loss, losses)
    return float(np.sum(np.asarray(weights) * losses) - losses.sum(0).min())


def hadamard_report() -> str:
    rows = [["Published, read from their figure", *map(str, PUBLISHED_REGRET.values())]]
    for name, optimizer in {
        "`experts(loss_range=1.0)`": optax_kt.experts(loss_range=1.0),
        "`experts()`": optax_kt.experts(),
    }.items():
        rows.append([name, *(f"{hadamard_regret(optimizer, k):.1f}" for k in PUBLISHED_REGRET)])
    header = [f"Regret after {HADAMARD_ROUNDS:,} rounds", *(f"k = {k}" for k in PUBLISHED_REGRET)]
    return table(header, rows)


def approval_ratings() -> tuple[np.ndarray, np.ndarray]:
    """Each day's polls, and FiveThirtyEight's estimate."""
    rows, targets = zip(*TrumpApproval(), strict=True)
    return np.array([[row[name] for name in POLLSTERS] for row in rows]), np.array(targets)


def error_gradient(weights: jax.Array, x: jax.Array, y: jax.Array) -> jax.Array:
    return jnp.sign(weights @ x - y) * x


def total_error(weights: jax.Array, x: np.ndarray, y: np.ndarray) -> jax.Array:
    return jnp.abs(jnp.sum(weights * x, axis=-1) - y).sum()


def regression_totals(x: np.ndarray, y: np.ndarray) -> tuple[float, np.ndarray]:
    """The total online loss of KT, and of gradient descent at each of `RATES`."""
    x = np.column_stack([x, np.ones(len(x))])
    x /= np.linalg.norm(x, axis=1, keepdims=True)

    def total(optimizer: optax.GradientTransformation) -> jax.Array:
        return total_error(iterates(optimizer, jnp.zeros(x.shape[1]), error_gradient, x, y), x, y)

    def descent(rate: jax.Array) -> jax.Array:
        return total(optax.sgd(lambda count: rate / jnp.sqrt(count + 1)))

    kt = total(optax_kt.kt(grad_bound=1.0, group="global"))
    return float(kt), np.array(jax.jit(jax.vmap(descent))(RATES))


def regression_report(plot: Path) -> str:
    datasets = {name: data.table(name) for name in ("diabetes", "randhie")}
    datasets["trump_approval"] = approval_ratings()
    figure, panels = plt.subplots(1, len(datasets), figsize=(11, 3.8), layout="constrained")
    rows = []
    for axes, (name, (x, y)) in zip(panels, datasets.items(), strict=True):
        kt, descent = regression_totals(x, y)
        best, rate = descent.min(), RATES[descent.argmin()]
        totals = f"{kt:,.0f}", f"{best:,.0f}", f"{rate:.3g}", f"{kt / best:.3f}"
        rows.append([name, f"{len(y):,}", *totals])
        axes.semilogx(RATES, descent, label="online gradient descent, rate / sqrt(t)")
        axes.axhline(kt, color="C1", label='kt(grad_bound=1.0, group="global")')
        axes.set(title=name, xlabel="rate", ylim=(0.9 * min(kt, best), 2 * max(kt, best)))
    panels[0].set(ylabel="total absolute loss")
    figure.legend(*panels[0].get_legend_handles_labels(), loc="outside lower center", ncols=2)
    plot.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(plot, dpi=120)
    plt.close(figure)
    header = "Data", "Rounds", "KT's total", "Best descent's total", "Best rate", "KT / best"
    return table(header, rows) + (
        "\nOne pass in the data's own order, from zero, with absolute loss. Each row gets a "
        'constant feature and is scaled to norm 1. KT is `kt(grad_bound=1.0, group="global")`. '
        f"Descent steps by rate / sqrt(t), and the best of {len(RATES)} rates is chosen in "
        "hindsight.\n"
    )


def forecasters_report() -> str:
    polls, targets = approval_ratings()
    prior = uniform(len(POLLSTERS))
    weights = dict(zip(POLLSTERS, jnp.eye(len(POLLSTERS)), strict=True)) | {"Plain mean": prior}
    for name, losses in {
        "`experts()` on each pollster's error": lambda _, x, y: jnp.abs(x - y),
        "`experts()` on the gradient of the blend's error": error_gradient,
    }.items():
        weights[name] = iterates(optax_kt.experts(), prior, losses, polls, targets)
    rows = [[name, f"{total_error(w, polls, targets):,.0f}"] for name, w in weights.items()]
    return table(["Forecaster", f"Total absolute error over {len(targets):,} days"], rows)


def main() -> None:
    sections = {
        "Hadamard experts": hadamard_report(),
        "Online regression": regression_report(PLOT),
        "Approval ratings": forecasters_report(),
    }
    report = "\n".join(f"### {title}\n\n{text}" for title, text in sections.items())
    RESULTS.parent.mkdir(exist_ok=True)
    RESULTS.write_text(report, "utf-8")
    print(report)


if __name__ == "__main__":
    main()
