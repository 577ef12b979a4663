"""The C++ kernels agree with their XLA definitions, on every instruction set and for any number of threads."""

import math
import os

import jax
import jax.numpy as jnp
import kernel_cases as cases
import numpy as np
import pytest

import jragged as jrg
from jragged import _kernels as K
from jragged._kernels.native import library

pytestmark = pytest.mark.skipif(jrg.kernels() != "native", reason="the native kernels are not in use here")

TOLERANCE = {"bfloat16": 2e-2, "float16": 3e-3, "float32": 2e-5, "float64": 1e-12}


def variants():
    """Selects each instruction set that this processor has, and then restores the setting."""
    loaded = library.load()
    try:
        yield from (name for name in (b"baseline", b"avx2", b"avx512") if loaded.jragged_select_isa(name))
    finally:
        loaded.jragged_select_isa(os.environ.get("JRAGGED_ISA", "").encode())


def sample(rng, shape, dtype, special):
    if dtype == "bool":
        return rng.random(shape) < 0.3
    if not jnp.issubdtype(dtype, jnp.floating):
        limits = np.iinfo(dtype)
        return np.where(rng.random(shape) < 0.3, 1, rng.integers(limits.min, limits.max, shape, dtype, True)).astype(
            dtype
        )
    values = rng.normal(size=shape)
    if special:
        values = np.where(rng.random(shape) < 0.02, rng.choice([np.inf, -np.inf, 0.0, -0.0, 1.0], shape), values)
        values[rng.integers(0, len(values), 6)] = np.nan
    return values.astype(jnp.dtype(dtype))


def compare(function, dtype, shape, tolerance, nrows=cases.NROWS):
    rng = np.random.default_rng(0)
    function = jax.jit(function)
    with jax.enable_x64("64" in dtype):
        for offsets in cases.layouts(rng, shape[0], nrows):
            values = sample(rng, shape, dtype, special=not tolerance)
            if dtype in TOLERANCE:
                values[offsets[-1] + 50 :] = np.nan
            with jrg.options(kernels="xla"):
                expected = jax.tree.leaves_with_path(jax.device_get(function(values, offsets)))
            for isa in variants():
                for (path, want), got in zip(expected, jax.tree.leaves(function(values, offsets)), strict=True):
                    assert got.dtype == want.dtype
                    if jnp.issubdtype(want.dtype, jnp.floating):
                        got, want = np.asarray(got, np.float64), np.asarray(want, np.float64)
                        scale = np.abs(want[np.isfinite(want)]).max(initial=0)
                        np.testing.assert_allclose(got, want, tolerance, tolerance * scale, err_msg=f"{isa} {path}")
                    else:
                        np.testing.assert_array_equal(got, want, err_msg=f"{isa} {path}")


SHAPES = [(dtype, (cases.CAPACITY,)) for dtype in (*TOLERANCE, "int8", "int32", "uint32", "int64", "uint64")]
SHAPES += [("float32", (900, 75)), ("bfloat16", (900, 3)), ("uint16", (900, 9)), ("float64", (900, 2))]
CASES = [pytest.param(*own, marks=[pytest.mark.thorough] * (own[0] != "float32")) for own in SHAPES]


@pytest.mark.parametrize(("dtype", "shape"), [*CASES, ("bool", (cases.CAPACITY,))], ids=str)
def test_exact_kernels(dtype, shape):
    compare(cases.exact, dtype, shape, 0)


@pytest.mark.parametrize(("dtype", "shape"), CASES, ids=str)
def test_rounded_kernels(dtype, shape):
    compare(cases.rounded, dtype, shape, TOLERANCE.get(dtype, 0))


@pytest.mark.parametrize(("function", "tolerance"), [(cases.exact, 0), (cases.rounded, TOLERANCE["float32"])])
@pytest.mark.thorough
def test_more_rows_than_a_block_or_a_task_takes(function, tolerance):
    compare(function, "float32", (140_003,), tolerance, nrows=9001)


