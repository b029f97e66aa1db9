"""Plots of the results on the held-out tasks."""

import math

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from benchmarks.quality.methods import ADAM, METHODS, MUON, PRESETS
from benchmarks.quality.scores import Scores
from benchmarks.quality.tables import label
from benchmarks.quality.task import KINDS, NETWORKS, Kind
from benchmarks.quality.training import CHECKPOINTS

# Okabe and Ito's palette, which colour-blind readers can tell apart.
STYLES = {
    ADAM: {"color": "#333333", "marker": "o", "markersize": 4},
    MUON: {"color": "#CC79A7", "marker": "s", "markersize": 3},
    "auto(T)": {"color": "#D55E00", "linewidth": 2},
    "auto(T/2)": {"color": "#E69F00", "linestyle": "--"},
    "auto()": {"color": "#009E73", "linestyle": "-."},
    "kt_adam(T)": {"color": "#0072B2", "linestyle": ":", "linewidth": 2},
    "kt_adam()": {"color": "#56B4E9", "linestyle": ":"},
}
RECIPE_STYLES = {
    "adam-linear": STYLES[ADAM],
    "adam-cosine": {"color": "#999999", "marker": "^", "markersize": 4},
}
GROUP_COLOURS = {"peer": "#0072B2", "ours": "#D55E00", "ablation": "#009E73"}

# On these the losses of different optimizers lie decades apart.
LOGARITHMIC: tuple[Kind, ...] = ("differential", "variational", "fit", "convex")
OTHERS = tuple(kind for kind in KINDS if kind not in (*NETWORKS, "convex"))


def plots(scores: Scores) -> dict[str, Figure]:
    """Each figure that there are results for, by name."""
    pages = [
        ("learning_rate", _against_rate, NETWORKS),
        ("learning_rate_others", _against_rate, OTHERS),
        ("learning_rate_convex", _against_rate, ("convex",)),
        ("curves", _curves, (*NETWORKS, "fine-tuning", "reinforcement", "differential")),
        ("summary", _summary, KINDS),
    ]
    return {
        name: draw(scores, tasks)
        for name, draw, kinds in pages
        if (tasks := scores.tasks("held-out", kinds))
    }


def _against_rate(scores: Scores, tasks: list[str]) -> Figure:
    figure, panels = _panels(scores, tasks)
    for task, axes in panels.items():
        levels = []
        for recipe, style in RECIPE_STYLES.items():
            if (task, recipe) in scores.records:
                grid = scores.grid(task, recipe)
                # An overflow leaves by the top edge.
                losses = np.minimum([finals.mean() for finals in grid.values()], 1e30)
                axes.plot(list(grid), losses, label=recipe, **style)
                levels.append(losses.min())
        for method in PRESETS:
            finals, style = scores.finals(task, method), STYLES[method]
            if np.isfinite(finals).all():
                axes.axhline(finals.mean(), label=f"{method}, untuned", **style)
                axes.axhspan(finals.min(), finals.max(), color=style["color"], alpha=0.12, lw=0)
                levels.append(finals.mean())
        axes.set(xscale="log", xlabel="Adam's learning rate")
        axes.tick_params(which="minor", labelbottom=False, labelleft=False)
        if scores.kind(task) in LOGARITHMIC:
            axes.set_ylim(min(levels) / 2, max(levels) * 30)
        else:
            # Show every line, and Adam's loss up to a decade below its best rate.
            losses = [finals.mean() for finals in scores.grid(task, ADAM).values()]
            top = max(*levels, losses[max(np.argmin(losses) - 2, 0)])
            margin = 0.1 * (top - min(levels)) or 0.1
            axes.set_ylim(min(levels) - margin, top + 5 * margin)
    return _finish(figure)


def _curves(scores: Scores, tasks: list[str]) -> Figure:
    figure, panels = _panels(scores, tasks)
    for task, axes in panels.items():
        for method, style in STYLES.items():
            if record := scores.records.get((task, method)):
                # The untrained loss would squash the rest of the curve.
                steps = np.multiply(CHECKPOINTS[1:], record["steps"])
                axes.plot(steps, scores.curves(task, method).mean(0)[1:], label=method, **style)
        axes.set_xlabel("Step")
    return _finish(figure)


def _summary(scores: Scores, tasks: list[str]) -> Figure:
    methods = scores.methods[::-1]
    halves = {
        "Networks, fine-tuning and RL": ([0.5, 0.7, 1, 1.5, 2], False),
        "Equations, inference, fits and convex": ([0.001, 0.01, 0.1, 1, 10, 100, 1000], True),
    }
    figure = Figure(figsize=(10, 1.2 + 0.25 * len(methods)), layout="constrained")
    for title, axes in zip(halves, figure.subplots(1, 2, sharey=True), strict=True):
        ticks, logarithmic = halves[title]
        half = [task for task in tasks if (scores.kind(task) in LOGARITHMIC) == logarithmic]
        for row, method in enumerate(methods):
            colour = GROUP_COLOURS[METHODS[method].group] if method in METHODS else "#333333"
            done = scores.measured(half, method)
            each = np.array([scores.ratio([task], method) for task in done])
            axes.plot(each, [row] * len(each), "|", color=colour, alpha=0.5)
            fill = "full" if done == half else "none"
            axes.plot(scores.ratio(done, method), row, "o", color=colour, fillstyle=fill)
            edge = {"transform": axes.get_yaxis_transform(), "va": "center"}
            if np.any(each > ticks[-1]):
                axes.text(0.99, row, "→", ha="right", **edge)
            if np.any(each < ticks[0]):
                axes.text(0.01, row, "←", **edge)
        axes.axvline(1, color="#999999", linewidth=1, zorder=0)
        axes.set_xscale("log", subs=[])
        axes.set(title=title, xticks=ticks, xlim=(ticks[0], ticks[-1]))
        axes.xaxis.set_major_formatter("{x:g}")
        axes.set_yticks(range(len(methods)), map(label, methods))
        axes.grid(axis="y", alpha=0.2)
    figure.supxlabel(
        "Loss over strong Adam's. Ticks: held-out tasks. Dot: geometric mean, hollow if of only"
        " some tasks. Arrow: more beyond the edge.",
        size="medium",
    )
    return figure


def _panels(scores: Scores, tasks: list[str]) -> tuple[Figure, dict[str, Axes]]:
    rows = math.ceil(len(tasks) / 5)
    columns = math.ceil(len(tasks) / rows)
    figure = Figure(figsize=(max(3 * columns, 10), 2.9 * rows + 0.5), layout="constrained")
    panels = {task: figure.add_subplot(rows, columns, i + 1) for i, task in enumerate(tasks)}
    for task, axes in panels.items():
        kind = scores.kind(task)
        axes.set_title(task + " (1 / return)" * (kind == "reinforcement"), size="medium")
        axes.set_yscale("log" if kind in LOGARITHMIC else "linear")
        axes.spines[["top", "right"]].set_visible(False)
    return figure, panels


def _finish(figure: Figure) -> Figure:
    lines = {line.get_label(): line for axes in figure.axes for line in axes.lines}
    figure.legend(lines.values(), lines, loc="outside upper center", ncols=4, frameon=False)
    figure.supylabel("Loss", size="medium")
    return figure
