"""The speed tables."""

from statistics import geometric_mean

from benchmarks.markdown import table
from benchmarks.speed.timing import Timing

Results = dict[str, dict[str, Timing]]  # By loop, then by optimizer.

LEARNED, GIVEN, LIGHT, AUTO = "kt()", "kt(grad_bound=1.0)", "kt_adam(T)", "auto(T)"


def _ratios(results: Results, field: str, name: str, peer: str) -> list[float]:
    return [getattr(loop[name], field) / getattr(loop[peer], field) for loop in results.values()]


def _targets(results: Results) -> str:
    def mean(field: str, name: str, peer: str) -> float:
        return geometric_mean(_ratios(results, field, name, peer))

    def state(name: str) -> float:
        return min(loop[name].state for loop in results.values())

    at_least = [
        (f"`{LEARNED}`: speed over cocob's", 1.1, mean("step", "cocob", LEARNED)),
        ("The same, in its worst loop", 0.7, min(_ratios(results, "step", "cocob", LEARNED))),
        (f"`{GIVEN}`: speed over Adam's", 0.95, mean("step", "adam", GIVEN)),
        (f"`{LIGHT}`: speed over mechanize's", 1.2, mean("step", "mechanize(adam)", LIGHT)),
    ]
    at_most = [
        (f"`{LEARNED}`: compile time over Adam's", 2, mean("compile", LEARNED, "adam")),
        (f"`{GIVEN}`: compile time over Adam's", 1.5, mean("compile", GIVEN, "adam")),
        (f"`{LIGHT}`: compile time over Adam's", 3, mean("compile", LIGHT, "adam")),
        (f"`{AUTO}`: compile time over Adam's", 4, mean("compile", AUTO, "adam")),
        (f"`{LEARNED}`: bytes of state for each parameter", 16, state(LEARNED)),
        (f"`{GIVEN}`: bytes of state for each parameter", 8, state(GIVEN)),
    ]
    rows = [
        [what, f"{words} {goal}", f"{x:.2f}", "met" if sign * round(x - goal, 2) >= 0 else "missed"]
        for words, sign, targets in (("at least", 1, at_least), ("at most", -1, at_most))
        for what, goal, x in targets
    ]
    return table(["Measure", "Target", "Measured", "Result"], rows)


def _over_adam(results: Results, title: str, field: str, unit: str, scale: float) -> str:
    adam = [f"{scale * getattr(loop['adam'], field):,.1f}" for loop in results.values()]
    rows = [[f"`adam`, in {unit}", *adam, ""]]
    for name in next(iter(results.values())):
        if name != "adam":
            ratios = _ratios(results, field, name, "adam")
            rows.append([f"`{name}`", *(f"{x:.2f}" for x in (*ratios, geometric_mean(ratios)))])
    return table([title, *results, "Geometric mean"], rows)


def report(results: Results) -> str:
    """Memory is that of the last loop, whose model is the largest."""
    memory = [
        [f"`{name}`", f"{timing.state:.1f}", f"{timing.temporary:.1f}"]
        for name, timing in list(results.values())[-1].items()
    ]
    return "\n".join(
        [
            _targets(results),
            _over_adam(results, "Step time over Adam's", "step", "µs", 1e6),
            _over_adam(results, "Compile time over Adam's", "compile", "seconds", 1),
            table(["Bytes for each of 6M parameters", "State", "Temporaries"], memory),
        ]
    )