@pytest.mark.parametrize("k", [1, 4, 9, 300])
@pytest.mark.parametrize(
    ("dtype", "item"), [("float32", ()), ("int8", ()), ("bfloat16", (3,)), ("int32", (19,))], ids=str
)
def test_top_k_of_rows_that_threads_share(dtype, item, k):
    size = 200_003 // math.prod(item)
    lengths = [5, size, 0, size + 1]
    values = np.random.default_rng(0).normal(0, 3, (sum(lengths), *item)).round().astype(jnp.dtype(dtype)) + 0
    values[size + 4], values[size + 5] = 99, 99  # At the ends of the long rows. Most other values tie.
    x, rows = jrg.from_lengths(jnp.asarray(values), lengths), np.split(values, np.cumsum(lengths)[:-1])
    positions = [np.argsort(-row.astype(float), axis=0, kind="stable")[:k] for row in rows]
    best = [np.take_along_axis(row, own, 0) for row, own in zip(rows, positions, strict=True)]
    for _ in variants():
        got = jrg.top_k(x, k, axis=1)
        assert [part.tolist() for part in got] == [[row.tolist() for row in part] for part in (best, positions)]


def test_bfloat16_results_round_to_nearest_and_ties_to_even():
    every = np.arange(2**16, dtype=np.uint16).view(jnp.bfloat16)
    values = every[(every.view(np.uint16) & 0x7F80) > 0x100]  # Not those near the subnormals, which XLA flushes.
    factor, offsets = np.array([1.5], jnp.bfloat16), np.array([0, len(values)], np.int32)
    with np.errstate(all="ignore"):
        expected = (values.astype(np.float32) * 1.5).astype(jnp.bfloat16).astype(np.float32)
    for _ in variants():
        np.testing.assert_array_equal(np.asarray(K.with_row(values, factor, offsets, "multiply"), np.float32), expected)


def test_offsets_of_more_rows_than_a_task_takes():
    rng = np.random.default_rng(0)
    lengths, index = rng.poisson(4, 100_001).astype(np.int32), rng.integers(0, 100_001, 70_003, np.int32)
    offsets = np.asarray(K.prefix(lengths))
    np.testing.assert_array_equal(offsets, np.cumsum([0, *lengths]))
    starts, chosen = K.choose_rows(offsets, index)
    np.testing.assert_array_equal(starts, offsets[index])
    np.testing.assert_array_equal(chosen, np.cumsum([0, *lengths[index]]))
    assert np.unique(K.prefix(np.full(100_001, 30_000, np.int32))).tolist() == [0, 2**31 - 1]


@pytest.mark.parametrize("size", [6720 * 20, 150_001])
@pytest.mark.parametrize("spare", [0, 5, 100_000])
def test_large_filters_ignore_spare_slots(size, spare):
    values = np.random.default_rng(0).normal(size=size).astype(np.float32)
    x = jrg.from_lengths(jnp.asarray(values), [1000, size - 1000 - spare])
    kept = jax.jit(lambda x: x[x > 0])(x)
    expected = values[: size - spare][values[: size - spare] > 0]
    assert kept.offsets.tolist() == [0, (values[:1000] > 0).sum(), len(expected)]
    np.testing.assert_array_equal(kept.values, np.pad(expected, (0, size - len(expected))))


