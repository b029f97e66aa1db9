"""The tests spend most of their time tracing and compiling. These settings make both faster."""

import gc
import os

import jax
import pytest
from hypothesis import settings

XLA_FLAGS = [
    "--xla_backend_optimization_level=1",
    "--xla_cpu_experimental_ynn_fusion_type=",
    "--xla_cpu_parallel_codegen_split_count=1",
    "--xla_llvm_enable_alias_scope_metadata=false",
    "--xla_llvm_enable_noalias_metadata=false",
    # A loop over a few numbers becomes one kernel, which runs six times as fast.
    "--xla_backend_extra_options=xla_cpu_small_while_loop_byte_threshold=1000000",
]
os.environ.setdefault("XLA_FLAGS", " ".join(XLA_FLAGS))
if "JAX_NUM_CPU_DEVICES" not in os.environ:
    jax.config.update("jax_num_cpu_devices", 8)
jax.config.update("jax_traceback_in_locations_limit", 0)
gc.set_threshold(100_000)

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_setup(item):
    # Unoptimised machine code compiles three times as fast, and runs three times as slowly.
    is_plain = item.get_closest_marker("optimised") is None
    jax.config.update("jax_disable_most_optimizations", is_plain)
    os.environ["JAX_DISABLE_MOST_OPTIMIZATIONS"] = str(is_plain)  # For subprocesses.
    # JAX's caches grow to millions of objects, which every full collection would scan again.
    gc.collect()
    gc.freeze()
