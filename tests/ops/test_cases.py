"""Inputs that other ragged libraries get wrong."""

import inspect
import math
from pathlib import Path

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from op_table import BY_NAME, OPS, assert_same, ragged, random_rows

import jragged as jrg

pytestmark = pytest.mark.both_jax

inf, nan = np.inf, np.nan


def gradient(function):
    return lambda x: x.with_values(jax.grad(lambda values: function(x.with_values(values)).sum())(x.values))


CASES = {
    "trailing empty rows": ([[], [4, 1], [], [2], [], []], lambda x: x.sum(1), [0, 5, 0, 2, 0, 0]),
    "an identity in the data": ([[-3, -1, -2], [-inf]], lambda x: x.max(1), [-1, -inf]),
    "no position in an empty row": ([[8, 3], [], [5]], lambda x: x.argmin(1), [1, -1, 0]),
    "a position for an identity": ([[-inf, -inf], []], lambda x: x.argmax(1), [0, -1]),
    "positions in the row": ([[1, 9], [7, 2, 7], [4]], lambda x: x.argmax(1), [1, 0, 0]),
    "not reading the next row": ([[1, 2], [3]], lambda x: jrg.take(x, 1, 1, fill_value=0), [2, 0]),
    "all but the last": ([[1, 2, 3], [], [4]], lambda x: x[:, :-1], [[1, 2], [], []]),
    "a negative step": ([[1, 2, 3], [], [4]], lambda x: x[:, ::-2], [[3, 1], [], [4]]),
    "NaN in any place": ([[nan, 2, 5], [2, 5, nan], [2, 5]], lambda x: x.min(1), [nan, nan, 2]),
    "NaN has a position": ([[nan, 2, 5], [2, nan, nan], [2, 5]], lambda x: x.argmax(1), [0, 1, 1]),
    "NaN sorts last": ([[nan, inf, 2], [1, nan]], jrg.sort, [[2, inf, nan], [1, nan]]),
    "NaN has no median": ([[nan, 1, 2], [1, 3]], lambda x: x.median(1), [nan, 2]),
    "overflow": ([[1000, 1000], [], [-1000, -1000]], jrg.softmax, [[0.5, 0.5], [], [0.5, 0.5]]),
    "cancellation": ([[10001.0, 10002, 10003], [5]], lambda x: x.var(1), [2 / 3, 0]),
    "one row leaks": ([[1e30], [1, 2], [inf], [3, 4]], lambda x: jrg.cumsum(x, 1), [[1e30], [1, 3], [inf], [3, 7]]),
    "gradient at zeros": (
        [[2.0, 3, 4], [0, 5, 6], [0, 0, 7]],
        gradient(lambda x: x.prod(1)),
        [[12, 8, 6], [30, 0, 0], [0, 0, 0]],
    ),
    "gradient at ties": ([[4.0, 4, 1], [2]], gradient(lambda x: -x.max(1)), [[-0.5, -0.5, 0], [-1]]),
    "equal rows built apart": ([[1], [2, 3]], lambda x: x + jrg.asarray([[10], [20, 30]]), [[11], [22, 33]]),
}


@pytest.mark.parametrize("name", CASES)
def test_case(name, kernels):
    rows, function, expected = CASES[name]
    assert_same(jax.jit(function)(jrg.asarray(rows)), expected)


def test_sums_accumulate_in_32_bits(kernels):
    x = jrg.asarray([np.ones(1024)], dtype=jnp.bfloat16)
    assert_same(
        jax.jit(lambda x: (x.sum(1), x.sum(), x.mean(1), jrg.cumsum(x, 1)[0, -1]))(x), ([1024], 1024, [1], 1024)
    )


def test_long_sums_do_not_drift(kernels):
    x = jrg.asarray([np.full(10**6, 0.1, np.float32)])
    np.testing.assert_allclose(jax.jit(lambda x: [x.sum(1)[0], jrg.cumsum(x, 1)[0, -1]])(x), 100_000, rtol=1e-5)


def test_spare_slots_do_not_leak():
    x = jrg.from_offsets(np.array([1, 2, 3, nan]), [0, 2, 3])
    assert jax.grad(lambda w: jrg.sum(w * x))(1.0) == 6


def test_no_op_pads_to_the_longest_row(kernels):
    """Lengths are data, so one program serves even rows and one long row, and its memory is the same for both."""
    nrows, capacity = 10**5 + 1, 11 * 10**5
    like = jrg.asarray([[1.0]])
    x = jax.tree.structure(like).unflatten(
        [jax.ShapeDtypeStruct((nrows + 1,), np.int32), jax.ShapeDtypeStruct((capacity,), np.float32)]
    )
    for name in ["var", "softmax", "cumsum", "sort", "filter", "concatenate"]:
        memory = jax.jit(BY_NAME[name].fn).lower(x).compile().memory_analysis()
        assert memory.temp_size_in_bytes < 16 * memory.argument_size_in_bytes, name


def test_one_long_row_among_short_ones(kernels):
    lengths = [1] * 150 + [5000] + [0, 1] * 75
    rng = np.random.default_rng(0)
    rows = [rng.normal(size=n).astype(np.float32).astype(float) for n in lengths]
    ops = [BY_NAME[name] for name in ["var", "argmax", "logsumexp", "softmax", "cummax", "argsort", "roll", "filter"]]
    results = jax.jit(lambda x: [op.fn(x) for op in ops])(ragged(rows, 5300))
    for op, result in zip(ops, results, strict=True):
        assert_same(result, op.oracle(rows), op.name, 1e-4)


def test_a_hundred_batches_trace_once():
    chex.clear_trace_counter()

    @jax.jit
    @chex.assert_max_traces(n=1)
    def score(x):
        return (jrg.softmax(x[x > 0], axis=1) * x[x > 0]).sum(axis=1)

    rng = np.random.default_rng(0)
    for seed in range(100):
        rows = random_rows(rng.integers(0, 7, 6), seed=seed)
        expected = [np.exp(r[r > 0]) @ r[r > 0] / max(np.exp(r[r > 0]).sum(), 1) for r in rows]
        assert_same(score(jrg.asarray(rows, capacity=36)), expected)


def test_the_table_names_every_op_on_rows():
    files = {name: Path(inspect.getsourcefile(f)) for name, f in vars(jrg).items() if inspect.isfunction(f)}
    ops = {name for name, file in files.items() if "_ops" in file.parts and file.name != "elementwise.py"}
    assert "sum" in ops
    elsewhere = {"allclose", "array_equal", "full", "ones_like", "ravel", "zeros_like"}
    assert {name for name in ops - elsewhere if not any(name in op.name for op in OPS)} == set()


def test_a_count_just_below_int32_is_exact():
    with pytest.raises(ValueError, match=f"{math.comb(65536, 2)} items"):
        jrg.combinations(jrg.from_lengths(np.zeros(65536, bool), [65536]), 2, capacity=1)
