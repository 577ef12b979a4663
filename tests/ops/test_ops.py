"""Every op of the table against its oracle: eager, jit, vmap, stacks, item axes, records, nesting and edge layouts.

The tests of structure run on the default kernel set alone, since they reach the kernels in no new way.
"""

import functools

import hypothesis
import hypothesis.strategies as st
import jax
import numpy as np
import pytest
from op_table import BY_NAME, CAPACITY, LENGTHS, MAX_LENGTH, OPS, as_lists, assert_same, ragged, random_rows

import jragged as jrg

INSIDE = [op for op in OPS if op.inside_rows]
MOVES = [op for op in OPS if op.moves]
MEMBERS = [random_rows(lengths, seed=i) for i, lengths in enumerate([LENGTHS, (0,) * 6, (6, 6, 2, 0, 1, 5)])]

lengths_that_fit = st.lists(st.integers(0, MAX_LENGTH), min_size=6, max_size=6).filter(lambda n: sum(n) <= CAPACITY)


def together(ops, axis=1):
    """Many ops as one function, which compiles faster than each on its own."""
    return lambda x: {op.name: op.fn(x, axis) for op in ops}


def check(results, rows, item=()):
    for name, result in results.items():
        assert_same(result, BY_NAME[name].oracle(rows, item), name)


def test_the_table_has_distinct_names():
    assert len(BY_NAME) == len(OPS)


@pytest.mark.parametrize("op", OPS, ids=str)
def test_eager_on_the_device_of_the_input(op, kernels, cpus):
    rows = random_rows()
    x = ragged(rows).to_device(cpus[1])
    with jax.transfer_guard("disallow"):
        result = op.fn(x)
    assert {(leaf.device, leaf.committed) for leaf in jax.tree.leaves(result)} == {(cpus[1], True)}
    assert_same(result, op.oracle(rows))


def test_jit_at_any_lengths(kernels):
    function = jax.jit(together(OPS))

    @hypothesis.given(lengths_that_fit, st.integers(0, 99))
    @hypothesis.example([0] * 6, 0)
    @hypothesis.example([6, 6, 6, 2, 0, 0], 0)
    def run(lengths, seed):
        rows = random_rows(lengths, seed=seed)
        check(function(ragged(rows)), rows)

    run()


def test_vmap_over_a_stack(kernels):
    results = jax.jit(jax.vmap(together(OPS)))(jrg.stack([ragged(rows) for rows in MEMBERS]))
    for name, result in results.items():
        assert_same(result, [BY_NAME[name].oracle(rows) for rows in MEMBERS], name)


def test_a_stack_directly():
    results = jax.jit(together(INSIDE, 2))(jrg.stack([ragged(rows) for rows in MEMBERS]))
    for name, result in results.items():
        assert_same(result, [BY_NAME[name].oracle(rows) for rows in MEMBERS], name)


def test_item_axes(kernels):
    rows = random_rows(item=(2, 3))
    results = jax.jit(together([op for op in OPS if op.items]))(ragged(rows))
    for name, result in results.items():
        assert_same(result, BY_NAME[name].oracle(rows), name, 1e-4)


def test_the_inner_axis_of_nested_rows():
    rows = random_rows((3, 0, 6, 1, 4, 2))
    # The last row is spare.
    results = jax.jit(together(INSIDE, 2))(jrg.from_lengths(ragged(rows), [2, 0, 3]))
    for name, result in results.items():
        expected = BY_NAME[name].oracle(rows)
        assert_same(result, [expected[:2], [], expected[2:5]], name)


@pytest.mark.parametrize("form", ["records", "rows", "records with rows"])
def test_items_move_whole(form):
    numbers = ragged(random_rows()).values
    inner = ragged(random_rows([i % 3 for i in range(CAPACITY)]), capacity=200)
    values = {"records": {"a": numbers, "b": {"c": np.arange(40).reshape(20, 2)}}, "rows": inner}.get(
        form, {"a": numbers, "b": inner}
    )
    x = jrg.from_lengths(values, LENGTHS)
    # Windows over records of arrays are an item axis of each field, so they are not lists of records.
    ops = [op for op in MOVES if (op.name, form) != ("windows", "records")]
    items = [item for row in x.tolist() for item in row]
    ids = np.split(np.arange(len(items)), np.cumsum(LENGTHS)[:-1])
    for name, result in jax.jit(together(ops))(x).items():
        assert_same(result, jax.tree.map(items.__getitem__, as_lists(BY_NAME[name].oracle(ids))), name)


@pytest.mark.parametrize(("nrows", "capacity"), [(0, 0), (0, 3), (3, 0)])
def test_nothing_to_work_on(nrows, capacity):
    rows = random_rows((0,) * nrows)
    x = ragged(rows, capacity)
    ops = [op for op in OPS if op.min_rows <= nrows]

    def loss(values):
        results = together(ops)(x.with_values(values))
        return sum(results[op.name].sum() for op in ops if op.differentiable), results

    gradient, results = jax.jit(jax.grad(loss, has_aux=True))(x.values)
    check(results, rows)
    np.testing.assert_array_equal(gradient, np.zeros(capacity))


def test_strict_promotion():
    with jax.numpy_dtype_promotion("strict"):
        x = ragged(random_rows())

        def loss(values):
            results = together(OPS)(x.with_values(values))
            return functools.reduce(jax.lax.add, [results[op.name].sum() for op in OPS if op.differentiable])

        assert jax.eval_shape(jax.grad(loss), x.values).dtype == np.float32


@pytest.mark.parametrize("name", ["mean", "softmax", "filter", "take_rows", "map_elements", "append", "from_padded"])
def test_with_jit_disabled(name):
    rows = random_rows()
    with jax.disable_jit():
        assert_same(BY_NAME[name].fn(ragged(rows)), BY_NAME[name].oracle(rows))
