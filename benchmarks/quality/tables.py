"""Markdown tables of the results."""

from collections.abc import Sequence

import numpy as np

from benchmarks.markdown import table
from benchmarks.quality import records
from benchmarks.quality.methods import ADAM, METHODS, MUON, RECIPES
from benchmarks.quality.scores import Scores, spread
from benchmarks.quality.targets import TARGETS, Verdict
from benchmarks.quality.task import KINDS, NETWORKS, SPLITS, Split

MISSING = "n/a"
MAIN = (MUON, "auto(T)", "auto(T/2)", "auto()", "kt_adam(T)", "kt_adam()")


def tables(scores: Scores) -> dict[str, str]:
    """Each page of tables by name."""
    pages = {
        "targets": _targets(scores),
        "divergences": _divergences(scores),
        "baselines": _baselines(scores),
        "race": _race(scores),
    }
    others = [method for method in scores.methods if method not in (ADAM, *MAIN)]
    for split in SPLITS:
        suffix = split.replace("-", "_")
        pages[f"summary_{suffix}"] = _summary(scores, split)
        pages[f"tasks_{suffix}"] = _per_task(scores, split, MAIN)
        pages[f"others_{suffix}"] = _per_task(scores, split, others)
    return pages


def label(method: str) -> str:
    """A method's name, with a note if its rate was tuned."""
    return f"{method}, tuned" if method in METHODS and METHODS[method].tuned else method


def _summary(scores: Scores, split: Split) -> str:
    every = scores.tasks(split)
    families = {kind: tasks for kind in KINDS if (tasks := scores.tasks(split, [kind]))}

    def mean(tasks: list[str], method: str) -> str:
        done = scores.measured(tasks, method)
        partial = f" ({len(done)})" if 0 < len(done) < len(tasks) else ""
        return _number(scores.ratio(done, method)) + partial

    def worst(method: str) -> str:
        task = max(scores.measured(every, method), key=lambda task: scores.ratio([task], method))
        return f"{_number(scores.ratio([task], method))} {task}"

    columns = {**families, "all": every}
    rows = [
        [_name(method), *(mean(tasks, method) for tasks in columns.values()), worst(method)]
        for method in scores.methods
        if method != ADAM and scores.measured(every, method)
    ]
    header = [f"{name.capitalize()} ({len(tasks)})" for name, tasks in columns.items()]
    return table(["Optimizer", *header, "Worst task"], rows) + (
        f"\nLoss over strong Adam's on the {split} tasks, as a geometric mean. Lower is better."
        " Brackets count the tasks, in a cell only if the optimizer was not run on all of them.\n"
    )


def _per_task(scores: Scores, split: Split, methods: Sequence[str]) -> str:
    methods = [method for method in methods if scores.measured(scores.tasks(split), method)]

    def cell(task: str, method: str) -> str:
        ratios = scores.finals(task, method) / scores.loss(task, ADAM)
        return _figure(ratios) + "†" * scores.diverged(task, method)

    rows = []
    for kind in KINDS:
        if tasks := scores.tasks(split, [kind]):
            means = (_number(scores.ratio(tasks, method)) for method in methods)
            rows.append([f"**{kind.capitalize()}**", "", *(f"**{mean}**" for mean in means)])
            rows += [
                [task, _absolute(scores, task, ADAM), *(cell(task, method) for method in methods)]
                for task in tasks
            ]
    return table(["Task", "Strong Adam's loss", *map(_name, methods)], rows) + (
        "\nLoss over strong Adam's: mean ± standard deviation over seeds, and each family's"
        " geometric mean. In reinforcement learning the loss is one over the return. Each † is a"
        " run that diverged.\n"
    )


def _baselines(scores: Scores) -> str:
    recipes = [recipe for pair in RECIPES.values() for recipe in pair]

    def cell(task: str, method: str) -> str:
        if (task, method) not in scores.records:
            return MISSING
        rates = ", ".join(f"{rate:g}" for rate in np.ravel(scores.records[task, method]["rate"]))
        return f"{_absolute(scores, task, method)} at {rates}"

    rows = [
        [task, split, f"{scores.records[task, ADAM]['steps']}", *(cell(task, m) for m in recipes)]
        for split in SPLITS
        for task in scores.tasks(split)
    ]
    return table(["Task", "Split", "Steps, T", *map("`{}`".format, recipes)], rows) + (
        "\nEach recipe's loss at its best rate. Two rates are the body's and the head's.\n"
    )


