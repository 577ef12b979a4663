"""Four CPU devices, strict promotion, and a fixture that runs a test on each kernel set."""

import os
from pathlib import Path

# The tests compile far longer than they run, so LLVM's optimiser is off unless XLA_FLAGS turns it back on.
os.environ["XLA_FLAGS"] = (
    "--xla_force_host_platform_device_count=4 --xla_backend_optimization_level=0 "
    f"--xla_llvm_disable_expensive_passes=true {os.environ.get('XLA_FLAGS', '')}"
)

import hypothesis
import jax
import pytest

import jragged as jrg

jax.config.update("jax_numpy_rank_promotion", "raise")
hypothesis.settings.register_profile("jragged", derandomize=True, deadline=None, max_examples=25, database=None)
hypothesis.settings.load_profile("jragged")

DATA = Path(__file__).resolve().parents[2] / "shared" / "data"

# Where the native kernels are in use, the XLA kernels are tested in CI only.
_SECOND_CHOICE = [pytest.mark.thorough, pytest.mark.newest_jax] if jrg.kernels() == "native" else []


@pytest.fixture(params=["native", pytest.param("xla", marks=_SECOND_CHOICE)])
def kernels(request):
    if request.param == "native" and jrg.kernels() != "native":
        pytest.skip("the native kernels are not in use here")
    with jrg.options(kernels=request.param):
        yield request.param


@pytest.fixture(scope="session")
def data():
    if not DATA.is_dir():
        pytest.skip("the real data sets are not in ../shared/data")
    return DATA


@pytest.fixture(scope="session")
def cpus():
    return jax.devices("cpu")


@pytest.fixture(autouse=True, scope="module")
def _bounded_memory():
    """Every compiled program holds memory maps, and a process may have only so many."""
    yield
    jax.clear_caches()
