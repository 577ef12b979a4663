"""The namespace of the array API standard, and JAX's sparse matrices."""

import os
import subprocess
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental import sparse
from op_table import assert_same

import jragged as jrg

DENSE = np.random.default_rng(0).normal(size=(2, 3, 1, 4)).astype(np.float32)


@pytest.fixture
def xp():
    return jrg.asarray([[1]]).__array_namespace__()


CALLS = {
    "astype": lambda xp, x: xp.astype(x * 9, xp.int32),
    "broadcast_arrays": lambda xp, x: xp.broadcast_arrays(x[..., :1], xp.arange(4))[1],
    "broadcast_to": lambda xp, x: xp.broadcast_to(x, (*x.shape[:2], 2, 4)),
    "concat": lambda xp, x: xp.concat([x, x], axis=1),
    "cumulative_sum": lambda xp, x: xp.cumulative_sum(x, axis=1, include_initial=True),
    "cumulative_prod": lambda xp, x: xp.cumulative_prod(x, axis=-1, include_initial=True),
    "diff": lambda xp, x: xp.diff(x, axis=1, prepend=x[:, -1:]),
    "expand_dims": lambda xp, x: xp.expand_dims(x, axis=-2),
    "flip": lambda xp, x: xp.flip(x),
    "full_like": lambda xp, x: xp.full_like(x, fill_value=2),
    "matmul": lambda xp, x: xp.matmul(x, xp.ones((4, 2))),
    "matrix_transpose": lambda xp, x: xp.matrix_transpose(x),
    "permute_dims": lambda xp, x: xp.permute_dims(x, (0, 1, 3, 2)),
    "reshape": lambda xp, x: xp.reshape(x, (-1,)),
    "roll": lambda xp, x: xp.roll(x, (1, 2), axis=(1, 3)),
    "sort": lambda xp, x: xp.sort(x, axis=1, stable=True),
    "squeeze": lambda xp, x: xp.squeeze(x, axis=2),
    "stack": lambda xp, x: xp.stack([x, -x], axis=-1),
    "std": lambda xp, x: xp.log(xp.std(x, axis=1, correction=1)),
    "take_along_axis": lambda xp, x: xp.take_along_axis(x, xp.argsort(x, stable=True)),
    "tile": lambda xp, x: xp.tile(x, (2, 1, 2)),
    "unique_values": lambda xp, x: xp.unique_values(x),
    "unstack": lambda xp, x: xp.unstack(x, axis=-1),
    "vecdot": lambda xp, x: xp.vecdot(x, x, axis=-3),
    "vector_norm": lambda xp, x: xp.linalg.vector_norm(x, axis=(1, 3), ord=1),
}


@pytest.mark.thorough
@pytest.mark.parametrize("name", CALLS)
def test_rows_of_one_length_are_as_in_jnp(name, xp):
    with jax.numpy_rank_promotion("allow"):
        assert_same(CALLS[name](xp, jrg.asarray(DENSE)), CALLS[name](jnp, jnp.asarray(DENSE)))


@pytest.mark.both_jax
def test_dtypes_versions_and_what_has_no_meaning(xp):
    x = jrg.asarray([[1.0], []])
    assert xp.isdtype(x.dtype, "real floating") and xp.result_type(x, xp.int8) == xp.float32 == xp.finfo(x).dtype
    assert x.__array_namespace__(api_version="2023.12") is xp and xp.rolling is jrg.rolling
    with pytest.raises(ValueError, match="api_version"):
        x.__array_namespace__(api_version="1999.01")
    with pytest.raises(TypeError, match="tril has no meaning"):
        xp.tril(x)


def test_only_the_namespaces_own_arrays_take_assignment(xp):
    x = jrg.asarray([[1.0, 2.0], [3.0]])
    own = xp.asarray(x) + 0
    own[x > 2] = 9
    own[:, 0] -= 1
    assert own.tolist() == [[0, 2], [8]] and x.tolist() == [[1, 2], [3]]
    for immutable in (x, x + 0, jrg.exp(own)):
        with pytest.raises(TypeError, match="immutable"):
            immutable[0] = 1


@pytest.mark.thorough
def test_scipy_runs_on_rows():
    """SciPy reads its switch when it is imported."""
    program = """
import jax, numpy as np, scipy.special, scipy.stats, jragged as jrg
rows = [[1.0, 2.0, 600.0], [3.0, 3.0], [4.0, 5.0]]
x = jrg.asarray(rows, capacity=9)
for logsumexp in (lambda x: scipy.special.logsumexp(x, axis=1), jax.jit(lambda x: scipy.special.logsumexp(x, 1))):
    np.testing.assert_allclose(logsumexp(x), [np.logaddexp.reduce(row) for row in rows], 1e-6)
np.testing.assert_allclose(scipy.special.logsumexp(x), 600)
first = (rows[0] - np.mean(rows[0])) / np.std(rows[0])
np.testing.assert_allclose(scipy.stats.zscore(x, axis=1).ravel(), [*first, np.nan, np.nan, -1, 1], 1e-6)
np.testing.assert_allclose(scipy.stats.zscore(x, axis=None).ravel(), scipy.stats.zscore(sum(rows, [])), 1e-5)
assert x.tolist() == rows
"""
    environment = {**os.environ, "SCIPY_ARRAY_API": "1"}
    subprocess.run([sys.executable, "-c", program], check=True, env=environment, cwd=Path(jrg.__file__).parents[1])


@pytest.mark.thorough
@pytest.mark.both_jax
def test_a_bcsr():
    dense = jnp.array([[0.0, 2, 1], [0, 0, 0], [4, 0, 0]])
    matrix = sparse.BCSR.fromdense(dense, nse=5)
    for rows in (jrg.asarray(matrix), jax.jit(jrg.asarray)(matrix)):
        assert rows["data"].tolist() == [[2, 1], [], [4]] and rows["indices"].tolist() == [[1, 2], [], [0]]
    batch = sparse.BCSR.fromdense(jnp.stack([dense, -dense]), n_batch=1)
    with pytest.raises(ValueError, match=r"jax.vmap\(jragged.asarray\)"):
        jrg.asarray(batch)
    assert jax.vmap(jrg.asarray)(batch)["data"].sum(2).tolist() == [[3, 0, 4], [-3, 0, -4]]
