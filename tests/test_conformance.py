"""What optax and JAX expect of any optimizer."""

import functools
import itertools

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import optax_kt
from tests.optimizers import (
    DEFAULTS,
    OPTIMIZERS,
    UNCONSTRAINED,
    each,
    noisy_gradient,
    run,
    run_stepwise,
    simplex_params,
    step,
)
from tests.problems.cases import OPTIMUM, START, distance, q
from tests.problems.training import train

KEY = jax.random.key(0)
SELF_SCALING = [name for name in UNCONSTRAINED if "given" not in name]
# optax's Adam and its projection onto a ball break strict promotion themselves.
STRICT = {
    "bet_step_size": optax_kt.bet_step_size(optax.sgd(1.0, momentum=0.9)),
    "constrained": optax_kt.constrained(optax_kt.kt(), lambda tree: tree),
}


@functools.cache
def jitted_step(name, donated):
    """It raises if it has to be traced again."""
    opt, traces = OPTIMIZERS[name](10), itertools.count()

    def traced_once(*args):
        assert next(traces) == 0
        return step(opt, *args)

    return jax.jit(traced_once, donate_argnums=donated)


def towards(target):
    return lambda params, time: jax.tree.map(lambda p, t: 2 * (p - t), params, target)


def rosenbrock(x, time):
    return jax.grad(lambda x: (1 - x[0]) ** 2 + 100 * (x[1] - x[0] ** 2) ** 2)(x)


MATRIX = jnp.array([[3.0, -2.0], [1.0, 4.0]])
MIXED = (jnp.array([1.0, -1.0, 2.0]), jnp.array([[1.0, 0.0], [-1.0, 1.0]]))
PROBLEMS = {
    "parabola": (q, START, OPTIMUM),
    "rosenbrock": (rosenbrock, jnp.zeros(2), jnp.ones(2)),
    "matrix": (towards(MATRIX), jnp.zeros((2, 2)), MATRIX),
    "mixed": (towards(MIXED), optax.tree.zeros_like(MIXED), MIXED),
    "complex": (towards(OPTIMUM * (1 + 1j)), START.astype(np.complex64), OPTIMUM * (1 + 1j)),
}


@each(SELF_SCALING)
@pytest.mark.parametrize("problem", PROBLEMS)
def test_converges_on_optax_problems(name, problem):
    gradient, start, target = PROBLEMS[problem]
    assert distance(train(OPTIMIZERS[name](30_000), gradient, start, 30_000)[0], target) < 0.03


@each()
def test_update_is_pure_traces_once_and_ignores_unknown_arguments(name):
    opt, params = OPTIMIZERS[name](10), simplex_params()
    assert isinstance(opt, optax.GradientTransformationExtraArgs)
    gradients, state = noisy_gradient(params, KEY), opt.init(params)
    before = jax.tree.map(np.array, (params, state, gradients))
    eager = opt.update(gradients, state, params, unknown=print)
    chex.assert_trees_all_equal(before, (params, state, gradients))
    chex.assert_trees_all_equal(eager, opt.update(gradients, state, params))

    jitted = jitted_step(name, ())
    first = jitted(params, state, gradients)
    chex.assert_trees_all_close(first[1], eager[1], rtol=1e-5, atol=1e-7)
    jitted(*jitted(*first, gradients), gradients)


class TestVariants(chex.TestCase):
    @chex.variants(with_jit=True, without_jit=True, with_device=True, without_device=True)
    def test_first_bet_is_half_the_wealth(self):
        opt = optax_kt.kt(grad_bound=2.0, initial_wealth=3.0)
        updates, _ = self.variant(opt.update)(jnp.array([-2.0, 1.0]), opt.init(jnp.zeros(2)))
        np.testing.assert_allclose(updates, [1.5, -0.75])


@each()
def test_donation_changes_nothing(name):
    outcomes = []
    for donated in ((), (0, 1)):
        jitted, params = jitted_step(name, donated), simplex_params()
        state = OPTIMIZERS[name](10).init(params)
        for key in jax.random.split(KEY, 3):
            params, state = jitted(params, state, noisy_gradient(params, key))
        outcomes.append((params, state))
    chex.assert_trees_all_equal(*outcomes)
    assert all(leaf.size for leaf in jax.tree.leaves(state))


