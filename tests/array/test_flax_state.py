"""`flax.serialization` takes a `Ragged`, whichever of the two packages is imported first."""

import subprocess
import sys

import jax
import jax.numpy as jnp
import pytest

import jragged as jrg

serialization = pytest.importorskip("flax.serialization", exc_type=ImportError)


def test_a_round_trip():
    x = jrg.asarray([jnp.ones((3, 2, 4)), jnp.ones((1, 2, 4))], dtype=jnp.bfloat16, capacity=6)
    state = {
        "rows": x,
        "records": jrg.asarray([[{"hits": [1, 2], "pt": 0.5}], []]),
        "stack": jrg.stack([x, x]),
        "cache": jrg.nn.KVCache.empty(2, 8, 2, 4).append(x, x).evict(2),
    }
    found = serialization.from_bytes(jax.eval_shape(lambda: state), serialization.to_bytes(state))
    assert found.pop("cache").positions.tolist() == [3, 1]
    for name, rows in found.items():
        assert (rows.tolist(), rows.capacity, rows.dtype) == (
            state[name].tolist(),
            state[name].capacity,
            state[name].dtype,
        )
    assert found["rows"].sum() == 32


def test_damaged_offsets_are_not_stored():
    with pytest.raises(ValueError, match="damaged"):
        serialization.to_bytes(jax.tree.map(lambda leaf: leaf * 2, jrg.asarray([[1, 2]])))


@pytest.mark.thorough
@pytest.mark.parametrize(
    "imports", ["import flax, jragged", "import sys, jragged; assert 'flax' not in sys.modules; import flax"]
)
def test_either_order_of_imports(imports):
    program = f"{imports}; assert flax.serialization.to_bytes({{'x': jragged.asarray([[1], []])}})"
    subprocess.run([sys.executable, "-c", program], check=True)
