"""States saved by each release open whole through `upgrade`, and train on without a bump.

No test here pins a trajectory, so the optimizers may be retuned.
"""

import functools
import importlib.metadata
import pickle
import re

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest
from flax import nnx, serialization

import optax_kt
from optax_kt._betting import _bettor, _vector
from tests.checkpoints import FOLDER, HALFWAY, SAVED, advance, start
from tests.optimizers import each, run_stepwise, simplex_params


def each_saved(names):
    """Each of these optimizers, with each release that had it."""
    pickles = (path for name in names for path in sorted(FOLDER.glob(f"*/{name}.pickle")))
    return pytest.mark.parametrize(("name", "release"), [(p.stem, p.parent.name) for p in pickles])


def test_the_current_release_has_saved_every_optimizer():
    assert read(importlib.metadata.version("optax-kt"))[0].keys() == SAVED.keys()


@functools.cache
def second_half(name):
    opt, times = SAVED[name](2 * HALFWAY), range(HALFWAY, 2 * HALFWAY)
    return jax.jit(lambda params, state: advance(opt, params, state, times)[1])


@functools.cache
def read(release):
    folder = FOLDER / release
    facts, flax = (
        serialization.msgpack_restore((folder / f"{name}.msgpack").read_bytes())
        for name in ("facts", "flax")
    )
    # As NumPy arrays, because the devices that they were saved from need not exist.
    checkpointer = ocp.PyTreeCheckpointer()
    layout = checkpointer.metadata(folder / "orbax").item_metadata.tree
    as_numpy = jax.tree.map(lambda _: ocp.RestoreArgs(restore_type=np.ndarray), layout)
    return facts, flax, checkpointer.restore(folder / "orbax", restore_args=as_numpy)


@each_saved(SAVED)
def test_a_saved_state_opens_whole_and_trains_on(release, name):
    facts, flax, orbax = (part[name] for part in read(release))
    opt, params = SAVED[name](2 * HALFWAY), facts["params"]
    pickled = (FOLDER / release / f"{name}.pickle").read_bytes()
    state, *others = (optax_kt.upgrade(saved, opt, params) for saved in (pickled, flax, orbax))
    chex.assert_trees_all_equal(state, *others)
    chex.assert_trees_all_equal_shapes_and_dtypes(state, opt.init(params))
    chex.assert_trees_all_close(
        optax_kt.eval_params(state, params), facts["eval_params"], atol=1e-6
    )
    readings = optax_kt.diagnostics(state)
    for key in facts["diagnostics"].keys() & {"count", "skipped", "clipped", "saturated"}:
        assert readings[key] == facts["diagnostics"][key]

    losses, then = second_half(name)(params, state), facts["losses_after"]
    assert losses.max() <= 1.2 * max(then.max(), facts["losses_before"][-20:].max())
    # It makes about half of the progress that the release itself went on to make, at least.
    assert losses[-20:].mean() <= 1.1 * (then[:20].mean() + then[-20:].mean()) / 2


@each_saved(name for name in SAVED if name.split("-")[0] == "kt")
def test_an_upgraded_bettor_bets_the_offset_of_its_parameters(release, name):
    facts, flax, _ = (part[name] for part in read(release))
    state = optax_kt.upgrade(flax, SAVED[name](0), facts["params"])
    bets = _vector.join(list(map(_bettor.bet, state.bettors())), start())
    chex.assert_trees_all_close(bets, optax.tree.sub(facts["params"], start()), atol=1e-5)


@each_saved(SAVED)
def test_without_upgrade_a_state_restores_rightly_or_not_at_all(release, name):
    opt, saved = SAVED[name](2 * HALFWAY), read(release)[1][name]
    try:
        restored = serialization.from_state_dict(opt.init(start()), saved)
    except ValueError as error:
        assert re.search("match|size", str(error))
    else:
        chex.assert_trees_all_equal(restored, optax_kt.upgrade(saved, opt, start()))


@each_saved(name for name in SAVED if name != "direction")  # It has no average and no bettor.
def test_a_saved_state_is_not_read_without_upgrade(release, name):
    facts, *formats = (part[name] for part in read(release))
    for saved in formats:
        with pytest.raises(TypeError, match="upgrade"):
            optax_kt.eval_params(saved, facts["params"])


@each(["auto", "kt_adam-horizon", "averaged-bet", "direction"])
def test_a_current_state_passes_through(name):
    opt = SAVED[name](20)
    params, state = run_stepwise(opt, simplex_params(), 10)
    for saved in (state, pickle.dumps(state), serialization.to_state_dict(state)):
        chex.assert_trees_all_equal(optax_kt.upgrade(saved, opt, params), state)


@pytest.mark.parametrize(
    ("name", "opt", "message"),
    [
        ("auto", optax_kt.kt_adam(), "each other's state"),
        ("auto", optax_kt.auto(total_steps=5), "`total_steps` was given"),
        ("kt", optax_kt.auto(), "has no `watch"),
        ("kt", optax_kt.kt(group="leaf"), "has no `wealth`"),
        ("kt-global", optax_kt.kt(group="global", grad_bound=1.0), "another `group` or"),
        ("chain", optax.chain(optax.identity(), optax_kt.auto(total_steps=5)), "no place for"),
    ],
)
def test_another_optimizers_state_is_refused(name, opt, message):
    with pytest.raises(ValueError, match=message):
        optax_kt.upgrade(read("0.1.0")[1][name], opt, start())


def test_a_pickle_may_hold_the_models_own_containers():
    opt, params = optax_kt.kt_adam(), nnx.state(nnx.Linear(3, 2, rngs=nnx.Rngs(0)))
    _, state = opt.update(params, opt.init(params), params)
    chex.assert_trees_all_equal(optax_kt.upgrade(pickle.dumps(state), opt, params), state)


def test_other_params_are_refused():
    with pytest.raises(ValueError, match="was saved with shape"):
        optax_kt.upgrade(read("0.1.0")[1]["kt"], optax_kt.kt(), start() | {"gain": jnp.zeros(2)})


def test_a_pickle_cannot_call_other_code():
    with pytest.raises(ValueError, match=r"names `builtins\.print`"):
        optax_kt.upgrade(pickle.dumps(print), optax_kt.kt(), start())
    with pytest.raises(ValueError, match="msgpack_restore"):
        optax_kt.upgrade((FOLDER / "0.1.0" / "flax.msgpack").read_bytes(), optax_kt.kt(), start())