@each()
def test_vmap_over_seeds_equals_a_loop(name):
    opt = OPTIMIZERS[name](20)

    def final(seed, run=run):
        params, state = run(opt, simplex_params(), 20, seed)
        return optax.tree.sub(optax_kt.eval_params(state, params), simplex_params())

    batched = jax.jit(jax.vmap(final))(jnp.arange(3))
    lanes = [final(seed, run_stepwise) for seed in range(3)]
    looped = jax.tree.map(lambda *leaves: jnp.stack(leaves), *lanes)
    chex.assert_trees_all_close(batched, looped, rtol=2e-3, atol=2e-6)
    assert not np.allclose(batched["kernel"][0], batched["kernel"][1], rtol=1e-3, atol=0)


@each()
@pytest.mark.parametrize("x64", [False, True])
@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float32", "float64", "complex64"])
def test_types_stay_fixed_under_strict_promotion(name, dtype, x64):
    if (dtype == "float64" and not x64) or (dtype == "complex64" and name.startswith("experts")):
        return pytest.skip("No such parameters exist.")
    with jax.enable_x64(x64):
        opt, params = STRICT.get(name) or OPTIMIZERS[name](10), simplex_params(dtype)
        with jax.numpy_dtype_promotion("strict"), jax.numpy_rank_promotion("raise"):
            state = opt.init(params)
            updates, after = jax.eval_shape(opt.update, params, state, params)
            weights = jax.eval_shape(optax_kt.eval_params, state, params)
            jax.eval_shape(optax_kt.diagnostics, state)
    chex.assert_trees_all_equal_shapes_and_dtypes(state, after)
    chex.assert_trees_all_equal_shapes_and_dtypes(params, updates, weights)
    for leaf in jax.tree.leaves((state, after)):
        assert not leaf.weak_type
        assert leaf.dtype == bool or leaf.dtype.itemsize >= 4


@each()
def test_init_accepts_abstract_params(name):
    opt, params = OPTIMIZERS[name](10), simplex_params()
    abstract = jax.eval_shape(simplex_params)
    chex.assert_trees_all_equal_shapes_and_dtypes(opt.init(abstract), opt.init(params))


@each()
def test_map_params_visits_exactly_the_arrays_shaped_like_params(name):
    opt, params = OPTIMIZERS[name](10), simplex_params()
    state, visited = opt.init(params), []

    def visit(leaf, param):
        visited.append(leaf)
        assert leaf.shape == param.shape
        return leaf

    chex.assert_trees_all_equal(optax.tree.map_params(opt, visit, state, params), state)
    assert len(visited) == 2 * sum(leaf.shape == (3, 2) for leaf in jax.tree.leaves(state))


@each()
@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
def test_multi_steps_equals_one_step_on_the_mean(name, dtype):
    opt, params = OPTIMIZERS[name](10), simplex_params(dtype)
    accumulating = optax.MultiSteps(opt, 2)
    update = jax.jit(accumulating.update)
    first, state = update(params, accumulating.init(params), params)
    chex.assert_trees_all_equal(first, optax.tree.zeros_like(params))
    second, _ = update(optax.tree.scale(3, params), state, params)
    expected, _ = opt.update(optax.tree.scale(2, params), opt.init(params), params)
    chex.assert_trees_all_close(second, expected, rtol=1e-2, atol=1e-9)


@pytest.mark.parametrize(
    ("factory", "arguments"),
    [
        (optax_kt.kt, {}),
        (optax_kt.kt, {"grad_bound": 3.0, "initial_wealth": 2.0, "max_wealth": 3.0}),
        (optax_kt.kt, {"group": "leaf"}),
        (optax_kt.experts, {"loss_range": 5.0}),
        (functools.partial(optax_kt.averaged, optax_kt.kt()), {"power": 2.0}),
        (functools.partial(optax_kt.bet_step_size, optax.sgd(1.0)), {"initial_wealth": 0.1}),
        (optax_kt.kt_adam, {}),
        (optax_kt.auto, {"total_steps": 10, "weight_decay": 0.1}),
    ],
)
def test_inject_hyperparams_changes_nothing(factory, arguments):
    plain = run_stepwise(factory(**arguments), simplex_params(), 10)
    params, state = run(optax.inject_hyperparams(factory)(**arguments), simplex_params(), 10)
    chex.assert_trees_all_close((params, state.inner_state), plain, rtol=1e-3, atol=1e-5)


@jax.jit
@functools.partial(jax.grad, allow_int=True)
def mixed_gradient(params):
    return sum(jnp.sum((params[key] - 1.0) ** 2) for key in ("weights", "half", "number"))


