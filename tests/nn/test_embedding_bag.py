"""`nn.embedding_bag` against a dense gather under a mask."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from layer_checks import agree, close, each_transform, normal, offsets_of, rows_of, value_and_vjp

import jragged as jrg

SLOTS, ROWS, WORDS, DIM = 300, 6, 23, 19
LAYOUTS = [[3, 0, 200, 8, 1, 0], [0, 0, 0, 0, 0, 300], [1, 1, 1, 1, 1, 1], [0, 0, 0, 0, 0, 0]]


@functools.cache
def layer(mode):
    def run(layout, table, weights):
        ids = jrg.from_offsets(*layout)
        return jrg.nn.embedding_bag(table, ids, weights=ids.with_values(weights), mode=mode)

    return run


@functools.cache
def oracle(mode):
    def run(layout, table, weights):
        ids, rows = layout
        members = (jnp.arange(ROWS)[:, None] == rows[None])[..., None]
        items = (table[jnp.where(rows >= 0, ids, 0)] * weights[:, None])[None]
        if mode == "max":
            return jnp.where(members.any(1), jnp.where(members, items, -1e30).max(1), 0)
        return (members * items).sum(1) / (jnp.maximum(members.sum(1), 1) if mode == "mean" else 1)

    return run


def ids_of(lengths):
    ids = np.random.default_rng(0).integers(WORDS, size=SLOTS, dtype=np.int32)
    ids[sum(lengths) :] = 2**31 - 1
    return ids


def arrays(lengths, seed=0):
    primals, tangents = ((normal(s, (WORDS, DIM)), normal(s + 1, SLOTS, sum(lengths))) for s in (seed, 9))
    return primals, tangents, normal(seed + 2, (ROWS, DIM))


@pytest.mark.parametrize("mode", ["mean", "max"])
@each_transform
def test_values_and_derivatives(kernels, transform, mode):
    for lengths in LAYOUTS:
        ids = ids_of(lengths)
        layouts = (ids, offsets_of(lengths)), (ids, rows_of(lengths, SLOTS))
        agree(transform, layer(mode), layouts[0], oracle(mode), layouts[1], arrays(lengths))


def test_sum_does_not_divide_by_the_length():
    lengths = LAYOUTS[0]
    layouts = [(ids_of(lengths), rows) for rows in (offsets_of(lengths), rows_of(lengths, SLOTS))]
    agree(value_and_vjp, layer("sum"), layouts[0], oracle("sum"), layouts[1], arrays(lengths))


@pytest.mark.parametrize("poison", [np.nan, np.inf])
@pytest.mark.parametrize("mode", ["mean", "max"])
def test_a_poisoned_bag_reaches_no_other(kernels, mode, poison):
    lengths = LAYOUTS[0]
    ids = np.maximum(ids_of(lengths), 1)
    ids[:3] = 0
    (table, weights), tangents, cotangent = arrays(lengths)
    run = functools.partial(value_and_vjp, layer(mode), (ids, offsets_of(lengths)), (table, weights), tangents)
    before = jax.tree.map(np.array, run(cotangent))
    table[0] = weights[:3] = cotangent[:2] = poison
    after = run(cotangent)
    assert not np.isfinite(after[0][0]).any()
    for a, b, start in zip(jax.tree.leaves(after), jax.tree.leaves(before), [1, 1, 3], strict=True):
        np.testing.assert_array_equal(np.asarray(a)[start:], b[start:])


@pytest.mark.parametrize(
    ("kernels", "mode"), [("native", "mean"), ("native", "max"), ("xla", "mean")], indirect=["kernels"]
)
def test_vmap_over_values_and_offsets(kernels, mode):
    members = [((ids_of(n), offsets_of(n)), *arrays(n, seed=i)) for i, n in enumerate(LAYOUTS)]
    found = jax.vmap(functools.partial(value_and_vjp, layer(mode)))(*jax.tree.map(lambda *xs: np.stack(xs), *members))
    for i, member in enumerate(members):
        close(jax.tree.map(lambda leaf, i=i: np.asarray(leaf)[i], found), value_and_vjp(layer(mode), *member))


TABLE = np.float32([[1, -5], [2, -6], [2, -np.inf]])


def test_max_keeps_negative_values_and_gives_a_tie_to_the_first(kernels):
    ids = jrg.asarray([[0, 2, 1], [], [2]])
    pooled, pull = jax.vjp(jax.jit(lambda table: jrg.nn.embedding_bag(table, ids, mode="max")), TABLE)
    assert pooled.tolist() == [[2, -5], [0, 0], [2, -np.inf]]
    assert pull(np.ones((3, 2), np.float32))[0].tolist() == [[0, 1], [0, 0], [2, 1]]


def test_bfloat16_accumulates_in_float32(kernels):
    pooled = jrg.nn.embedding_bag(np.ones((1, 1), jnp.bfloat16), jrg.from_lengths(np.zeros(4096, np.int32), [4096]))
    assert pooled.dtype == jnp.bfloat16 and pooled.tolist() == [[4096]]


def test_a_long_bag_does_not_drift(kernels):
    ids = jrg.from_lengths(np.zeros(10**6, np.int32), [10**6])
    close(jrg.nn.embedding_bag(np.full((1, 1), 0.1, np.float32), ids), np.array([[1e5]]), 1e-5)


def test_nested_ids_stacks_and_weights_of_another_capacity():
    ids = jrg.asarray([[[0, 1], []], [[1]]], dtype=np.uint8)
    weights = jrg.asarray([[[2, 1], []], [[3]]], capacity=(5, 9))
    assert jrg.nn.embedding_bag(TABLE, ids, weights=weights).tolist() == [[[4, -16], [0, 0]], [[6, -18]]]
    stack = jrg.stack([jrg.asarray([[0, 1], []]), jrg.asarray([[1], [0, 0]])])
    assert jrg.nn.embedding_bag(TABLE, stack).tolist() == [[[3, -11], [0, 0]], [[2, -6], [2, -10]]]


@pytest.mark.parametrize("mode", ["mean", "max"])
@pytest.mark.parametrize("lengths", [[], [0, 0]], ids=["no rows", "no slots"])
def test_zero_sizes(lengths, mode):
    ids = jrg.from_lengths(np.zeros(0, np.int32), lengths)
    value, gradient = jax.jit(jax.value_and_grad(lambda t: jrg.nn.embedding_bag(t, ids, mode=mode).sum()))(TABLE)
    assert value == 0 and not np.any(gradient)


def test_the_gathered_rows_are_never_written_out(kernels):
    slots, dim = 10**6, 128
    shapes = [((slots,), "int32"), ((1001,), "int32"), ((5000, dim), "float32"), ((slots,), "float32")]
    ids, offsets, *primals = (jax.ShapeDtypeStruct(*shape) for shape in shapes)
    cotangent = jax.ShapeDtypeStruct((1000, dim), "float32")
    program = value_and_vjp.lower(layer("sum"), (ids, offsets), primals, (), cotangent).compile()
    assert program.memory_analysis().temp_size_in_bytes < 4 * slots * dim // 8


@pytest.mark.parametrize("bad", [-1, WORDS])
def test_an_id_out_of_range_raises(kernels, bad):
    lengths = LAYOUTS[0]
    ids, given = ids_of(lengths), arrays(lengths)
    ids[100] = bad
    message = f"jragged.nn.embedding_bag: id {bad} is out of range for a table of {WORDS} rows"
    with pytest.raises(IndexError, match=message):
        jrg.nn.embedding_bag(given[0][0], jrg.from_lengths(ids, lengths))
    with pytest.raises((jax.errors.JaxRuntimeError, ValueError), match=message):
        jax.block_until_ready(value_and_vjp(layer("mean"), (ids, offsets_of(lengths)), *given))


def test_bad_input():
    ids = jrg.asarray([[0, 1], [1]])
    with pytest.raises(ValueError, match=r"table must be \[rows, dim\]"):
        jrg.nn.embedding_bag(TABLE[0], ids)
    with pytest.raises(TypeError, match="table must be a dense array"):
        jrg.nn.embedding_bag(ids, ids)
    with pytest.raises(ValueError, match="'median'"):
        jrg.nn.embedding_bag(TABLE, ids, mode="median")
    with pytest.raises(TypeError, match="ids must be a Ragged"):
        jrg.nn.embedding_bag(TABLE, [[0]])
    with pytest.raises(TypeError, match="ids must hold integers"):
        jrg.nn.embedding_bag(TABLE, jrg.asarray([[0.0]]))
    with pytest.raises(TypeError, match="must be real"):
        jrg.nn.embedding_bag(TABLE, ids, weights=ids.with_values(np.ones(3, np.complex64)))
    with pytest.raises(ValueError, match="one scalar an item"):
        jrg.nn.embedding_bag(TABLE, ids, weights=ids.with_values(np.ones((3, 5))))
    with pytest.raises(ValueError, match="different row lengths"):
        jrg.nn.embedding_bag(TABLE, ids, weights=jrg.asarray([[1.0], [1.0, 1.0]]))


@pytest.mark.parametrize(("mode", "heads", "dim"), [("sum", 9, 3), ("mean", 2, 16), ("max", 3, 11)])
def test_one_weight_a_head(kernels, mode, heads, dim):
    def each_head(layout, table, weights):
        return jax.vmap(oracle(mode), (None, 1, 1), 1)(layout, table, weights)

    lengths = LAYOUTS[0]
    ids, primals = ids_of(lengths), (normal(0, (WORDS, heads, dim)), normal(1, (SLOTS, heads), sum(lengths)))
    layouts = (ids, offsets_of(lengths)), (ids, rows_of(lengths, SLOTS))
    agree(value_and_vjp, layer(mode), layouts[0], each_head, layouts[1], (primals, (), normal(2, (ROWS, heads, dim))))