@pytest.mark.parametrize("item", [(), (9,), (16,)], ids=["scalars", "parts of cache lines", "whole cache lines"])
def test_results_that_are_streamed_past_the_cache(item):
    rng, size = np.random.default_rng(0), 3_300_000 // math.prod(item)
    lengths = rng.multinomial(size - 77, rng.dirichlet(np.full(300, 2)))
    values, order = rng.random((size, *item), np.float32), rng.permutation(300)
    x, rows = jrg.from_lengths(jnp.asarray(values), lengths), np.split(values[:-77], np.cumsum(lengths)[:-1])
    mask, index, width = rng.random(size) < 0.6, rng.integers(0, size, size, np.int32), int(lengths.max()) // 2

    def copies(x):
        padded = jrg.to_padded(x[:, :width], max_length=width)
        return x[order], jrg.concatenate([x, x], 1), x[x.with_values(mask)], K.gather(x.values, index), padded

    *ragged, gathered, padded = jax.jit(copies)(x)
    expected = [rows[i] for i in order], [part for row in rows for part in (row, row)], [values[:-77][mask[:-77]]]
    for got, parts in zip(ragged, expected, strict=True):
        live, spare = np.split(np.asarray(got.values), [int(got.offsets[-1])])
        assert np.array_equal(live, np.concatenate(parts)) and not spare.any()
    assert np.array_equal(gathered, values[index])
    for got, row in zip(np.asarray(padded), rows, strict=True):
        assert np.array_equal(got[: len(row)], row[:width]) and not got[len(row) :].any()


def test_a_very_large_result_is_zero_where_nothing_is_copied():
    x = jrg.full([3, 0, 40_000] * 100, 1.0)
    for side in ("left", "right"):
        dense = np.asarray(jrg.to_padded(x, side=side))
        expected = np.arange(40_000) < np.asarray(x.lengths)[:, None]
        np.testing.assert_array_equal(dense, expected if side == "right" else expected[:, ::-1])


@pytest.mark.parametrize(("dtype", "dim"), [("float32", 37), ("float32", 3), ("bfloat16", 16), ("float64", 19)])
@pytest.mark.thorough
def test_product_kernels(dtype, dim):
    compare(cases.products, dtype, (900, 2, dim), TOLERANCE[dtype])


@pytest.mark.parametrize(
    ("function", "shape"),
    [
        (cases.exact, (600_000,)),
        (cases.rounded, (600_000,)),
        (cases.rounded, (9000, 70)),
        (cases.products, (1500, 2, 40)),
    ],
)
def test_results_are_identical_for_any_thread_count(function, shape):
    rng = np.random.default_rng(1)
    values, function = rng.normal(size=shape).astype(np.float32), jax.jit(function)
    try:
        for offsets in cases.layouts(rng, shape[0]):
            results = []
            for threads in (1, 2, 7):
                library.load().jragged_set_threads(threads)
                results.append([np.asarray(leaf).tobytes() for leaf in jax.tree.leaves(function(values, offsets))])
            assert results[0] == results[1] == results[2]
    finally:
        library.load().jragged_set_threads(0)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "int8"])
@pytest.mark.parametrize("op", ["sum", "mean", "max", "argmax", "var", "logsumexp", "any", "count_nonzero"])
def test_reductions_allocate_nothing_of_the_size_of_the_values(op, dtype):
    x = jrg.from_lengths(jnp.ones(1_000_000, dtype), np.full(1000, 1000))
    compiled = jax.jit(lambda x: getattr(jrg, op)(x, axis=1)).lower(x).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 50_000


def test_an_unknown_instruction_set_is_refused(monkeypatch):
    monkeypatch.setenv("JRAGGED_ISA", "mmx")
    with pytest.raises(ValueError, match="JRAGGED_ISA='mmx'"):
        library.instruction_set()


@pytest.mark.parametrize("attributes", [{}, {"log": "yes"}])
def test_a_missing_attribute_is_an_error(attributes):
    values, offsets = jnp.ones(3), jnp.array([0, 3])
    call = jax.ffi.ffi_call(library.KERNEL_TARGET, jax.ShapeDtypeStruct((3,), jnp.float32))
    assert call(values, offsets, kernel="softmax", batch=np.int64(0), log=np.int64(0)).sum() == pytest.approx(1)
    with pytest.raises(jax.errors.JaxRuntimeError, match="the attribute 'log' is missing"):
        call(values, offsets, kernel="softmax", batch=np.int64(0), **attributes).block_until_ready()