@each(UNCONSTRAINED)
def test_floats_train_and_other_leaves_pass_through(name):
    params = {
        "weights": jnp.zeros(2),
        "half": jnp.zeros(2, jnp.bfloat16),
        "number": 0.0,
        "none": None,
        "empty": jnp.zeros((0, 3)),
        "integer": jnp.arange(3, dtype=jnp.int8),
        "flag": jnp.array(True),
        "key": jax.random.key(7),
    }

    opt = OPTIMIZERS[name](100)
    trained, state = params, opt.init(params)
    jax.eval_shape(lambda p, s: step(opt, p, s, mixed_gradient(p)), trained, state)
    for _ in range(60):
        updates, state = opt.update(mixed_gradient(trained), state, trained)
        # Outside `jit`, `optax.apply_updates` itself refuses typed keys.
        trained = jax.jit(optax.apply_updates)(trained, updates)
    trained = optax_kt.eval_params(state, trained)
    assert all(np.all(trained[k] > 0) for k in ("weights", "half", "number"))
    assert trained["key"] == params["key"]
    for key in ("none", "empty", "integer", "flag"):
        chex.assert_trees_all_equal(trained[key], params[key], strict=True)
    assert all(leaf.size for leaf in jax.tree.leaves(state))


@each([*DEFAULTS, "averaged", "constrained", "bet_step_size", "kt-global"])
def test_bfloat16_params_train_on_float32_gradients(name):
    start = START.astype(jnp.bfloat16)
    weights, _, _ = train(OPTIMIZERS[name](0), lambda x, t: q(x.astype(float)), start, 3000)
    assert weights.dtype == jnp.bfloat16
    assert distance(weights, OPTIMUM) < 0.07


@each()
def test_a_tree_without_leaves_is_left_alone(name):
    opt = OPTIMIZERS[name](10)
    updates, state = opt.update({}, opt.init({}), {})
    assert updates == {}
    assert all(value.shape == () for value in optax_kt.diagnostics(state).values())


@each()
def test_a_non_finite_entry_is_skipped_and_counted(name):
    opt, params = OPTIMIZERS[name](20), simplex_params()
    state = opt.init(params)
    for time in range(20):
        bad = np.float32([np.nan, -np.inf] if time == 3 else 0)
        params, state = step(opt, params, state, params | {"bias": params["bias"] + bad})
    chex.assert_tree_all_finite((optax_kt.eval_params(state, params), state))
    assert optax_kt.diagnostics(state)["skipped"] == 2


@each(UNCONSTRAINED)
def test_derivative_through_ten_steps_equals_finite_differences(name):
    @jax.jit
    def moved(angle):
        def gradient(x, time):
            # The step's own gradient keeps the covariances' eigenvalues apart.
            pull = jnp.sin(angle * jnp.arange(1.0, 4.0) + 1.3 * time) - 2
            return (x + pull) * (time != 2) * jnp.array([1.0, 2.0, 0.0])

        # The derivative of `optax.adam` is NaN at a zero gradient.
        opt = STRICT[name] if name == "bet_step_size" else OPTIMIZERS[name](10)
        return train(opt, gradient, jnp.zeros(3), 10)[0].sum()

    with jax.enable_x64():
        numerical = (moved(0.7 + 1e-5) - moved(0.7 - 1e-5)) / 2e-5
        np.testing.assert_allclose(jax.grad(moved)(0.7), numerical, rtol=1e-4)
    if name in DEFAULTS:
        np.testing.assert_allclose(jax.grad(moved)(0.7), numerical, rtol=3e-2)


@each()
@pytest.mark.parametrize(
    ("gradients", "message"),
    [
        ({"kernel": jnp.ones((3, 2))}, "structure of `grads`"),
        ({"kernel": jnp.ones((1, 2)), "bias": jnp.ones(2)}, r"grads\['kernel'\]` has shape"),
        ({"kernel": jnp.ones((3, 2)), "bias": None}, r"grads\['bias'\]` is missing"),
        ({"kernel": jnp.ones((3, 2)), "bias": 1j * jnp.ones(2)}, "is complex"),
    ],
)
def test_gradients_that_do_not_match_are_refused(name, gradients, message):
    opt, params = OPTIMIZERS[name](10), simplex_params()
    with pytest.raises(ValueError, match=message):
        opt.update(gradients, opt.init(params), params)
