"""`shard` with a number of members."""

import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jragged as jrg

ROWS = [[1.0, 2.0, 3.0], [], [4.0], [5.0, 6.0], [7.0], [], [8.0, 9.0]]


def lists(tree):
    return jax.tree.map(lambda x: x.tolist(), tree, is_leaf=lambda x: isinstance(x, jrg.Ragged))


@functools.partial(jax.jit, static_argnames=("count", "capacity", "nrows"))
def traced(tree, count, capacity, nrows=None):
    return jrg.shard(tree, count, capacity=capacity, nrows=nrows)


@pytest.mark.parametrize("nrows", [None, 3])
def test_the_fullest_member_is_as_small_as_any_cut_makes_it(nrows):
    rng = np.random.default_rng(0)
    for _ in range(20):
        x = jrg.arange(rng.choice([0, 0, 1, 2, 3, 7], 7), capacity=49)
        stack, is_real_row = traced(x, 3, 49, nrows)
        cuts = [[0, *inner, 7] for inner in itertools.combinations_with_replacement(range(8), 2)]
        best = min(np.diff(np.asarray(x.offsets)[cut]).max() for cut in cuts if np.diff(cut).max() <= (nrows or 7))
        assert np.asarray(stack.offsets)[:, -1].max() == best
        assert (stack.shape, jrg.unshard(stack, is_real_row).tolist()) == ((3, nrows or 7, None), x.tolist())


@pytest.mark.both_jax
def test_a_tree_is_cut_alike_eagerly_and_traced(cpus):
    nested = jrg.asarray([[{"a": len(row), "b": row}] * (len(row) % 3) for row in ROWS])
    tree = jax.device_put({"x": jrg.asarray(ROWS, capacity=12), "nested": nested, "id": jnp.arange(7)}, cpus[2])
    stack, is_real_row = jrg.shard(tree, 2)
    assert {leaf.device for leaf in jax.tree.leaves((stack, is_real_row))} == {cpus[2]}
    assert stack["x"].capacity == np.asarray(stack["x"].offsets).max()
    assert lists(jrg.unshard(stack, is_real_row)) == lists(tree)
    assert lists(traced(tree, 2, 9, stack["x"].nrows)) == lists((stack, is_real_row))
    sized, _ = jrg.shard(tree, 2, capacity={"x": 7, "nested": (6, 11)})
    assert (sized["x"].capacity, sized["nested"].capacity, sized["nested"]["b"].values.capacity) == (7, 6, 11)


def test_rows_without_items_are_spread_and_keys_are_cut():
    keys = jax.random.split(jax.random.key(0), 8)
    for tree in (jrg.asarray([[]] * 8), np.ones(8), keys):
        assert jrg.shard(tree, 4)[1].tolist() == [[True, True]] * 4
    assert (jrg.unshard(jrg.shard(keys, 3)) == keys).all()
    assert jrg.unshard(jrg.shard(jrg.asarray(ROWS)[:0], 2)).tolist() == []
    assert jrg.shard(jrg.asarray([[1]]), 3)[0].tolist() == [[[1]], [[]], [[]]]


def _loss(w, x):
    return (jrg.logsumexp(jrg.append(x * w, 0.0, 1, capacity=32), 1) ** 2).sum()


def test_accumulated_gradients_are_those_of_the_whole_batch(kernels):
    x = jrg.asarray(ROWS, capacity=12)

    def accumulated(w, values):
        stack, _ = jrg.shard(x.with_values(values), 3, capacity=5)
        return jax.lax.map(functools.partial(_loss, w), stack).sum()

    whole = jax.jit(jax.grad(lambda w, values: _loss(w, x.with_values(values)), (0, 1)))(0.5, x.values)
    for found, wanted in zip(jax.jit(jax.grad(accumulated, (0, 1)))(0.5, x.values), whole, strict=True):
        np.testing.assert_allclose(found, wanted, 1e-5)


@pytest.mark.both_jax
def test_each_shard_is_cut_where_it_lies(cpus):
    mesh = jax.make_mesh((2,), ("data",), devices=cpus[:2])
    stack, _ = jrg.shard(jrg.asarray(ROWS), jax.NamedSharding(mesh, jax.P("data")), capacity=6, nrows=5)
    assert stack.values.shape == (2, 6)
    cut = jax.vmap(lambda rows: jrg.shard(rows, 2, capacity=4)[0].sum((1, 2)))
    with jax.set_mesh(mesh):
        for function in (cut, jax.shard_map(cut, out_specs=jax.P("data"))):
            totals = jax.jit(function)(stack)
            assert (totals.tolist(), totals.sharding.spec[0]) == ([[6, 4], [18, 17]], "data")


def test_too_little_room_names_the_capacity_that_is_needed(cpus):
    x = jrg.asarray(ROWS)
    error, _ = jax.jit(jrg.checked(lambda x: jrg.shard(x, 2, capacity=3)))(x)
    assert error.needed_capacity == 5
    sharding = jax.NamedSharding(jax.make_mesh((2,), ("data",), devices=cpus[:2]), jax.P("data"))
    for call, kind, message in [
        (lambda: jrg.shard(x, 2, capacity=3), ValueError, "capacity=5 or more"),
        (lambda: jrg.shard(x, sharding, capacity=3), ValueError, "capacity=5 or more"),
        (lambda: traced(x, 2, None), TypeError, "Pass capacity="),
        (lambda: jrg.shard(x, 2, nrows=3), ValueError, "nrows=4 or more"),
        (lambda: jrg.shard(x, 0), ValueError, "at least 1"),
        (lambda: jrg.shard(x, 2, capacity=(9, 9)), ValueError, "more entries"),
        (lambda: jrg.shard({"x": x}, 2, capacity={"y": 9}), ValueError, "has the keys"),
        (lambda: jrg.shard(jrg.stack([x]), 2), ValueError, "is a stack"),
    ]:
        with pytest.raises(kind, match=message):
            call()
