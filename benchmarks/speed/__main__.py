"""Times whole training steps in six loops, and writes the tables."""

import argparse
from pathlib import Path

import jax
import optax
from optax import contrib
from tqdm import tqdm

import optax_kt
from benchmarks.speed.loops import LOOPS
from benchmarks.speed.report import report
from benchmarks.speed.timing import measure

T = 10_000
OPTIMIZERS = {
    "adam": optax.adam(1e-3),
    "cocob": contrib.cocob(),
    "mechanize(adam)": contrib.mechanize(optax.adam(1.0)),
    "kt()": optax_kt.kt(),
    "kt(grad_bound=1.0)": optax_kt.kt(grad_bound=1.0),
    "kt_adam(T)": optax_kt.kt_adam(total_steps=T),
    "auto(T)": optax_kt.auto(total_steps=T),
}


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.speed", description=__doc__)
    parser.add_argument("--turns", type=int, default=5, help="turns for each optimizer and loop")
    parser.add_argument("--output", type=Path, default=Path(__file__).parents[1] / "results")
    options = parser.parse_args()

    results = {name: measure(loop, OPTIMIZERS, options.turns) for name, loop in tqdm(LOOPS.items())}
    tables = report(results)
    options.output.mkdir(parents=True, exist_ok=True)
    (options.output / f"speed_{jax.devices()[0].platform}.md").write_text(tables)
    print(tables)


if __name__ == "__main__":
    main()
