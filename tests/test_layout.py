"""How `auto` reads a tree, and what it makes of matrices that are large, stacked or turned."""

import functools

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from optax.contrib import MuonDimensionNumbers

import optax_kt
from optax_kt._presets import _kronecker, _layout
from optax_kt._presets._power_step import power_step
from tests.optimizers import path, step


def abstract(shapes):
    def struct(shape):
        return jax.ShapeDtypeStruct(shape, "float32")

    return jax.tree.map(struct, shapes, is_leaf=lambda node: isinstance(node, tuple))


def reading(tree, dimension_numbers=None):
    """Each stack of matrices as (stack, inputs and bias, outputs)."""
    matrices = _layout.matrices(tree, _layout.as_overrides(dimension_numbers))
    return sorted(tuple(np.add(m.sizes(), (0, m.bias is not None, 0))) for m in matrices)


@pytest.mark.parametrize(
    ("shapes", "matrices"),
    [
        ({"kernel": (7, 5), "bias": (5,)}, [(1, 8, 5)]),
        ({"weight": (5, 7), "bias": (5,)}, [(1, 8, 5)]),
        ({"weight": (7, 5), "bias": (5,)}, [(1, 8, 5)]),
        ({"kernel": (3, 3, 4, 8), "bias": (8,)}, [(1, 37, 8)]),
        ({"kernel": (3, 3, 4, 8)}, [(1, 36, 8)]),
        ({"weight": (8, 4, 3, 3), "bias": (8, 1, 1)}, [(1, 37, 8)]),
        ({"weight": (8, 4, 3, 3)}, [(1, 36, 8)]),
        ({"conv": {"kernel": (5, 4, 8)}}, [(1, 20, 8)]),
        ({"kernel": (16, 2, 8), "bias": (2, 8)}, [(1, 17, 16)]),
        ({"query": {"kernel": (16, 2, 8)}, "out": {"kernel": (2, 8, 16)}}, [(1, 16, 16)] * 2),
        ({"w": (9,), "b": ()}, [(1, 10, 1)]),
        ({"scale": (6,), "bias": (6,)}, [(1, 6, 1), (1, 6, 1)]),
        ({"a": (3, 2), "b": (2,)}, [(1, 2, 1), (1, 3, 2)]),
        ({"w1": (4, 6), "b1": (6,), "w2": (6, 6), "b2": (6,)}, [(1, 5, 6), (1, 7, 6)]),
        # Layers stacked for `scan`, and experts.
        ({"kernel": (3, 7, 5), "bias": (3, 5)}, [(3, 8, 5)]),
        ({"weight": (3, 5, 7), "bias": (3, 5)}, [(3, 8, 5)]),
        ({"up": (4, 6, 24), "down": (4, 24, 6)}, [(4, 6, 24), (4, 24, 6)]),
        ({"experts": (2, 4, 6, 9)}, [(8, 6, 9)]),
        ({"query": {"kernel": (3, 16, 2, 8)}, "out": {"kernel": (3, 2, 8, 16)}}, [(3, 16, 16)] * 2),
        ({"norm": {"scale": (3, 6), "bias": (3, 6)}}, [(3, 6, 1)] * 2),
        # Flat PyTorch names.
        (
            {
                "bert.embeddings.word_embeddings.weight": (30, 8),
                "bert.embeddings.LayerNorm.weight": (8,),
                "bert.embeddings.LayerNorm.bias": (8,),
                "bert.dense.weight": (4, 8),
                "bert.dense.bias": (4,),
            },
            [(1, 8, 1), (1, 8, 1), (1, 9, 4), (1, 30, 8)],
        ),
    ],
)
def test_layers_become_matrices_of_inputs_by_outputs(shapes, matrices):
    assert reading(abstract(shapes)) == matrices


def test_equinox_cells_and_embeddings():
    def build(key):
        return [eqx.nn.GRUCell(5, 4, key=key), eqx.nn.Embedding(30, 5, key=key)]

    found = reading(eqx.filter_eval_shape(build, jax.random.key(0)))
    assert found == [(1, 4, 1), (1, 4, 12), (1, 6, 12), (1, 30, 5)]


@pytest.mark.parametrize(
    "pair",
    [
        {"a": (384, 8), "b": (8, 384)},
        {"kernel": {"lora_a": (384, 8)}, "lora_b": (8, 384)},
        {"q.lora_A.default.weight": (8, 384), "q.lora_B.default.weight": (384, 8)},
    ],
)
def test_adapters_take_at_most_four_times_adams_state(pair):
    params = abstract([pair] * 12)
    state = jax.eval_shape(optax_kt.auto(total_steps=10).init, params)
    assert state_bytes(state) <= 4 * 2 * state_bytes(params)


def state_bytes(state):
    return sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(state))


@given(
    width=st.integers(1000, 9000),
    ratio=st.floats(0.26, 4),
    depth=st.integers(24, 32),
    stack=st.booleans(),
)
@settings(max_examples=5)
def test_every_large_matrix_has_factors_within_16_bytes(width, ratio, depth, stack):
    shape = (width, int(ratio * width))
    params = abstract({"kernel": (depth, *shape)} if stack else [{"kernel": shape}] * depth)
    assert all(cut.length >= 16 for matrix in _layout.matrices(params, ()) for cut in matrix.cuts)
    state = jax.eval_shape(optax_kt.auto(total_steps=10).init, params)
    assert state_bytes(state) <= 4 * state_bytes(params)


@pytest.mark.parametrize("weight_decay", [0.0, 0.1])
def test_a_step_holds_no_copy_of_the_whole_model(weight_decay):
    opt = optax_kt.auto(total_steps=10, weight_decay=weight_decay)
    params = abstract([{"kernel": (2048, 8192)}] * 8)
    program = jax.jit(functools.partial(step, opt), donate_argnums=(0, 1))
    plan = program.lower(params, jax.eval_shape(opt.init, params), params).compile()
    assert plan.memory_analysis().temp_size_in_bytes < state_bytes(params)


