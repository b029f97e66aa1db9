"""Every argument matters, and a bad one is refused by name."""

import functools

import jax.numpy as jnp
import numpy as np
import optax
import pytest

from optax_kt import auto, averaged, bet_step_size, constrained, experts, kt, kt_adam
from tests.optimizers import BALL, run_stepwise, simplex_params

AVERAGED = functools.partial(averaged, kt())
STEP_SIZE = functools.partial(bet_step_size, optax.adam(1.0))
NOT_POSITIVE = [0, -1.0, np.nan, np.inf, "1", [1.0, 2.0], True]

BAD = [
    *((kt, name, NOT_POSITIVE) for name in ("initial_wealth", "grad_bound", "max_wealth")),
    (kt, "max_wealth", [0.5]),
    (kt, "group", ["row", None]),
    (experts, "loss_range", NOT_POSITIVE),
    (AVERAGED, "power", [-1, np.nan]),
    (AVERAGED, "interpolation", [-0.1, 1.1]),
    *((STEP_SIZE, name, NOT_POSITIVE) for name in ("initial_wealth", "max_step_size")),
    (STEP_SIZE, "decay", [0.9]),
    *((preset, "total_steps", [0, -5, 2.5, np.nan, 2**31]) for preset in (auto, kt_adam)),
    *((preset, "weight_decay", [-0.1, np.nan, None]) for preset in (auto, kt_adam)),
    *((preset, "max_step_size", NOT_POSITIVE) for preset in (auto, kt_adam)),
    (averaged, "opt", [kt, 0.1]),
    (bet_step_size, "base", [optax.adam]),
    (functools.partial(constrained, kt()), "projection", [(0, 1)]),
]

CHANGES = [
    (kt, {"initial_wealth": 2.0}),
    (kt, {"grad_bound": 1.0}),
    (kt, {"group": "leaf"}),
    (functools.partial(kt, group="leaf"), {"group": "global"}),
    (kt, {"max_wealth": 1.01}),
    (experts, {"loss_range": 50.0}),
    (AVERAGED, {"power": 0}),
    (AVERAGED, {"interpolation": 1}),
    (AVERAGED, {"age": lambda state: state.count // 2}),
    (STEP_SIZE, {"initial_wealth": 1e-3}),
    (STEP_SIZE, {"max_step_size": 1e-3}),
    (STEP_SIZE, {"decay": optax.linear_schedule(1.0, 0.0, 50)}),
    (kt_adam, {"total_steps": 50}),
    (functools.partial(auto, total_steps=50), {"total_steps": 100}),
    (auto, {"max_step_size": 1e-3}),
    (auto, {"weight_decay": 1.0}),
    (functools.partial(kt_adam, weight_decay=1.0), {"mask": {"kernel": True, "bias": False}}),
]


@pytest.mark.parametrize(("factory", "name", "values"), BAD)
def test_a_bad_argument_is_named(factory, name, values):
    for value in values:
        with pytest.raises((ValueError, TypeError), match=f"`{name}` must be"):
            factory(**{name: value})


@pytest.mark.parametrize(("factory", "change"), CHANGES)
def test_each_argument_changes_the_path(factory, change):
    pair = factory(), factory(**change)
    before, after = (run_stepwise(opt, simplex_params(), 50)[0] for opt in pair)
    assert not np.allclose(before["bias"], after["bias"], rtol=1e-3) or not np.allclose(
        before["kernel"], after["kernel"], rtol=1e-3
    )


@pytest.mark.parametrize("factory", [kt, auto, kt_adam, experts])
def test_a_learning_rate_passed_by_habit_is_refused(factory):
    with pytest.raises(TypeError, match=r"positional|finds its own learning rate"):
        factory(1e-3)


@pytest.mark.parametrize("opt", [experts(), constrained(kt(), BALL), auto(weight_decay=0.1)])
def test_missing_params_are_named(opt):
    with pytest.raises(ValueError, match="needs `params`"):
        opt.update(simplex_params(), opt.init(simplex_params()))


@pytest.mark.parametrize("opt", [kt(), averaged(kt()), kt_adam(), auto(total_steps=5)])
def test_params_are_optional_elsewhere(opt):
    params = simplex_params()
    without, given = (opt.update(params, opt.init(params), p)[0] for p in (None, params))
    np.testing.assert_array_equal(without["kernel"], given["kernel"])


@pytest.mark.parametrize(
    "prior", [[0.5, 0.6], [1.5, -0.5], [0.0, 0.0], [np.nan, 1], [0.5 + 0j] * 2]
)
def test_a_prior_off_the_simplex_is_refused(prior):
    with pytest.raises(ValueError, match="prior"):
        experts().init(jnp.array(prior))


def test_a_mask_of_another_structure_is_refused():
    opt, params = auto(weight_decay=0.1, mask={"other": True}), simplex_params()
    with pytest.raises(ValueError, match="`mask` does not match"):
        opt.update(params, opt.init(params), params)


@pytest.mark.parametrize(
    ("saved", "other"),
    [(kt(), kt(grad_bound=1.0)), (kt(), kt(group="leaf")), (kt(group="leaf"), kt(group="global"))],
)
def test_a_state_from_other_arguments_is_refused(saved, other):
    with pytest.raises(ValueError, match="another `group` or `grad_bound`"):
        other.update(simplex_params(), saved.init(simplex_params()))


@pytest.mark.parametrize(
    ("saved", "other", "message"),
    [
        (auto(), auto(total_steps=5), "`total_steps` was given for only one"),
        (kt_adam(total_steps=5), kt_adam(), "`total_steps` was given for only one"),
        (kt_adam(), auto(), "each other's state"),
    ],
)
def test_a_state_of_another_preset_is_refused(saved, other, message):
    with pytest.raises(ValueError, match=message):
        other.update(simplex_params(), saved.init(simplex_params()))
