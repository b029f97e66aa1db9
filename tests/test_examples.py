"""Runs every example in an empty folder, and checks its result and its plot."""

import os
import re
import runpy
import subprocess
import sys
from pathlib import Path

import matplotlib
import numpy as np
import pytest
from matplotlib.image import imread
from scipy.special import expit
from sklearn.datasets import load_breast_cancer, load_wine
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import log_loss
from sklearn.preprocessing import scale

matplotlib.use("Agg")

ROOT = Path(__file__).parents[1]
EXAMPLES = ROOT / "examples"


@pytest.fixture
def script(request, tmp_path, monkeypatch):
    """The example that the test is named after. It must leave a plot that is not blank."""
    name = request.node.name.removeprefix("test_")
    monkeypatch.chdir(tmp_path)
    yield EXAMPLES / f"{name}.py"
    assert imread(tmp_path / "output" / f"{name}.png").std() > 0


@pytest.fixture
def main(script):
    return runpy.run_path(str(script))["main"]


def number_after(label, text):
    return float(re.search(re.escape(label) + r"\s*([-+.e\d]+)", text)[1])


def test_every_example_has_a_test():
    names = {path.stem for path in EXAMPLES.glob("*.py")}
    assert "quickstart" in names
    assert {name for name in names if f"test_{name}" not in globals()} == set()


def test_quickstart(main):
    auto_loss, adam_losses = main(steps=300)
    first, *between, last = adam_losses.values()
    assert auto_loss < min(between) < min(first, last) / 2


def test_chaining(main):
    log = main(steps=500)
    x, y = load_breast_cancer(return_X_y=True)
    x = scale(x)
    exact = LogisticRegression(alpha=0.01 * len(y), tol=1e-8).fit(x, y)
    least = log_loss(y, expit(exact.decision_function(x))) + 0.005 * np.sum(exact.coef_**2)
    assert least <= log["eval_params"][-1] < 1.03 * least
    assert log["eval_params"][-1] != log["params"][-1]
    assert log["count"][-1] == len(log["count"]) / 4 == 500


def test_many_seeds(main):
    final = main(seeds=20)[:, -1]
    x, y = load_wine(return_X_y=True)
    x = scale(x)
    exact = LogisticRegression(alpha=0.01 * len(y), fit_intercept=False, tol=1e-8).fit(x, y)
    least = log_loss(y, exact.predict_proba(x)) + 0.005 * np.sum(exact.coef_**2)
    assert len(set(final)) == 20
    assert least <= final.min() and final.max() < 1.25 * least


def test_constrained_fit(main):
    solutions = main()
    exact = solutions["exact (LARS)"]
    assert np.abs(exact).sum() == pytest.approx(0.8)
    np.testing.assert_allclose(solutions["constrained(kt())"], exact, atol=1e-4)
    assert np.linalg.norm(solutions["kt(), then project"] - exact) > 0.05


def test_forecasters(main):
    errors = main()
    blend, own = errors.pop("experts, blend's gradient"), errors.pop("experts, own errors")
    assert blend < errors.pop("plain mean")
    assert own < min(errors.values())


def test_changing_forecasters(main):
    errors = main()
    best = errors["the best blend, knowing the noise"]
    assert best < errors["tracking(experts())"] < min(1.3 * best, errors["experts()"])


def test_prediction_intervals(main):
    results = main()
    coverage, worst_coverage, loss = results.pop("tracking(kt())")
    assert abs(coverage - 0.9) < 0.015 and worst_coverage >= 0.75
    assert loss < 1.05 * min(loss for _, _, loss in results.values())
    assert results["descent at 0.02"][1] < 0.6 and results["descent at 2.0"][2] > 1.2 * loss


@pytest.mark.optimised
def test_transformer_nnx(main):
    losses = main(steps=120, adam_rates=[0.01])
    assert set(losses) == {"auto", "Adam 0.01"}
    # Character frequencies alone give about 3.2; seeing the next character would give nearly 0.
    assert all(1.5 < loss < 2.9 for loss in losses.values())


def test_cnn_equinox(main):
    results = main(steps=150, adam_rates=[0.03])
    assert results["auto"][1] > 0.94
    assert results["Adam 0.03"][1] > 0.9


def run_apart(*arguments):
    """In a new process, because the number of devices is fixed once JAX has started."""
    environment = {**os.environ, "PYTHONPATH": str(ROOT), "MPLBACKEND": "Agg"}
    command = [sys.executable, *arguments]
    run = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert run.returncode == 0, run.stderr
    return run


def test_stacked_transformer(script):
    call = f"import runpy; runpy.run_path({str(script)!r})['main'](steps=30, adam_rates=[0.01])"
    text = run_apart("-c", call).stdout
    assert 1.5 < number_after("auto:", text) < number_after("Adam 0.01:", text) < 3.2


@pytest.mark.optimised
def test_finetune_minilm(main):
    curves = main(steps=30, layers=1, adam_rates=[3e-4])
    assert curves["auto"][30] < curves["Adam 0.0003"][30] < curves["auto"][0]


def test_sharded_checkpoint(script):
    run = run_apart(script)
    assert run.stdout.count("'model'") == run.stdout.count("on 8 devices") == 2
    assert number_after("at first,", run.stdout) < 0.3
    assert number_after("uninterrupted weights:", run.stdout) == 0


def test_lecture_figure(main, capsys):
    main()
    rows = (line.split("mean loss") for line in capsys.readouterr().out.splitlines())
    losses = {name.strip(): float(loss) for name, loss in rows}
    assert losses["rate 0.02"] == pytest.approx(10 - 0.02 * 199 / 2)
    assert losses["rate 0.7"] < losses["KT"] < losses["rate 0.07"]


def test_oracle_tuning(main, capsys):
    main()
    text = capsys.readouterr().out
    assert number_after("With alpha = 1:", text) == pytest.approx(50.005)
    assert 1 < number_after("With KT, untuned:", text) < 10


def test_regret_bounds(main, capsys):
    main()
    at_100 = re.findall(r"T = 100:\s*(\S+)", capsys.readouterr().out)
    lecture, lambert, exact, measured, lower = map(float, at_100)
    assert lecture > lambert > exact >= measured > lower
    assert (exact, measured) == pytest.approx((312.0526, 312.0445), abs=2e-3)