def test_stacking_and_unstacking_are_inverse_also_with_padding():
    shapes = [{"weight": (2, 3, 4), "bias": (2, 3)}] * 2 + [{"kernel": (601, 3), "bias": (3,)}]
    leaves = [
        np.random.default_rng(0).normal(size=x.shape) for x in jax.tree.leaves(abstract(shapes))
    ]
    restored = {}
    for batch in _layout.batches(abstract(shapes), ()).values():
        restored |= _kronecker.unstack(batch, _kronecker.stack(batch, dict(enumerate(leaves))))
    assert len(restored) == len(leaves)
    for position, leaf in restored.items():
        np.testing.assert_allclose(leaf, leaves[position], rtol=1e-6)


def last_step(gradients, **options):
    start = jax.tree.map(lambda leaf: jnp.zeros(leaf.shape[1:]), gradients)
    points, _ = jax.jit(lambda g: path(optax_kt.kronecker_direction(**options), start, g))(
        gradients
    )
    return jax.tree.map(lambda leaf: leaf[-1] - leaf[-2], points)


def correlated(steps, *shape):
    """Gradients with one scale, since the guard of a stack has one bound."""
    rng = np.random.default_rng(0)
    mixed = rng.normal(size=(steps, *shape)) @ rng.normal(size=(*shape[:-2], shape[-1], shape[-1]))
    return jnp.array(mixed / np.abs(mixed).max((-2, -1), keepdims=True))


def test_a_stack_takes_the_steps_of_its_layers():
    gradients = correlated(60, 3, 6, 5)
    apart = last_step(list(jnp.unstack(gradients, axis=1)))
    np.testing.assert_allclose(last_step(gradients), jnp.stack(apart), atol=2e-3)


def test_dimension_numbers_override_the_reading():
    gradients = correlated(60, 3, 6, 5)
    numbers = {"w": MuonDimensionNumbers(reduction_axis=-1, output_axis=0)}
    turned = last_step({"w": gradients.transpose(0, 3, 1, 2)}, dimension_numbers=numbers)["w"]
    np.testing.assert_allclose(turned.transpose(1, 2, 0), last_step(gradients), atol=2e-3)


def test_dimension_numbers_may_be_a_prefix_or_a_function():
    params = abstract({"body": {"a": (2, 3, 4), "gain": (4,)}, "head": (4, 5)})
    numbers = {"body": MuonDimensionNumbers((0, 1), 2), "head": None}
    expected = [(1, 4, 1), (1, 4, 5), (1, 6, 4)]
    assert reading(params, numbers) == reading(params, lambda params: numbers) == expected


@pytest.mark.parametrize(
    ("numbers", "message"),
    [
        ({"v": MuonDimensionNumbers()}, r"\['v'\]` matches no parameter"),
        ({"w": MuonDimensionNumbers(0, 2)}, "Name each axis at most once"),
        ({"w": MuonDimensionNumbers(1, -1)}, "Name each axis at most once"),
        ({"w": (0, 1)}, "Give an `optax.contrib.MuonDimensionNumbers`"),
    ],
)
def test_wrong_dimension_numbers_are_refused(numbers, message):
    with pytest.raises((TypeError, ValueError), match=message):
        optax_kt.auto(dimension_numbers=numbers).init(abstract({"w": (3, 4)}))


def test_a_long_side_is_whitened_in_blocks():
    """Neighbouring features are nearly the same, which leaves Adam's direction far behind."""
    rng = np.random.default_rng(0)
    x = np.repeat(rng.normal(size=(1500, 65)), 8, 1) + 0.03 * rng.normal(size=(1500, 520))
    x, target = jnp.array(x), jnp.array(rng.normal(size=(520, 2)))

    def final_loss(opt):
        def loss(w, rows=slice(None)):
            return jnp.mean((x[rows] @ (w - target)) ** 2)

        def step(carry, key):
            gradient = jax.grad(loss)(carry[0], jax.random.randint(key, (64,), 0, len(x)))
            updates, state = opt.update(gradient, carry[1], carry[0])
            return (carry[0] + updates, state), None

        start, keys = jnp.zeros_like(target), jax.random.split(jax.random.key(0), 300)
        return jax.jit(lambda: loss(jax.lax.scan(step, (start, opt.init(start)), keys)[0][0]))()

    assert "8 of 65" in optax_kt.describe(target)
    ours, adams = (final_loss(make(total_steps=300)) for make in (optax_kt.auto, optax_kt.kt_adam))
    assert ours < 0.1 * adams


@pytest.mark.parametrize("dtype", [np.float32, np.complex64])
@pytest.mark.parametrize("rank", [0, 3, 9])
def test_the_power_step_is_the_qr_of_the_sorted_columns(dtype, rank):
    rng = np.random.default_rng(rank)
    vectors = (
        rng.normal(size=(9, 4 * rank, 2)).view(complex)[..., 0] * (np.arange(9) < rank)[:, None]
    )
    vectors = vectors if dtype == np.complex64 else vectors.real
    covariance = vectors @ vectors.conj().T
    basis = np.array(jax.jit(power_step)(1e-25 * covariance.astype(dtype)))
    expected, _ = np.linalg.qr(covariance[:, np.argsort(-covariance.diagonal().real)])
    np.testing.assert_allclose(basis.conj().T @ basis, np.eye(9), atol=1e-5)
    np.testing.assert_allclose(np.abs((basis.conj().T @ expected).diagonal()[:rank]), 1, atol=1e-4)
