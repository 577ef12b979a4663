"""`x @ w`, with shared weights and with one matrix a row."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from layer_checks import agree, close, each_transform, normal, offsets_of, rows_of, value_and_vjp

import jragged as jrg

SLOTS, ROWS, M, N = 400, 6, 7, 19
LAYOUTS = [[3, 0, 290, 64, 1, 0], [0, 0, 0, 0, 0, 400], [1, 1, 1, 1, 1, 1], [0, 0, 0, 0, 0, 0]]


def layer(offsets, x, w):
    return (jrg.from_offsets(x, offsets) @ w).values


def oracle(rows, x, w):
    members = (rows[:, None] == jnp.arange(ROWS)[None]).astype(x.dtype)
    return jnp.einsum("tr,tm,rmn->tn", members, x, jnp.broadcast_to(w, (ROWS, M, N)))


def arrays(lengths, shape=(ROWS, M, N), dtype=np.float32, seed=0):
    live = sum(lengths)
    primals, tangents = ((normal(s, (SLOTS, M), live, dtype), normal(s + 1, shape, None, dtype)) for s in (seed, 9))
    return primals, tangents, normal(seed + 2, (SLOTS, N), live, dtype)


@pytest.mark.parametrize("shape", [(M, N), (ROWS, M, N)], ids=["shared", "per row"])
@each_transform
def test_values_and_derivatives(kernels, transform, shape):
    for lengths in LAYOUTS:
        agree(transform, layer, offsets_of(lengths), oracle, rows_of(lengths, SLOTS), arrays(lengths, shape))


def test_bfloat16_accumulates_in_float32(kernels):
    lengths = LAYOUTS[1]
    given = jax.tree.map(np.ones_like, arrays(lengths, dtype=jnp.bfloat16))
    product, (_, gradient) = value_and_vjp(layer, offsets_of(lengths), *given)
    assert product.dtype == gradient.dtype == jnp.bfloat16
    assert (np.asarray(product) == M).all() and (np.asarray(gradient)[-1] == 400).all()


@pytest.mark.parametrize("poison", [np.nan, np.inf])
@pytest.mark.parametrize("row", [0, 1, 2])
def test_a_poisoned_row_reaches_no_other(kernels, row, poison):
    lengths = LAYOUTS[0]
    (x, w), tangents, cotangent = arrays(lengths)
    before = jax.tree.leaves(value_and_vjp(layer, offsets_of(lengths), (x, w), tangents, cotangent))
    slots = rows_of(lengths, SLOTS) == row
    x[slots] = w[row] = cotangent[slots] = poison
    after = jax.tree.leaves(value_and_vjp(layer, offsets_of(lengths), (x, w), tangents, cotangent))
    for a, b, others in zip(after, before, [~slots, ~slots, np.arange(ROWS) != row], strict=True):
        np.testing.assert_array_equal(np.asarray(a)[others], np.asarray(b)[others])


def test_vmap_over_values_and_offsets(kernels):
    members = [(offsets_of(lengths), *arrays(lengths, seed=i)) for i, lengths in enumerate(LAYOUTS)]
    found = jax.vmap(functools.partial(value_and_vjp, layer))(*jax.tree.map(lambda *xs: np.stack(xs), *members))
    for i, member in enumerate(members):
        close(jax.tree.map(lambda leaf, i=i: np.asarray(leaf)[i], found), value_and_vjp(layer, *member))


@pytest.mark.parametrize(
    ("shape", "w_shape"),
    [
        ((3, 2, 4), (4,)),
        ((3, 2, 4), (1, 4, 5)),
        ((3, 2, 6, 4), (4, 5)),
        ((3, 2, 6, 4), (3, 4, 5)),
        ((3, 0, 4), (3, 4, 5)),
        ((0, 2, 4), (0, 4, 5)),
        ((3, 2, 0), (3, 0, 5)),
    ],
)
def test_item_axes_and_zero_sizes(kernels, shape, w_shape):
    x, w = normal(0, shape), normal(1, w_shape)
    expected = x @ (w[:, None] if x.ndim == 4 and w.ndim == 3 else w)
    close(np.asarray((jrg.asarray(x) @ w).values).reshape(expected.shape), expected)


@pytest.mark.parametrize("dtype", [np.int32, np.int8, bool, np.complex64])
def test_other_dtypes_follow_jnp(dtype):
    x, w = (normal(0, (2, 3, 4)) * 9).astype(int).astype(dtype), (normal(1, (2, 4, 2)) * 2).astype(int).astype(dtype)
    found = jrg.asarray(x) @ w
    assert found.dtype == dtype and found.tolist() == (x @ w).tolist()


def test_nested_rows_take_the_matrix_of_their_outermost_row():
    x = jrg.asarray([[[[1.0]], [[2.0], [3.0]]], [], [[], [[4.0]]]], ragged_rank=2, capacity=(6, 7))
    assert (x @ np.float32([[[10]], [[20]], [[30]]])).tolist() == [[[[10]], [[20], [30]]], [], [[], [[120]]]]


@pytest.mark.parametrize("w_shape", [(4, 5), (3, 4, 5), (2, 3, 4, 5)])
def test_stacks(kernels, w_shape):
    x, w = normal(0, (2, 3, 2, 4)), normal(1, w_shape)
    found = jrg.stack([jrg.asarray(member) for member in x]) @ w
    assert found.shape == (2, 3, None, 5)
    close(np.asarray(found.values).reshape(2, 3, 2, 5), x @ w)


def test_one_matrix_a_row_takes_no_memory_for_each_item_and_matrix(kernels):
    shapes = [((65,), jnp.int32), ((8192, 256), jnp.float32), ((64, 256, 256), jnp.float32)]
    program = jax.jit(layer).lower(*(jax.ShapeDtypeStruct(*shape) for shape in shapes)).compile()
    assert program.memory_analysis().temp_size_in_bytes < 2 * 4 * (2 * 8192 * 256 + 64 * 256 * 256)


def test_bad_input():
    x = jrg.asarray(np.ones((3, 2, 4), np.float32))
    for w in (np.ones((5, 4)), np.ones(()), np.ones((3, 3, 4, 5))):
        with pytest.raises(ValueError, match=r"cannot multiply shapes \(3, None, 4\) and"):
            x @ w
    with pytest.raises(ValueError, match="To contract the length"):
        jrg.asarray([[1.0, 2.0]]) @ np.ones((2, 2))
    with pytest.raises(ValueError, match="one matrix a row"):
        x @ np.ones((2, 4, 5))
    for w in (x, 2.0, None):
        with pytest.raises(TypeError, match="must be a dense array"):
            x @ w
    with pytest.raises(TypeError, match="holds records"):
        x.with_values({"a": x.values}) @ np.ones((4, 4))
