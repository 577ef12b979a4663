"""A training state that version 0.1.0 stored, in each of three ways, keeps loading."""

import pickle
import shutil
import warnings
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jragged as jrg

FILES = Path(__file__).parents[1] / "released"
TOKENS = [np.arange(6, dtype=np.float32).reshape(3, 1, 2), np.ones((1, 1, 2), np.float32)]


@pytest.fixture(scope="module")
def state():
    """What was stored, as today's code builds it."""
    x = jrg.asarray(TOKENS)
    return {
        "rows": jrg.asarray([[1.5, 2.0], [], [3.0]], capacity=5),
        "nested": jrg.asarray([[[1], [2, 3]], []], capacity=(4, 6)),
        "records": jrg.asarray([[{"a": 1, "b": [2, 3]}], []]),
        "stack": jrg.stack([jrg.asarray([[1], [2, 3]]), jrg.asarray([[], [4]], dtype=int, capacity=3)]),
        "cache": jrg.nn.KVCache.empty(2, 8, 1, 2).append(x, x).take(jnp.array([1, 0])),
    }


def assert_same_rows(found, state):
    for name in ("rows", "nested", "records", "stack"):
        assert found[name].tolist() == state[name].tolist()


def assert_decoding_goes_on(found, state):
    new = jrg.asarray(jnp.full((2, 1, 1, 2), 0.5))
    assert found["cache"].positions.tolist() == [1, 3]
    results = [own["cache"].append(new, new).attend(new).tolist() for own in (found, state)]
    assert results[0] == results[1]


def test_a_file(state):
    assert_same_rows(jrg.load(FILES / "version_1_state.safetensors"), state)


def test_a_pickle(state):
    found = pickle.loads((FILES / "version_1_state.pickle").read_bytes())
    assert_same_rows(found, state)
    assert_decoding_goes_on(found, state)
    assert (found["nested"].capacity, found["nested"].values.capacity) == (4, 6)
    assert found["error"].needed_capacity == 3
    for name, function in found["functions"].items():
        assert any(function is getattr(module, name, None) for module in (jrg, jrg.nn, jrg.random)), name


def test_an_orbax_checkpoint(state, tmp_path):
    shutil.unpack_archive(FILES / "version_1_orbax.zip", tmp_path / "state")
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # Orbax's own deprecations.
        ocp = pytest.importorskip("orbax.checkpoint")
        with ocp.StandardCheckpointer() as checkpointer:
            found = checkpointer.restore(tmp_path / "state", jax.tree.map(ocp.utils.to_shape_dtype_struct, state))
    assert_same_rows(found, state)
    assert_decoding_goes_on(found, state)
