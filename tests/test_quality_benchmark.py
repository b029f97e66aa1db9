"""The quality benchmark measures and scores as it says it does."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import scipy.integrate
import scipy.optimize

from benchmarks.quality import convex, odes, pinns, records, storage, transformer
from benchmarks.quality.__main__ import QUICK_TASKS, main
from benchmarks.quality.methods import ADAM, METHODS, PRESETS, muon_axes, two_rates
from benchmarks.quality.plots import plots
from benchmarks.quality.race import race
from benchmarks.quality.scores import Scores
from benchmarks.quality.sweep import measure, search
from benchmarks.quality.tables import tables
from benchmarks.quality.targets import TARGETS
from benchmarks.quality.task import KINDS, SPLITS, Task
from benchmarks.quality.tasks import TASKS
from benchmarks.quality.training import CHECKPOINTS, train
from tests.problems import cartpole, fortunes, layers, ppo
from tests.problems.loops import Carry, Loop, Problem, Run, fit
from tests.problems.schedules import warmup_linear


def square(params, key=None):
    return params["x"] ** 2 / 2


PARABOLA = Task(
    "parabola",
    "network",
    "dev",
    20,
    lambda: Problem(lambda key: {"x": jnp.ones(())}, square, square),
)


def record(task, method, finals, kind="convex", split="dev", rate=0.1):
    return {
        "task": task,
        "method": method,
        "kind": kind,
        "split": split,
        "steps": 100,
        "rate": rate,
        "curves": [[10.0] * (len(CHECKPOINTS) - 1) + [final] for final in finals],
        "grid": [[rate, finals]],
    }


def score(folder, *lines):
    for line in lines:
        records.append(folder / "quality.jsonl", line)
    return Scores(folder / "quality.jsonl")


def test_every_family_has_both_splits_and_quick_keeps_to_dev():
    assert {(t.kind, t.split) for t in TASKS.values()} == {(k, s) for k in KINDS for s in SPLITS}
    assert {TASKS[name].split for name in QUICK_TASKS} == {"dev"}
    assert not set(fortunes.DEV) & set(fortunes.HELD_OUT)


def test_convex_halves_share_no_data_and_cover_every_loss():
    held_out, dev = (
        [t.name.split("-") for t in TASKS.values() if (t.kind, t.split) == ("convex", split)]
        for split in SPLITS
    )
    assert not {name[0] for name in held_out} & {name[0] for name in dev}
    for half in (held_out, dev):
        assert {name[1] for name in half} == {"logistic", "softmax", "squares", "absolute"}


@pytest.mark.parametrize("loss", ["logistic", "softmax", "squares", "absolute"])
def test_minimum_agrees_with_another_solver(loss):
    rng = np.random.default_rng(0)
    outputs = 3 if loss == "softmax" else 1
    x = rng.normal(size=(40, 1))
    y = np.digitize(x[:, 0], [0, 1] if loss == "softmax" else [0])  # Separable: L2 must agree.

    @jax.jit
    def objective(w):
        return convex.objective(loss, {"kernel": w[None, :outputs], "bias": w[outputs:]}, x, y)

    with jax.enable_x64():
        other = scipy.optimize.minimize(
            objective,
            np.ones(2 * outputs),
            method="Nelder-Mead",
            tol=1e-9,
            options={"maxiter": 5000},
        )
    assert convex.minimum.func(loss, x, y) == pytest.approx(other.fun, abs=1e-6)


@pytest.mark.parametrize("stride", [1, 2])
def test_convolution_matches_lax(stride):
    rng = np.random.default_rng(0)
    x, kernel = rng.normal(size=(2, 7, 7, 3)), rng.normal(size=(3, 3, 3, 4))
    expected = jax.lax.conv_general_dilated(
        x, kernel, (stride, stride), [(1, 1)] * 2, dimension_numbers=("NHWC", "HWIO", "NHWC")
    )
    actual = jax.jit(layers.conv3x3, static_argnums=2)(
        {"kernel": kernel, "bias": np.zeros(4)}, x, stride
    )
    np.testing.assert_allclose(actual, expected, atol=1e-4)


def test_attention_cannot_see_the_future():
    rng = np.random.default_rng(0)
    shapes = jax.eval_shape(lambda: transformer.init(jax.random.key(0), 8, head_axis=True))
    block = jax.tree.map(lambda leaf: rng.normal(size=leaf.shape), shapes["blocks"][0])
    x = jnp.asarray(rng.normal(size=(transformer.CONTEXT, 8)))
    attend = jax.jit(transformer._attention)
    np.testing.assert_array_equal(attend(block, x)[:-1], attend(block, x.at[-1].add(1))[:-1])


def test_stacked_blocks_match_separate_ones_and_stay_separate_for_muon():
    rng = np.random.default_rng(0)
    shapes = jax.eval_shape(lambda: transformer.init_stacked(jax.random.key(0), 8, True, 2))
    stacked = jax.tree.map(lambda leaf: 0.3 * rng.normal(size=leaf.shape), shapes)
    separate = {name: part for name, part in stacked.items() if name != "stack"}
    separate["blocks"] = [jax.tree.map(lambda x, i=i: x[i], stacked["stack"]) for i in range(2)]
    windows = rng.integers(0, 96, (2, transformer.CONTEXT + 1))
    loss = jax.jit(transformer.loss)
    np.testing.assert_allclose(loss(stacked, windows), loss(separate, windows), rtol=1e-5)
    axes = muon_axes(stacked)["stack"]
    assert (axes["query"]["kernel"], axes["out"]["kernel"]) == (((1,), (2, 3)), ((1, 2), (3,)))


@pytest.mark.parametrize("length", [0.5, 1.0])
def test_cartpole_obeys_lagranges_equations(length):
    observation, force = np.array([0.3, -1.0, 0.15, 2.0]), 10.0
    _, speed, angle, spin = observation
    arm = 0.1 * length  # The pole is a uniform rod of mass 0.1, on a cart of mass 1.
    inertia = [[1.1, arm * np.cos(angle)], [arm * np.cos(angle), 4 / 3 * arm * length]]
    forces = [force + arm * spin**2 * np.sin(angle), arm * 9.8 * np.sin(angle)]
    push, turn = np.linalg.solve(inertia, forces)
    actual = jax.jit(cartpole.rates)(observation, force, length)
    np.testing.assert_allclose(actual, [speed, push, spin, turn], rtol=1e-5)


def test_cartpole_ends_restarts_and_tallies_its_episodes():
    # Safe, too tilted, off the track, and out of time.
    observation = np.array([[0, 0, 0.2, 0], [0, 0, 0.21, 0], [-2.41, 0, 0, 0], [1, 0, 0, 0]])
    carts = cartpole.Carts(observation, np.array([5.0, 9, 19, 499]), np.full(4, 2.0), 0.0, 0.0)
    carts, outcome = jax.jit(cartpole.step)(carts, np.array([1, 1, 0, 0]), jax.random.key(0))
    assert outcome.fell.tolist() == [False, True, True, False]
    assert carts.age.tolist() == [6, 0, 0, 0]
    assert np.sign(outcome.observation[:, 1]).tolist() == [1, 1, -1, -1]
    assert np.abs(carts.observation)[1:].max() <= 0.05
    assert carts.total == (2 + 10 + 20 + 500) / 4
    assert np.isnan(jax.jit(cartpole.score)({"x": np.nan}, carts))


def test_advantages_are_discounted_sums_of_surprises_within_an_episode():
    values, done = np.array([3.0, 1.0, 4.0, 2.0]), np.array([False, True, False])
    surprises = [1 + 0.99 * 1 - 3, 1 - 1, 1 + 0.99 * 2 - 4]
    expected = [surprises[0] + 0.99 * 0.95 * surprises[1], *surprises[1:]]
    np.testing.assert_allclose(jax.jit(ppo.advantages)(values, done), expected, atol=1e-6)


def test_pinn_derivatives_match_calculus():
    points = np.random.default_rng(0).normal(size=(5, 2))
    u_xy = pinns.derivative(pinns.derivative(lambda p: jnp.sin(p[:, 0]) * p[:, 1] ** 2, 0), 1)
    expected = 2 * np.cos(points[:, 0]) * points[:, 1]
    np.testing.assert_allclose(jax.jit(u_xy)(points), expected, rtol=1e-5)


def test_ode_solver_matches_scipy():
    def flow(t, y):
        return y * (1 - y) + t / 10

    times = np.linspace(0, 3, 9)
    expected = scipy.integrate.solve_ivp(flow, (0, 3), [0.1], t_eval=times, rtol=1e-9).y.T
    np.testing.assert_allclose(odes.solve(flow, np.array([0.1]), times), expected, rtol=1e-4)


def test_fortunes_are_labelled_by_file_and_their_absence_is_explained(tmp_path, monkeypatch):
    monkeypatch.setattr(fortunes, "FOLDER", tmp_path)
    (tmp_path / "a").write_text("one\n\ttwo\n%\n100% three\n%\n")
    with pytest.raises(FileNotFoundError, match="apt-get install fortunes"):
        fortunes.load(["a", "b"])
    (tmp_path / "b").write_text("four\n%\nfour\n%\n")
    texts, labels = fortunes.load(["a", "b"])
    assert sorted(zip(labels, texts, strict=True)) == [
        (0, "100% three"),
        (0, "one two"),
        (1, "four"),
    ]


@pytest.mark.parametrize(
    "name", ["batchnorm-digits", "svi-wine-raw", "ppo", "dqn", "burgers-pinn", "source-lm"]
)
def test_tasks_trace_with_a_traced_optimizer_and_pass_it_params(name):
    calls = []

    def run(rate, seed):
        def update(grads, params):
            calls.append(params is not None)
            return jax.tree.map(lambda grad: -rate * grad, grads)

        return fit(TASKS[name].problem, optax.stateless(update), 32, seed)[1]

    assert jax.eval_shape(run, 0.1, 0).shape == (1,)
    assert calls == [True]


def test_a_loop_counts_optimizer_steps_and_pools_its_replicas():
    def begin(optimizer, key):
        def advance(carry, index, key):
            return carry._replace(rest=carry.rest + 1)

        start = Carry((), {"x": jax.random.uniform(key)}, 0)
        return Run(start, advance, lambda params, rounds: 1 / (params["x"] * rounds))

    loop = Loop(begin, stride=4, replicas=3)
    params, curve = jax.jit(lambda: fit(loop, optax.identity(), 40, 0, checkpoints=(0.5, 1)))()
    assert len(set(params["x"].tolist())) == 3
    np.testing.assert_allclose(1 / curve, np.mean(params["x"]) * np.array([5, 10]), rtol=1e-5)


def test_linear_schedule_has_its_corners():
    rates = jax.jit(warmup_linear(2.0, 100))(np.array([0, 9, 30, 65, 100]))
    np.testing.assert_allclose(rates, [0.2, 2, 2, 1, 0], atol=1e-6)


def test_train_follows_gradient_descent_compiles_once_and_records_overflow():
    traces = []

    def sgd(rate, steps):
        traces.append(steps)
        return optax.sgd(rate)

    runs = train(PARABOLA, sgd, rates=[0.1, 1e9], seeds=[0, 1])
    expected = 0.9 ** (2 * 20 * np.array(CHECKPOINTS)) / 2
    np.testing.assert_allclose(runs.curve[0], [expected] * 2, rtol=1e-5)
    assert np.isposinf(runs.final[1]).all()
    assert traces == [20]


def test_train_scores_the_methods_own_weights_and_passes_the_tasks_settings():
    def sgd(rate, steps, weight_decay):
        assert weight_decay == 0.1
        return optax.sgd(rate)

    task = dataclasses.replace(PARABOLA, settings={"weight_decay": 0.1})
    assert (train(task, sgd, weights=lambda state, params: {"x": 4.0}).final == 8).all()


@pytest.mark.parametrize(
    "name", [n for n, m in METHODS.items() if m.group in ("adam", "muon", "peer")]
)
def test_every_baseline_is_set_up_to_descend(name):
    method = METHODS[name]

    def clipped(rate, steps):  # As in reinforcement learning.
        return optax.chain(optax.clip_by_global_norm(10), method.factory(rate, steps))

    runs = train(PARABOLA, clipped, 200, [0.01], [0], method.weights)
    assert runs.final.item() < runs.curve[0, 0, 0]


@pytest.mark.parametrize("best", [(-9,), (0,), (7,), (-3, 2)])
def test_search_walks_to_an_interior_best(best):
    tried = []

    def loss(point):
        tried.append(point)
        gaps = np.subtract(point, best)
        return np.abs(gaps).sum() if gaps[0] < 3 or len(best) > 1 else np.inf

    assert search(loss, [(0,) * len(best)]) == best
    around = np.vstack([best + sign * np.eye(len(best), dtype=int) for sign in (-1, 1)])
    assert set(map(tuple, around)) <= set(tried)
    assert len(tried) == len(set(tried))


def test_body_and_head_get_their_own_rates(tmp_path):
    def loss(params, key=None):
        return (params["body"] - 1e-3) ** 2 + (params["head"] - 1) ** 2

    problem = Problem(lambda key: {"body": jnp.zeros(()), "head": jnp.zeros(())}, loss, loss)
    task = Task("pair", "fine-tuning", "held-out", 10, lambda: problem, rates=(1e-2, 1e-2))
    result = measure(task, "adam-linear")
    body, head = result["rate"]
    assert head >= 30 * body
    again = train(task, two_rates(METHODS["adam-linear"].factory), rates=[(body, head)])
    assert score(tmp_path, result).loss("pair", ADAM) == pytest.approx(again.final.mean(), rel=1e-4)
    assert "learning_rate_others" in plots(Scores(tmp_path / "quality.jsonl"))


def test_strong_adam_is_the_better_recipe_on_each_task_and_convex_losses_are_floored(tmp_path):
    scores = score(
        tmp_path,
        record("a", "adam-linear", [0.1, 0.1]),
        record("a", "adam-cosine", [0.01, None]),
        record("b", "adam-linear", [4.0, 4.0]),
        record("b", "adam-cosine", [2.0, 2.0]),
        record("a", "auto(T)", [1e-7, -1e-7]),
        record("b", "auto(T)", [8.0, 8.0]),
    )
    assert scores.ratio(["a", "b"], "auto(T)") == pytest.approx((0.01 * 4) ** 0.5)
    assert "| `auto(T)` | 0.200 | 0.200 | 4.00 b |" in tables(scores)["summary_dev"]


def test_divergences_are_listed_and_gaps_are_marked(tmp_path):
    scores = score(
        tmp_path,
        record("a", "adam-linear", [1.0] * 3),
        record("b", "adam-linear", [1.0] * 3),
        record("a", "auto(T)", [1.0] * 3),
        record("a", "auto(T)", [0.5, 11.0, None]),
    )
    pages = tables(scores)
    assert "| `auto(T)` | 3 | 2 | 1 | a (2) |" in pages["divergences"]
    assert "| ∞ (1) |" in pages["summary_dev"]
    assert "| b | 1.000 ±0.000 | n/a |" in pages["tasks_dev"]
    assert "0 of 1, 1 not measured: **missed** on a" in pages["targets"]


def test_reinforcement_learning_is_shown_as_return(tmp_path):
    scores = score(tmp_path, record("a", "adam-linear", [1 / 200] * 2, "reinforcement"))
    assert "| a | return 200 ±0 |" in tables(scores)["tasks_dev"]


@pytest.mark.parametrize(
    ("finals", "met"),
    [
        ([1.0] * 3, [1, 1, 1, 1, 1, 1, 1]),
        ([1.04] * 3, [1, 1, 1, 1, 1, 0, 0]),
        ([0.1, 1.08, 2.06], [0, 1, 1, 1, 1, 0, 0]),  # Its own spread is no excuse.
        ([1.11] * 3, [0, 1, 0, 0, 0, 0, 0]),
        ([1.0, 1.0, None], [0, 0, 0, 0, 0, 0, 0]),
    ],
)
def test_targets_draw_their_lines(tmp_path, finals, met):
    scores = score(
        tmp_path,
        record("a", "adam-linear", [0.95, 1.0, 1.05], "language"),
        record("a", "muon-cosine", [1.0] * 3, "language"),
        *(record("a", method, finals, "language") for method in (*PRESETS, "auto(T/2)")),
    )
    assert [len(target.judge(scores, "dev").met) for target in TARGETS] == met


def test_race_stops_at_the_first_win(tmp_path):
    halving = dataclasses.replace(METHODS["auto(T)"], factory=lambda _, steps: optax.sgd(0.5))
    halving = dataclasses.replace(halving, weights=lambda state, params: params)
    adam = record("parabola", "adam-linear", [1, 1], kind="network", rate=1e-3)
    result = race(PARABOLA, {"Adam": adam}, method=halving)
    assert result["heats"]["Adam"]["reached"]
    assert "| 20 | 5 |" in tables(score(tmp_path, adam, result))["race"]


def test_command_resumes_redoes_and_reports(tmp_path, monkeypatch):
    monkeypatch.setattr(storage, "cache_compiled_programs", lambda: None)  # It is process-wide.
    monkeypatch.setitem(TASKS, "parabola", dataclasses.replace(PARABOLA, split="held-out"))
    command = ["--output", str(tmp_path), "--tasks", "parabola", "--methods", "adam-linear"]
    main(command)
    assert (tmp_path / "quality_learning_rate.png").exists()
    assert "parabola" in (tmp_path / "quality_tasks_held_out.md").read_text("utf-8")

    monkeypatch.setattr("benchmarks.quality.__main__.report", lambda *paths: None)
    main(command)
    main([*command, "--redo"])
    first, second = (tmp_path / "quality.jsonl").read_text().splitlines()
    assert first == second


@pytest.mark.parametrize(
    "flags",
    [
        ["--race"],
        ["--report"],
        ["--tasks", "cnn", "--split", "held-out"],
        ["--methods", "adan"],
        ["--tasks", "sir", "--methods", "muon"],
    ],
)
def test_command_refuses_what_it_cannot_do(tmp_path, flags):
    with pytest.raises(SystemExit):
        main(["--output", str(tmp_path), *flags])
