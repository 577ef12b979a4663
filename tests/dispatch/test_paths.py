"""An op gives one answer, whether it runs by NumPy, compiled, natively, in XLA or fused."""

import os
import subprocess
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.extend.core import Primitive
from jax.interpreters import batching, mlir

import jragged as jrg
from jragged import _fuse
from jragged._core import jaxprs, primitives
from jragged._dispatch.eager import rules
from jragged._kernels.along.extremes import extreme

pytestmark = [
    pytest.mark.both_jax,
    pytest.mark.skipif(not _fuse.is_available(), reason="three of the paths need the native kernels"),
]


@pytest.mark.thorough
@pytest.mark.parametrize(("seed", "dtype"), [(0, "float32"), (1, "float64")])
def test_five_paths_agree_on_awkward_numbers_with_the_optimiser_on(seed, dtype):
    command = [sys.executable, Path(__file__).with_name("paths.py"), str(seed), dtype]
    done = subprocess.run(command, env=os.environ | {"XLA_FLAGS": ""}, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr
    assert done.stdout == ""


def in_rows(row, capacity):
    """Many copies of one row. `jrg.vmap` fuses from a capacity of 4,096 up."""
    count = 4000 // len(row)
    return jrg.from_lengths(np.resize(np.float32(row), capacity), [len(row)] * count)


def test_a_repeated_call_keeps_its_answer():
    zero = jrg.asarray([[-0.0]])
    missing = jrg.asarray([[np.nan]])
    mask = missing > 0
    assert {(1 / jrg.clip(zero, 0.0, 5.0)).tolist()[0][0] for _ in range(140)} == {np.inf}
    assert {(missing * mask).tolist()[0][0] for _ in range(140)} == {0}


@pytest.mark.parametrize("op", ["max", "min"])
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_large_dense_extreme_keeps_nan_and_the_sign_of_zero(op, dtype):
    winner = 0.0 if op == "max" else -0.0
    items = np.tile([[1, 2, np.nan, -np.inf, np.inf], [-winner, -winner, winner, -winner, -winner]], (1500, 1))
    x = jrg.from_lengths(jnp.asarray(items, dtype), [1000] * 3)
    functions = [
        lambda x: extreme(x.values, op, [1]),
        lambda x: getattr(x, op)(axis=2).values,
        lambda x: jrg.vmap(lambda row: getattr(row, op)(1))(x).values,
        lambda x: jrg.map_elements(getattr(jnp, op), x).values,
    ]
    for function in functions:
        found = np.asarray(jax.jit(function)(x), np.float32)
        assert np.isnan(found[::2]).all()
        assert found[1::2].tobytes() == np.full(1500, winner, np.float32).tobytes()


def test_a_dense_extreme_has_the_gradient_of_jnp():
    array = np.float32([[1, 3, 3], [-1, -5, -2], [0, 0, 0]])
    mask = array > -2
    found = jax.grad(lambda a: (extreme(a, "max", [1], where=mask) * jnp.arange(1, 4)).sum())(array)
    np.testing.assert_allclose(found, [[0, 0.5, 0.5], [2, 0, 0], [1, 1, 1]])


@pytest.mark.parametrize("capacity", [4095, 4096])
def test_fusing_changes_no_zero_and_no_gradient_beside_nan(capacity):
    def mapped(function, x):
        lowered = jax.jit(jrg.vmap(function)).lower(x)
        assert ("@jragged_loop" in lowered.as_text()) == (capacity == 4096)
        return lowered.compile()(x)

    assert (mapped(lambda row: (1 / jnp.maximum(row, 0)).min(), in_rows([-0.0, -0.0], capacity)) == np.inf).all()
    assert (mapped(lambda row: (row * (row > 0)).sum(), in_rows([np.nan, 2], capacity)) == 2).all()
    x = in_rows([1, np.nan, 3, 2], capacity)
    gradient = jax.jit(jax.grad(lambda values, x: jrg.vmap(lambda row: (2 * row).max())(x.with_values(values)).sum()))
    assert not gradient(x.values, x).any()


@pytest.mark.parametrize("capacity", [4095, 4096])
def test_a_parameter_that_the_rules_do_not_know_is_left_to_xla(capacity):
    x = in_rows([100, 100], capacity).astype(np.int8)

    def widely(a):
        return lax.mul(a, a, out_dtype=np.int32)

    assert (jax.jit(jrg.vmap(lambda row: widely(row).sum()))(x) == 20_000).all()
    assert jrg.map_elements(widely, x).max() == 10_000
    halves = x.astype(np.float32) / 64
    found = jax.jit(jrg.vmap(lambda row: lax.mul(row, row, out_dtype=np.int32).sum()))(halves)
    assert (found == 2 * lax.mul(halves.values[0], halves.values[0], out_dtype=np.int32)).all()


def test_another_primitive_of_the_same_name_is_left_to_xla():
    impostor = Primitive("neg")
    impostor.def_abstract_eval(lambda x: x)
    batching.defvectorized(impostor)
    mlir.register_lowering(impostor, mlir.lower_fun(lambda x: x + 1, multiple_results=False))
    x = in_rows([1, 3], 4096)
    assert jrg.map_elements(impostor.bind, x)[0].tolist() == [2, 4]
    job = jrg.fuse(lambda x: x.with_values(impostor.bind((x - x.mean(1, keepdims=True)).values)).sum(1))
    assert (jax.jit(job)(x) == 2).all()


def test_both_paths_decline_a_parameter_that_a_later_jax_adds():
    [equation] = jaxprs.inlined_equations(jax.make_jaxpr(lax.exp)(np.ones(3, np.float32)))
    assert _fuse.dense.is_known(equation) and rules.rule_for(equation)
    for params in ({"base": 10}, {"accuracy": lax.AccuracyMode.HIGHEST}):
        changed = equation.replace(params={**equation.params, **params})
        assert primitives.unknown_parameters(changed) == [*params]
        assert not _fuse.dense.is_known(changed)
        with pytest.raises(rules.Unable):
            rules.rule_for(changed)
