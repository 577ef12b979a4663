"""A kernel set is a name and a table, and what it lacks falls to the definitions."""

import gc

import jax
import pytest

import jragged as jrg
from jragged._checks import checks
from jragged._core import kernel_sets
from jragged._kernels.in_jax import in_jax
from jragged._kernels.kernel import Kernel

ROLES = checks.EARLY, checks.LATE, checks.RECORD


def test_every_kernel_has_a_definition_and_every_entry_a_kernel():
    kernels = {kernel.name for kernel in gc.get_objects() if type(kernel) is Kernel} | {"poison", *ROLES}
    assert set(kernel_sets.SETS["xla"].table) == kernels
    assert all(set(own.table) <= kernels for own in kernel_sets.SETS.values())


@pytest.mark.parametrize(("platforms", "sums"), [(("cpu",), [103, 103]), (("tpu",), [3, 3])])
def test_a_new_set_needs_only_its_table(monkeypatch, platforms, sums):
    def biased(values, offsets, **params):
        return kernel_sets.definition("reduce")(values, offsets, **params) + 100

    table = {"reduce": in_jax(biased, supports=lambda call: call.params["op"] == "sum")}
    name = f"biased on {platforms[0]}"
    monkeypatch.setitem(kernel_sets.SETS, name, kernel_sets.KernelSet(name, table, platforms))
    x = jrg.asarray([[1.0, 2.0], [3.0]], device=jax.devices("cpu")[0])
    with jrg.options(kernels=name):
        assert x.sum(1).tolist() == sums
        assert jax.grad(lambda w: (w * x).sum(1)[0])(1.0) == 3
        assert (x.max(1).tolist(), jrg.cumsum(x, 1).tolist()) == ([2, 3], [[1, 3], [3]])
    assert x.sum(1).tolist() == [3, 3]
