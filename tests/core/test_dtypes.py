"""Every op in every dtype: the result dtype is that of `jax.numpy`, and the values are the oracle's."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from op_table import BY_NAME, OPS, assert_same, kind, ragged, random_rows

import jragged as jrg

NARROW = ["bool", "int8", "int16", "int32", "uint8", "uint16", "uint32", "float16", "bfloat16", "float32", "complex64"]
WIDE = ["int64", "uint64", "float64", "complex128"]
TOLERANCES = {"float16": 1e-2, "bfloat16": 5e-2, "float64": 1e-12, "complex128": 1e-12}

# Between them these reach every kernel whose code depends on the dtype.
COMPUTED = [
    "sum", "prod", "max", "min", "mean", "var", "count_nonzero", "argmax", "logsumexp", "median", "softmax", "cumsum",
    "cummin", "sort", "argsort_descending", "top_k_values", "filter", "flip", "subtract_row_mean",
]  # fmt: skip


def accepted(ops, dtype):
    return [op for op in ops if kind(dtype) in op.kinds]


@pytest.mark.parametrize(
    ("dtype", "x64"), [(d, False) for d in NARROW] + [(d, True) for d in [*WIDE, "int8", "float32"]]
)
def test_result_dtypes(dtype, x64):
    with jax.enable_x64(x64):
        dtype = jnp.dtype(dtype)
        ops, x = accepted(OPS, dtype), ragged(random_rows(dtype=dtype), dtype=dtype)
        results = jax.eval_shape(lambda x: {op.name: op.fn(x) for op in ops}, x)
        row = jax.ShapeDtypeStruct((3,), dtype)
        expected = {op.name: jax.eval_shape(op.dense, row).dtype if op.dense else dtype for op in ops}
        assert {name: result.dtype for name, result in results.items()} == expected
        assert {r.offsets.dtype for r in results.values() if isinstance(r, jrg.Ragged)} == {np.dtype(np.int32)}


@pytest.mark.parametrize("name", NARROW + WIDE)
def test_values(name, kernels):
    dtype = jnp.dtype(name)
    if kind(dtype) == "c" and kernels == "native":
        pytest.skip("complex numbers always take the XLA kernels")
    with jax.enable_x64(name in WIDE):
        ops, rows = accepted(map(BY_NAME.get, COMPUTED), dtype), random_rows(dtype=dtype)
        results = jax.jit(lambda x: {op.name: op.fn(x) for op in ops})(ragged(rows, dtype=dtype))
        for op in ops:
            assert_same(results[op.name], op.oracle(rows), op.name, TOLERANCES.get(name, 1e-5))


UNARY = """abs acos acosh asin asinh atan atanh bitwise_invert ceil conj cos cosh exp expm1 floor imag isfinite isinf
isnan log log10 log1p log2 logical_not negative positive real reciprocal round sign signbit sin sinh sqrt square tan
tanh trunc""".split()  # noqa: SIM905
BINARY = """add atan2 bitwise_and bitwise_left_shift bitwise_or bitwise_right_shift bitwise_xor copysign divide equal
floor_divide greater greater_equal hypot less less_equal logaddexp logical_and logical_or logical_xor maximum minimum
multiply nextafter not_equal pow remainder subtract""".split()  # noqa: SIM905


@pytest.mark.parametrize("dtype", [np.float32, np.int32])
def test_every_elementwise_function_is_its_namesake(dtype):
    x, y = (ragged(random_rows(dtype=dtype, seed=seed), dtype=dtype) for seed in (0, 1))
    names = [name for name in UNARY + BINARY if dtype == np.int32 or "bitwise" not in name]

    def everything(module, x, y):
        return {name: getattr(module, name)(*((x,) if name in UNARY else (x, y))) for name in names}

    found, expected = jax.jit(lambda x, y: (everything(jrg, x, y), everything(jnp, x.values, y.values)))(x, y)
    for name in names:
        assert found[name].dtype == expected[name].dtype, name
        assert_same(np.asarray(found[name].values)[:14], np.asarray(expected[name])[:14], name)


def test_python_scalars_are_weak():
    for dtype in (np.int8, np.uint8, np.float16, jnp.bfloat16):
        x = jrg.asarray([[1, 2], [3]], dtype=dtype)
        assert (x * 2).dtype == (2 - x).dtype == jrg.where(x > 1, x, 0).dtype == dtype
    assert (jrg.asarray([[1]], dtype=np.int8) * 0.5).dtype == np.float32


def test_arithmetic_wraps():
    assert (jrg.asarray([[127], []], dtype=np.int8) + 1).tolist() == [[-128], []]


def test_a_shift_beyond_int32_rolls_exactly():
    x = jrg.asarray([[1, 2, 3], [4, 5], []])
    assert jrg.roll(x, np.uint32(2**31), 1).tolist() == [[2, 3, 1], [4, 5], []]
    assert jrg.roll(x, np.uint32(2**31), 0).tolist() == [[4, 5], [], [1, 2, 3]]


def test_a_requested_dtype(kernels):
    x = jrg.asarray([[100, 100, 100], [1]], dtype=np.int8)
    assert x.sum(1).tolist() == [300, 1]
    assert x.sum(1, dtype=np.int8).tolist() == [44, 1]
    assert jrg.cumsum(x, 1, dtype=np.int32).tolist() == [[100, 200, 300], [1]]
    assert x.mean(1, dtype=np.float16).dtype == np.float16
