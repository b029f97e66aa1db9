"""Runs the hard cases on this library and on optax's learning-rate-free optimizers.

A peer passes a case if it does so in any of its set-ups: with its defaults, or with a warm-up and
cosine decay if it takes a schedule. Each of ours has one set-up.
"""

from pathlib import Path

import optax
from optax import contrib
from tqdm import tqdm

import optax_kt
from benchmarks.markdown import table
from benchmarks.quality.methods import nonzero_start
from tests.problems.cases import CASES, Case, Make

RESULTS = Path(__file__).parents[1] / "results" / "cases.md"


SET_UPS: dict[str, list[Make]] = {
    "kt()": [lambda steps: optax_kt.kt()],
    "kt_adam()": [lambda steps: optax_kt.kt_adam()],
    "auto()": [lambda steps: optax_kt.auto()],
    "auto(T)": [lambda steps: optax_kt.auto(total_steps=steps)],
    "cocob": [lambda steps: contrib.cocob()],
    "prodigy": [
        lambda steps: contrib.prodigy(),
        lambda steps: contrib.prodigy(nonzero_start(steps)),
    ],
    "mechanize(adam)": [
        lambda steps: contrib.mechanize(optax.adam(1.0)),
        lambda steps: contrib.mechanize(optax.adam(nonzero_start(steps))),
    ],
    "dog": [lambda steps: contrib.dog(), lambda steps: contrib.dog(nonzero_start(steps))],
}


def passes(case: Case, make: Make) -> bool:
    try:
        return case.error(make) <= case.tolerance
    except (TypeError, ValueError) as error:  # A refused dtype is a result, not a crash.
        tqdm.write(f"Counted as a failure: {error}"[:200])
        return False


def main() -> None:
    results = {
        name: [any(passes(case, make) for make in makes) for makes in SET_UPS.values()]
        for name, case in tqdm(CASES.items())
    }
    rows = [[name, *("pass" if ok else "**fail**" for ok in row)] for name, row in results.items()]
    totals = [str(sum(column)) for column in zip(*results.values(), strict=True)]
    header = ["Case", *(f"`{name}`" for name in SET_UPS)]
    report = table(header, [*rows, [f"Passed, of {len(CASES)}", *totals]])
    RESULTS.write_text(report)
    print(report)


if __name__ == "__main__":
    main()
