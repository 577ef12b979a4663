"""The type itself: building, properties, capacity, broadcasting and the axes that reductions take."""

import copy
import operator
import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from op_table import assert_same

import jragged as jrg

X = [[1, 2, 3], [], [4, 5]]
NESTED = [[[1], [2, 3]], [], [[4, 5, 6], []]]


def test_it_is_a_pytree_with_no_static_data():
    x = jrg.asarray(X, capacity=8)
    assert [jax.tree_util.keystr(path) for path, _ in jax.tree.leaves_with_path(x)] == [".offsets", ".values"]
    assert jax.tree.structure(x) == jax.tree.structure(jrg.asarray([[1.0]]))
    assert jax.eval_shape(lambda x: x * 2, x).shape == (3, None)
    assert "Ragged" in repr(jax.tree.map(lambda _: None, x))
    assert pickle.loads(pickle.dumps(x)).tolist() == copy.deepcopy(x).tolist() == X


@pytest.mark.parametrize(
    ("rows", "options", "shape", "dtype"),
    [
        ([[], [7]], {}, (2, None), np.int32),
        ([np.zeros(0), np.array([7], np.int8)], {}, (2, None), np.int8),
        ([[], []], {}, (2, None), np.float32),
        ([], {}, (0, None), np.float32),
        ([[True], [False]], {}, (2, None), bool),
        ([[1], [2**70, 0.5]], {}, (2, None), np.float32),
        ([[1j]], {}, (1, None), np.complex64),
        ([[[1, 2]], []], {}, (2, None, None), np.int32),
        ([[[1, 2]], []], {"ragged_rank": 1}, (2, None, 2), np.int32),
        ([np.ones((2, 3)), []], {}, (2, None, 3), np.float32),
        ([np.ones((2, 3)), np.ones((1, 2))], {"ragged_rank": 2}, (2, None, None), np.float32),
        (np.ones((2, 0)), {}, (2, None), np.float32),
    ],
)
def test_asarray_finds_the_shape_and_dtype(rows, options, shape, dtype):
    x = jrg.asarray(rows, **options)
    assert (x.shape, x.dtype) == (shape, dtype)
    assert_same(x, rows)


def test_spare_rows_of_an_inner_ragged_are_empty():
    x = jrg.from_lengths(jrg.asarray(X), [1])
    assert (x.values.tolist(), x.sum()) == ([[1, 2, 3], [], []], 6)


def test_capacities():
    small, large = jrg.asarray(X), jrg.asarray(X, capacity=9)
    assert ((small + large).capacity, (large + small).capacity, large[large > 4].capacity) == (5, 9, 9)
    assert jrg.concatenate([small, large]).capacity == jrg.concatenate([small, large], 1).capacity == 14
    assert (large[np.array([0])].capacity, jax.jit(lambda x: x[np.array([0])])(large).capacity) == (3, 9)
    assert (jrg.append(small, 0).capacity, jrg.append(large, 0).capacity) == (8, 9)
    nested = jrg.asarray(NESTED, capacity=(7, 11))
    assert (nested.capacity, nested.values.capacity, nested.tolist()) == (7, 11, NESTED)
    assert jrg.stack([small, large]).values.shape == (2, 9)


def test_comparison_ignores_capacity_and_spare_slots():
    x = jrg.asarray([[1.0, np.nan], []])
    other = jrg.from_lengths(np.array([1, np.nan, 7]), [2, 0])
    assert jrg.array_equal(x, other, equal_nan=True) and not jrg.array_equal(x, other)
    assert jrg.allclose(x + 1e-3, other, atol=1e-2, equal_nan=True) and not jrg.allclose(x + 1, other, equal_nan=True)
    assert not jrg.array_equal(jrg.asarray([[1], [2, 3]]), jrg.asarray([[1, 2], [3]]))