def _divergences(scores: Scores) -> str:
    rows = []
    for method in scores.methods:
        tasks = scores.measured(scores.tasks(), method)
        counts = {task: count for task in tasks if (count := scores.diverged(task, method))}
        finals = np.concatenate([[], *(scores.finals(task, method) for task in tasks)])
        where = ", ".join(f"{task} ({count})" for task, count in counts.items())
        totals = len(finals), sum(counts.values()), np.isinf(finals).sum()
        rows.append([_name(method), *map(str, totals), where])
    return table(["Optimizer", "Runs", "Diverged", "Of those, not finite", "Where"], rows) + (
        "\nA run has diverged if it overflowed or ended above its starting loss. Tuned optimizers"
        " are counted at their best rate only.\n"
    )


def _targets(scores: Scores) -> str:
    def cell(verdict: Verdict) -> str:
        met, missed, unmeasured = verdict
        if not met and not missed:
            return MISSING
        text = f"{len(met)} of {len(met) + len(missed)}"
        if unmeasured:
            text += f", {len(unmeasured)} not measured"
        if missed:
            return f"{text}: **missed** on {', '.join(missed)}"
        return text if unmeasured else f"{text}: met"

    rows = [[t.claim, *(cell(t.judge(scores, split)) for split in SPLITS)] for t in TARGETS]
    return table(["Target, on every task", *map(str.capitalize, SPLITS)], rows) + (
        "\nThe spread is the baseline's standard deviation over seeds. Networks include the"
        " normalisation and language families.\n"
    )


def _race(scores: Scores) -> str:
    rows = []
    for split in SPLITS:
        for task in scores.measured(scores.tasks(split, NETWORKS), records.RACE):
            for name, heat in scores.records[task, records.RACE]["heats"].items():
                rival, auto = runs = heat["rival"], heat["ours"]
                sooner = rival["seconds"] / auto["seconds"]
                rows.append(
                    [
                        f"{task} ({split})",
                        f"{name}, {rival['loss']:.4g}",
                        *(str(run["steps"]) for run in runs),
                        *(f"{run['seconds']:.2f} + {run['compile_seconds']:.1f}" for run in runs),
                        f"{sooner:.2f}" if heat["reached"] else "not reached",
                    ]
                )
    costs = [f"{unit}, {who}" for unit in ("Steps", "Seconds") for who in ("rival", "`auto`")]
    return table(["Task", "Rival and its loss", *costs, "Times sooner"], rows) + (
        "\nThe shortest run of `auto` tried that reaches the rival's final loss, beside the rival's"
        " single best run. Seconds are training + compilation; the last column is of training.\n"
    )


def _name(method: str) -> str:
    if method in RECIPES:
        return method[0].upper() + method[1:]
    name, comma, note = label(method).partition(",")
    return f"`{name}`{comma}{note}"


def _absolute(scores: Scores, task: str, method: str) -> str:
    finals = scores.finals(task, method)
    returns = scores.kind(task) == "reinforcement" and np.isfinite(finals).all()
    return f"return {_figure(1 / finals)}" if returns else _figure(finals)


def _figure(per_seed: np.ndarray) -> str:
    mean = per_seed.mean()
    if not np.isfinite(mean):
        return _number(mean)
    style = _style(mean)
    return f"{mean:{style}} ±{spread(per_seed):{'.0e' if 'e' in style else style}}"


def _number(value: float) -> str:
    if not np.isfinite(value):
        return MISSING if np.isnan(value) else "∞"
    return f"{value:{_style(value)}}"


def _style(value: float) -> str:
    """About three significant digits."""
    if not 1e-3 <= value < 1e4:
        return ".1e"
    return f".{int(np.clip(2 - np.floor(np.log10(value)), 0, 4)) + (1 <= value < 2)}f"
