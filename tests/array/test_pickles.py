"""Pickles that a release made keep loading."""

import copy
import pickle
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jragged as jrg

FILES = Path(__file__).parents[1] / "released"


def test_a_pickle_of_the_first_release_loads():
    found = pickle.loads((FILES / "version_1.pickle").read_bytes())
    assert (found["rows"].tolist(), found["rows"].capacity) == ([[1.5, 2.0], [], [3.0]], 5)
    assert found["records"].tolist() == [[{"a": 1, "b": [2, 3]}], []]
    assert found["stack"].tolist() == [[[1], [2, 3]], [[], [4]]]
    assert len(found["functions"]) > 100
    assert [name for name, function in found["functions"].items() if function is not getattr(jrg, name)] == []


def test_a_method_that_the_first_release_pickled_loads():
    assert pickle.loads(b"\x80\x04cjragged._ragged.array\nRagged.mean\n.") is jrg.Ragged.mean


def test_new_pickles_name_no_file_that_could_move():
    data = pickle.dumps((jrg.softmax, jrg.asarray([[1]])), protocol=0)
    assert b"jragged\nsoftmax" in data and b"jragged._ragged\nwrap" in data


SECRET = 123456789


def _stale(rows, **options):
    """`rows`, over buffers whose spare slots hold `SECRET`."""
    x = jrg.asarray(rows, **options)
    flat = jrg.flatten(x, axis=2) if x.ndim > 2 else x
    values = jnp.where(jnp.arange(flat.capacity) < flat.offsets[-1], flat.values, SECRET)
    return x.with_values(x.values.with_values(values) if x.ndim > 2 else values)


@pytest.mark.parametrize(
    "build",
    [
        lambda: _stale([[1, 2], [], [3]], capacity=9000),
        lambda: _stale([[], []], dtype=int, capacity=9000),
        lambda: _stale([[[1], [2, 3]], []], capacity=(9000, 9000)),
        lambda: jrg.zip({"a": _stale([[1, 2]], capacity=9000), "b": _stale([[[3], []]], capacity=(9000, 7))}),
        lambda: jrg.stack([_stale([[1], []], capacity=9000), _stale([[2, 3], [4]], capacity=9000)]),
        lambda: jrg.stack([_stale([[[1]], []], capacity=(9000, 5)), _stale([[[2], [3]], [[4]]], capacity=(9000, 5))]),
        lambda: jax.device_get(_stale([[1, 2], [3]], capacity=9000)),
        lambda: jrg.from_lengths(jnp.full(9000, 1.5), [1, 2]),
        lambda: jrg.from_lengths(jnp.ones((9000, 2), jnp.bfloat16), [1, 2]),
    ],
)
def test_a_pickle_holds_only_real_items_and_keeps_the_capacity(build):
    x = build()
    data = pickle.dumps(x)
    assert len(data) < 2000 and np.int32(SECRET).tobytes() not in data
    for found in (pickle.loads(data), copy.copy(x), copy.deepcopy(x)):
        assert found.tolist() == x.tolist()
        for a, b in zip(jax.tree.leaves(found), jax.tree.leaves(x), strict=True):
            assert (type(a), jax.typeof(a)) == (type(b), jax.typeof(b))


def test_keys_and_leaves_that_are_not_data_pickle():
    keys = jrg.from_lengths(jax.random.split(jax.random.key(0, impl="rbg"), 4), [2, 1])
    found = pickle.loads(pickle.dumps(keys))
    assert found.capacity == 4 and (found.values[:3] == keys.values[:3]).all()
    x = jrg.asarray([[[1]], []], capacity=(4, 8))
    for tree in (jax.eval_shape(lambda: x), jax.tree.map(lambda _: None, x), jax.tree.map(lambda a: a.size, x)):
        assert jax.tree.flatten(pickle.loads(pickle.dumps(tree))) == jax.tree.flatten(tree)
    assert jax.jit(copy.deepcopy)(x).tolist() == x.tolist()