def test_operators():
    names = "add sub mul truediv floordiv mod pow lshift rshift and_ or_ xor lt le gt ge eq ne".split()  # noqa: SIM905

    @jax.jit
    def everything(x):
        binary = [getattr(operator, name)(*pair) for name in names for pair in [(x, 2), (np.int32(2), x)]]
        return [*binary, -x, +x, abs(x), ~x, *divmod(x, 2), round(x / 3), round(x / 3, 1)]

    x = jrg.asarray(X)
    assert_same([result.values for result in everything(x)], everything(x.values))
    assert 4 in x and 0 not in jrg.asarray(X, capacity=9)


def test_broadcasting():
    @jax.jit
    def everything(x, nested):
        column = jnp.array([[10], [20], [30]])
        return (
            x + column,
            jrg.full_like(x, column),
            x[..., None] * jnp.array([1, -1]),
            nested - nested.min(2)[..., None],
        )

    assert_same(
        everything(jrg.asarray(X), jrg.asarray(NESTED)),
        [
            [[11, 12, 13], [], [34, 35]],
            [[10, 10, 10], [], [30, 30]],
            [[[v, -v] for v in row] for row in X],
            [[[0], [0, 1]], [], [[0, 1, 2], []]],
        ],
    )


@pytest.mark.parametrize("axis", [None, 0, 1, -1, (0, 2), (1, 2)])
def test_equal_rows_give_the_dense_result(axis):
    dense = np.random.default_rng(0).normal(size=(2, 3, 4)).astype(np.float32)
    names = ["sum", "max", "std", "median", "any"] + (["argmin"] if not isinstance(axis, tuple) else [])

    @jax.jit
    def everything(x):
        return [getattr(jrg, name)(x, axis, keepdims=True, max_length=3) for name in names]

    expected = [getattr(np, name)(dense, axis, keepdims=True) for name in names]
    assert_same(everything(jrg.asarray(dense, capacity=8)), expected)


def test_ops_along_an_item_axis():
    dense = np.random.default_rng(0).normal(size=(2, 3, 4)).astype(np.float32)

    def everything(x, module, softmax):
        order = module.argsort(x, axis=2)
        return [
            *(getattr(module, name)(x, axis=2) for name in ["sort", "cumsum", "diff", "flip"]),
            softmax(x, 2),
            module.flip(x, (0, 1, 2)),
            module.roll(x, 1, 2),
            module.take(x, np.array([3, 0]), 2),
            module.take_along_axis(x, order, 2),
            module.concatenate([x, x], 2),
        ]

    found = jax.jit(lambda x: everything(x, jrg, jrg.softmax))(jrg.asarray(dense, capacity=8))
    assert_same(found, jax.jit(lambda x: everything(x, jnp, jax.nn.softmax))(dense))


def test_quantile_methods():
    rows, q = [[4.0, 1.0, 9.0, 2.0], [5.0], [7.0, 3.0]], np.array([0, 0.3, 0.9, 1])
    methods = ["linear", "lower", "higher", "midpoint", "nearest"]
    found = jax.jit(lambda x: [x.quantile(q, 1, method=method) for method in methods])(jrg.asarray(rows))
    assert_same(found, [np.transpose([np.quantile(row, q, method=method) for row in rows]) for method in methods])


def test_reductions_over_several_ragged_axes_and_over_a_stack():
    nested, x = jrg.asarray(NESTED, capacity=(6, 9)), jrg.asarray(X)
    stack = jrg.stack([x, x[:, 1:] * 10])
    found = jax.jit(lambda n, s: [n.sum((1, 2)), n.mean(), s.sum((1, 2)), s.max(), s.argmax()])(nested, stack)
    assert_same(found, [[6, 0, 15], 3.5, [15, 100], 50, 7])


def test_concrete_offsets_stay_concrete_under_traced_values():
    x, twin = jrg.asarray(X), jrg.asarray(X)
    assert jax.jit(lambda w: jrg.to_padded(x * w + twin))(2).tolist() == [[3, 6, 9], [0, 0, 0], [12, 15, 0]]
    assert jax.jit(lambda dense: jrg.asarray(dense)[1])(np.eye(2)).tolist() == [0, 1]
    assert jax.grad(lambda w: sum(row.sum() for row in (x * w)[x > 1]))(1.0) == 14
