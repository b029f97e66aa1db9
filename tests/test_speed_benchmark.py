"""The speed benchmark trains for real, and reports what it measured."""

import optax
import pytest

from benchmarks.speed import timing
from benchmarks.speed.loops import Loop
from benchmarks.speed.report import AUTO, GIVEN, LEARNED, LIGHT, report


@pytest.mark.parametrize("options", [{}, {"steps": 3, "seeds": 2}])
def test_a_call_takes_the_loops_steps(options):
    loop, opt = Loop((4, 3, 1), batch=2, **options), optax.adam(0.1)
    params, state = loop.program(opt)(loop.start(opt), loop.batches(1))
    assert (state[0].count == loop.steps).all()
    assert (params[-1]["bias"] != 0).all()


def test_the_report_takes_geometric_means_and_names_the_misses():
    def loop(learned):
        steps = {"adam": 1, "cocob": 2, LEARNED: learned, GIVEN: 1}
        steps |= {"mechanize(adam)": 3, LIGHT: 2, AUTO: 5}
        return {name: timing.Timing(step, 1, 16, 0) for name, step in steps.items()}

    tables = report({"one": loop(0.25), "other": loop(4)})
    assert "over cocob's | at least 1.1 | 2.00 | met" in tables
    assert "worst loop | at least 0.7 | 0.50 | missed" in tables
    assert "mechanize's | at least 1.2 | 1.50 | met" in tables
    assert "parameter | at most 8 | 16.00 | missed" in tables
