"""Run `python -m benchmarks.tracking`. It writes benchmarks/results/tracking_*.md."""

from typing import NamedTuple

import numpy as np
import optax
from scipy.stats import gmean

import optax_kt
from benchmarks.markdown import table
from benchmarks.quality.storage import ROOT
from benchmarks.tracking import streams
from benchmarks.tracking.scores import best_peer, score

RESULTS = ROOT / "benchmarks" / "results"


class Result(NamedTuple):
    """The scores have one entry for each seed."""

    stream: str
    family: str
    peer_name: str
    peer: np.ndarray
    unwrapped: np.ndarray
    tracking: np.ndarray

    @property
    def ratio(self) -> float:
        return float(self.tracking.mean() / self.peer.mean())


def tracking_kt() -> optax.GradientTransformation:
    return optax_kt.tracking(optax_kt.kt())


def tracking_experts() -> optax.GradientTransformation:
    return optax_kt.tracking(optax_kt.experts())


def measure(name: str, stream: streams.Stream) -> Result:
    family, builds = "kt", (optax_kt.kt, tracking_kt)
    if isinstance(stream, streams.Advice):
        family, builds = "experts", (optax_kt.experts, tracking_experts)
    return Result(name, family, *best_peer(stream), *(np.array(score(b, stream)) for b in builds))


def _figure(scores: np.ndarray) -> str:
    mean = scores.mean()
    return f"{mean:,.0f}" if mean >= 100 else f"{mean:.3g}"


def details(results: list[Result]) -> str:
    def row(result: Result) -> list[str]:
        ratios = result.tracking / result.peer
        seeds = f"{ratios.min():.2f} to {ratios.max():.2f}" if len(ratios) > 1 else ""
        scores = map(_figure, (result.peer, result.unwrapped, result.tracking))
        names = f"`{result.family}()`: {result.stream}", result.peer_name
        return [*names, *scores, f"{result.ratio:.2f}", seeds]

    header = "Stream", "Best peer", "Its score", "Unwrapped", "`tracking`", "Over the peer", "Seeds"
    return table(header, map(row, results))


def summary(parts: dict[str, list[Result]]) -> str:
    def row(name: str, results: list[Result]) -> list[str]:
        ratios = [result.ratio for result in results]
        unwrapped = [result.unwrapped.mean() / result.peer.mean() for result in results]
        still = [r.tracking.mean() / r.unwrapped.mean() for r in results if "fixed" in r.stream]
        figures = gmean(unwrapped), gmean(ratios), max(ratios), max(still)
        return [f"{name} ({len(results)})", *(f"{figure:.2f}" for figure in figures)]

    rows = []
    for part, results in parts.items():
        for family in ("kt", "experts"):
            rows.append(row(f"{part}, `{family}()`", [r for r in results if r.family == family]))
        rows.append(row(f"{part}, all", results))
    header = "Unwrapped, mean", "`tracking`, mean", "`tracking`, worst", "Fixed, over unwrapped"
    return table(("Streams", *header), rows)


def main() -> None:
    parts = {"Development": streams.development(), "Held out": streams.held_out()}
    results = {part: [measure(*item) for item in named.items()] for part, named in parts.items()}
    reports = {part.lower().replace(" ", "_"): details(rows) for part, rows in results.items()}
    for name, report in (reports | {"summary": summary(results)}).items():
        (RESULTS / f"tracking_{name}.md").write_text(report, "utf-8")
        print(report)


if __name__ == "__main__":
    main()
