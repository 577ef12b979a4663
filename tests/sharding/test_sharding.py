"""shard, unshard and sharded batches."""

import hypothesis
import hypothesis.strategies as st
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType

import jragged as jrg

pytestmark = pytest.mark.both_jax

ROWS = [[1, 2, 3], [], [4], [5, 6], [7], [], []]


@pytest.fixture(scope="module")
def sharding(cpus):
    return jax.NamedSharding(jax.make_mesh((4,), ("data",), devices=cpus), jax.P("data"))


def lists(tree):
    return jax.tree.map(lambda x: x.tolist(), tree, is_leaf=lambda x: isinstance(x, jrg.Ragged))


@hypothesis.given(st.lists(st.lists(st.lists(st.integers(0, 9), max_size=4), max_size=4), max_size=13))
@hypothesis.example([])
@hypothesis.example([[]] * 5)
def test_unshard_restores_any_rows(sharding, rows):
    tree = {
        "nested": jrg.asarray(rows, ragged_rank=2),
        "pair": (jrg.asarray([[{"a": len(i), "b": i} for i in row] for row in rows]), np.ones((len(rows), 2), bool)),
        "id": np.arange(len(rows)),
    }
    stack, is_real_row = jrg.shard(tree, sharding)
    assert {leaf.sharding for leaf in jax.tree.leaves((stack, is_real_row))} == {sharding}
    assert not np.asarray(stack["nested"].offsets)[:, 0].any()
    assert lists(jrg.unshard(stack, is_real_row)) == lists(jrg.unshard((stack, is_real_row))) == lists(tree)


def test_results_for_each_row_come_back_in_order(sharding, cpus):
    x = jrg.asarray(ROWS, capacity=12)
    stack, is_real_row = jrg.shard(x, sharding)
    results = jax.jit(lambda x: (x.sum(axis=-1), x[x > 2], jrg.to_padded(x, max_length=3)))(stack)
    found = jrg.unshard(results, is_real_row, device=cpus[3])
    assert lists(found) == ([6, 0, 4, 11, 7, 0, 0], [[3], [], [4], [5, 6], [7], [], []], jrg.to_padded(x).tolist())
    assert {leaf.device for leaf in jax.tree.leaves(found)} == {cpus[3]}
    assert int(stack.sum()) == 28


def test_with_one_key_a_row_draws_do_not_depend_on_the_sharding(sharding):
    x, keys = jrg.asarray(ROWS), jax.random.split(jax.random.key(0), len(ROWS))
    draws = jrg.random.uniform(keys, x).tolist()
    for pair, is_real_row in [jrg.shard((keys, x), sharding), *jrg.batches((keys, x), 8, capacity=6, device=sharding)]:
        found, back = jrg.unshard((jrg.random.uniform(*pair), pair[0]), is_real_row)
        assert (found.tolist(), (back == keys).tolist()) == (draws, [True] * len(ROWS))


def test_any_mask_selects_rows(sharding):
    stack, is_real_row = jrg.shard(jrg.asarray(np.arange(12).reshape(12, 1)), sharding)
    assert jrg.unshard(stack, is_real_row & (stack[:, :, 0] % 2 == 0)).tolist() == [[0], [2], [4], [6], [8], [10]]


@pytest.mark.parametrize(
    ("spec", "count"), [(jax.P("a"), 2), (jax.P("b", None), 2), (jax.P(("a", "b")), 4), (jax.P(), 1)]
)
@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
def test_meshes_of_two_axes(cpus, spec, count, kind):
    mesh = jax.make_mesh((2, 2), ("a", "b"), (kind, kind), devices=cpus)
    with jax.set_mesh(mesh):
        stack, is_real_row = jrg.shard(jrg.asarray(ROWS), jax.NamedSharding(mesh, spec))
        totals = jax.jit(lambda x: jrg.cumsum(x, axis=-1))(stack)
        assert (len(stack), totals.values.sharding.is_equivalent_to(stack.values.sharding, 2)) == (count, True)
        assert jrg.unshard(totals, is_real_row).tolist() == [np.cumsum(row).tolist() for row in ROWS]


