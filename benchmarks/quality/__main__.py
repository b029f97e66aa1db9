"""Measure what the results file lacks, then write the tables and plots.

Stop it at any time and run it again to resume. Processes with disjoint filters can run at once.
"""

import argparse
from collections.abc import Sequence
from pathlib import Path

from tqdm import tqdm

from benchmarks.quality import records, storage
from benchmarks.quality.methods import ADAM, METHODS, RECIPES
from benchmarks.quality.race import race
from benchmarks.quality.report import report
from benchmarks.quality.scores import Scores
from benchmarks.quality.sweep import measure
from benchmarks.quality.task import KINDS, NETWORKS, SPLITS, Task
from benchmarks.quality.tasks import TASKS

QUICK_TASKS = [
    "tabular-mlp",
    "batchnorm-digits",
    "burgers-pinn",
    "gaussian-process",
    "diabetes-squares-std-b1",
]
QUICK_METHODS = ["adam-linear", "kt_adam(T)", "auto(T)"]


def main(argv: Sequence[str] | None = None) -> None:
    parser = _parser()
    args = parser.parse_args(argv)
    folder = args.output or (storage.OUTPUT / "quick" if args.quick else None)
    results = (folder or storage.ROOT / "benchmarks" / "results") / "quality.jsonl"
    images = folder or storage.ROOT / "docs" / "images"

    if not args.report:
        jobs = _jobs(args)
        if not jobs:
            parser.error("the filters leave no method on any task")
        done = Scores(results).records
        if args.race and (untuned := [t.name for t, _ in jobs if (t.name, ADAM) not in done]):
            parser.error(f"tune Adam first: --methods adam --tasks {' '.join(untuned)}")
        if not args.race:  # The race reports the time that compiling really takes.
            storage.cache_compiled_programs()
        todo = [(task, name) for task, name in jobs if args.redo or (task.name, name) not in done]
        progress = tqdm(todo, initial=len(jobs) - len(todo), total=len(jobs))
        for task, name in progress:
            progress.set_description(f"{name} on {task.name}")
            rivals = {name: done[task.name, name] for name in RECIPES if (task.name, name) in done}
            record = race(task, rivals) if args.race else measure(task, name)
            records.append(results, record)

    if not results.exists():
        parser.error(f"{results} does not exist: run without --report first")
    report(results, images)
    print(f"Tables are in {results.parent} and plots in {images}.")


def _jobs(args: argparse.Namespace) -> list[tuple[Task, str]]:
    wanted = set(args.tasks or (QUICK_TASKS if args.quick else TASKS))
    tasks = [
        t for t in TASKS.values() if {t.name, t.kind} & wanted and args.split in (None, t.split)
    ]
    if args.race:
        return [(task, records.RACE) for task in tasks if task.kind in NETWORKS]
    wanted = set(args.methods or (QUICK_METHODS if args.quick else METHODS))
    names = [name for name, method in METHODS.items() if {name, method.group} & wanted]
    return [(task, name) for name in names for task in tasks if METHODS[name].applies(task)]


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("python -m benchmarks.quality", description=__doc__)
    groups = dict.fromkeys(method.group for method in METHODS.values())
    for flag, choices in (("--tasks", [*KINDS, *TASKS]), ("--methods", [*groups, *METHODS])):
        parser.add_argument(flag, nargs="+", choices=choices, metavar="NAME", help="%(choices)s")
    parser.add_argument("--split", choices=SPLITS)
    parser.add_argument("--redo", action="store_true", help="measure the selection again")
    parser.add_argument(
        "--quick", action="store_true", help="a minute of dev tasks, kept in output/"
    )
    parser.add_argument("--output", type=Path, help="another folder for results, tables and plots")
    step = parser.add_mutually_exclusive_group()
    step.add_argument("--report", action="store_true", help="only write the tables and plots")
    step.add_argument("--race", action="store_true", help="time auto against Adam and Muon")
    return parser


if __name__ == "__main__":
    main()
