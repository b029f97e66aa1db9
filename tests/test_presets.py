"""`auto`, `kt_adam` and the direction."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import optax_kt
from benchmarks.cases.definitions import OPTIMUM, START, distance, q, train
from optax_kt._presets import _layers
from tests.optimizers import path

PRESETS = pytest.mark.parametrize("preset", [optax_kt.auto, optax_kt.kt_adam])


@PRESETS
def test_updates_are_zero_after_total_steps(preset):
    _, _, points = train(preset(total_steps=300), q, START, 400, lambda x: x)
    assert distance(points[299], OPTIMUM) < 0.03
    np.testing.assert_array_equal(points[-1], points[299])


@PRESETS
@pytest.mark.parametrize("total_steps", [1, 2])
def test_the_shortest_runs_descend(preset, total_steps):
    end, _, _ = train(
        preset(total_steps=total_steps), lambda x, t: x - 1, jnp.zeros(2), total_steps
    )
    assert np.all(end > 0)


@PRESETS
@pytest.mark.parametrize("mask", [[True, False], lambda params: [True, False]])
def test_weight_decay_is_decoupled_and_masked(preset, mask):
    """A unit step balances the decay at `1 / weight_decay`, whatever the loss's scale."""
    opt = preset(total_steps=3000, weight_decay=0.5, mask=mask)
    end, _, _ = train(opt, lambda xs, t: [1e3 * (x - 10) for x in xs], [0.0, 0.0], 3000)
    np.testing.assert_allclose(end, [2, 10], atol=0.1)


def test_the_bet_finds_the_scale_that_the_base_lacks():
    found = []
    for rate in (1e-3, 1.0, 1e2):
        end, state, _ = train(optax_kt.bet_step_size(optax.sgd(rate)), q, START, 300)
        assert distance(end, OPTIMUM) < 0.03
        found.append(rate * optax_kt.diagnostics(state)["step_size"])
    assert max(found) < 1  # Beyond 1, descent on Q diverges.
    assert min(found) > 0.01


def test_auto_solves_a_regression_on_correlated_uncentred_features():
    rng = np.random.default_rng(0)
    x = 30 + rng.normal(size=(200, 6)) @ rng.normal(size=(6, 6))
    y = x @ rng.normal(size=6) + 50

    def loss(params):
        return jnp.mean((x @ params["w"] + params["b"] - y) ** 2)

    def final_loss(preset):
        start = {"w": jnp.zeros(6), "b": 0.0}
        return loss(train(preset(total_steps=1000), lambda p, t: jax.grad(loss)(p), start, 1000)[0])

    assert final_loss(optax_kt.auto) < 1e-2 * final_loss(optax_kt.kt_adam)


def test_weights_that_never_had_a_gradient_never_move():
    frozen = np.random.default_rng(0).random((6, 5)) < 0.3
    frozen[2] = True
    gradients = jax.random.normal(jax.random.key(0), (100, 6, 5)) - 0.5
    points, _ = path(optax_kt.auto(), jnp.zeros((6, 5)), jnp.where(frozen, 0, gradients))
    np.testing.assert_array_equal(points[-1] == 0, frozen)


def test_lanes_that_refresh_at_different_steps_equal_a_loop():
    opt, gradients = (
        optax_kt.kronecker_direction(),
        jax.random.normal(jax.random.key(0), (18, 4, 3)),
    )
    states = [path(opt, jnp.zeros((4, 3)), gradients[:steps])[1] for steps in (16, 17)]
    stacked = jax.tree.map(lambda *lanes: jnp.stack(lanes), *states)
    steps, _ = jax.vmap(opt.update, (None, 0))(gradients[-1], stacked)
    expected = [opt.update(gradients[-1], state)[0] for state in states]
    np.testing.assert_allclose(steps, expected, atol=1e-3)


def test_the_direction_turns_with_the_problem():
    """Once its bases have settled, rotated gradients give rotated steps. Adam's do not."""
    rng = np.random.default_rng(0)
    left, right = (np.linalg.qr(rng.normal(size=(n, n)))[0] for n in (4, 3))
    gradients = rng.normal(size=(600, 4, 3)) * np.outer([1, 2, 4, 8], [1, 3, 9])

    def last_step(gradients):
        points, _ = path(optax_kt.kronecker_direction(), jnp.zeros((4, 3)), jnp.array(gradients))
        return points[-1] - points[-2]

    expected = left @ last_step(gradients) @ right
    np.testing.assert_allclose(last_step(left @ gradients @ right), expected, atol=0.01)


@pytest.mark.parametrize(
    ("shapes", "matrices"),
    [
        ({"kernel": (7, 5), "bias": (5,)}, [(8, 5)]),
        ({"weight": (5, 7), "bias": (5,)}, [(8, 5)]),
        ({"kernel": (3, 3, 4, 8), "bias": (8,)}, [(37, 8)]),
        ({"weight": (8, 4, 3, 3), "bias": (8, 1, 1)}, [(37, 8)]),
        ({"kernel": (16, 2, 8), "bias": (2, 8)}, [(17, 16)]),
        ({"kernel": (2, 8, 16)}, [(16, 16)]),
        ({"w": (9,), "b": ()}, [(10, 1)]),
        ({"scale": (6,), "bias": (6,)}, [(6, 1), (6, 1)]),
        ({"w1": (4, 6), "b1": (6,), "w2": (6, 6), "b2": (6,)}, [(5, 6), (7, 6)]),
    ],
)
def test_layers_become_matrices_of_inputs_by_outputs(shapes, matrices):
    tree = {k: jax.random.normal(jax.random.key(i), s) for i, (k, s) in enumerate(shapes.items())}
    leaves, groups = jax.tree.leaves(tree), _layers.find_blocks(tree).values()
    assert sorted(block.shape for blocks in groups for block in blocks) == matrices
    restored = {}
    for blocks in groups:
        restored |= _layers.unstack(blocks, _layers.stack(blocks, leaves), leaves)
    assert distance([restored[index] for index in range(len(leaves))], leaves) == 0