def test_shards_are_balanced_by_elements(sharding):
    stack, is_real_row = jrg.shard(jrg.arange([6, 3, 3, 2, 2, 2, 1, 1, 1, 1, 1, 1]), sharding)
    assert (stack.capacity, np.asarray(is_real_row).sum(1).tolist()) == (6, [1, 2, 3, 6])
    for rows in (jrg.asarray([[]] * 8), np.ones(8)):
        assert jrg.shard(rows, sharding)[1].shape == (4, 2)


@pytest.mark.parametrize("seed", range(10))
def test_the_fullest_shard_of_skewed_rows_is_within_a_tenth_of_the_mean(sharding, seed):
    lengths = np.minimum(np.floor(2.5 * np.random.default_rng(seed).pareto(1.2, 400_000)), 200_000).astype(np.int32)
    x = jrg.from_lengths(np.zeros(6_000_000, np.int8), lengths)
    stack, _ = jrg.shard(x, sharding)
    used = np.asarray(stack.offsets)[:, -1]
    assert used.sum() == lengths.sum()
    assert stack.capacity == used.max() <= 1.1 * used.mean()


def test_a_sharding_that_cuts_rows_points_to_shard(sharding):
    x = jrg.asarray([[1, 2], [3], [4]])
    for cut in (
        lambda: x.to_device(sharding),
        lambda: jrg.asarray(ROWS, device=sharding),
        lambda: jrg.sum(jax.device_put(x, sharding), axis=1),
        lambda: jax.jit(lambda x: jrg.softmax(x, axis=1))(jax.device_put(x, sharding)),
        lambda: jax.device_put(x, sharding) + 1,
    ):
        with pytest.raises(ValueError, match=r"cut through rows.*jragged\.shard"):
            cut()


def test_bad_calls(sharding, cpus):
    x = jrg.asarray(ROWS)
    stack, is_real_row = jrg.shard(x, sharding)
    for call, error, message in [
        (lambda: jrg.shard(x, cpus[0]), TypeError, "NamedSharding"),
        (lambda: jrg.shard(x, sharding.update(spec=jax.P(None, "data"))), ValueError, "cut through rows"),
        (lambda: jrg.shard((x, np.ones(3)), sharding), ValueError, "same number of rows"),
        (lambda: jrg.shard(stack, sharding), ValueError, "is a stack"),
        (lambda: jax.jit(lambda x: jrg.shard(x, sharding))(x), TypeError, "outside jit"),
        (lambda: jrg.unshard(stack), TypeError, "is_real_row"),
        (lambda: jrg.unshard(x, is_real_row), ValueError, "one entry a row"),
        (lambda: jrg.unshard(jnp.ones(4), is_real_row), ValueError, "one entry a row"),
    ]:
        with pytest.raises(error, match=message):
            call()


@pytest.mark.parametrize("batch_size", [2, 8, 10])
def test_sharded_batches_give_every_row_once_in_order(sharding, batch_size, tmp_path):
    rows = [list(range(i % 7)) for i in range(45)]
    jrg.save(tmp_path / "f", {"x": jrg.asarray(rows), "id": np.arange(45)})
    pairs = jrg.batches(jrg.open_memmap(tmp_path / "f"), batch_size, device=sharding)
    found = [lists(jrg.unshard(pair)) for pair in pairs]
    assert [row for batch in found for row in batch["x"]] == rows
    assert (len(found), max(len(batch["id"]) for batch in found)) == (len(pairs), batch_size)
    assert len({str(jax.tree.map(jax.typeof, pair)) for pair in pairs}) == 1
    assert {leaf.sharding for pair in pairs for leaf in jax.tree.leaves(pair)} == {sharding}
    assert next(iter(pairs))[0]["x"].shape == (4, -(-batch_size // 4), None)


def test_a_replicated_sharding_gives_plain_batches(sharding):
    [(batch, _)] = jrg.batches(jrg.asarray(ROWS), 7, device=sharding.update(spec=jax.P()))
    assert (batch.tolist(), len(batch.values.devices())) == (ROWS, 4)
