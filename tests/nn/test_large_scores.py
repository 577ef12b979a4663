"""Attention whose scores are so large that one bit of them outweighs every other key."""

import contextlib

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from layer_checks import close, normal
from platforms import as_on

import jragged as jrg

thorough = pytest.mark.thorough


@pytest.fixture(
    params=[
        (None, None),
        ("cpu", None),
        pytest.param(("gpu", None), marks=thorough),
        pytest.param(("gpu", 30), marks=thorough),
        ("gpu", 80),
    ],
    ids=str,
)
def attend(request):
    """Gives a result and its gradients, in each form of the kernels. LLVM's optimiser is on, since it fuses steps."""
    platform, max_length = request.param

    def passes(x, q, k, v, cotangent):
        def layer(*arrays):
            return jrg.nn.attention(*map(x.with_values, arrays), max_length=max_length).values

        result, vjp = jax.vjp(layer, q, k, v)
        return result, *vjp(cotangent)

    def run(lengths, *arrays):
        x = jrg.from_lengths(np.zeros(sum(lengths)), lengths)
        with as_on(platform) if platform else contextlib.nullcontext():
            compiled = jax.jit(passes, compiler_options={"xla_backend_optimization_level": 3})
            return [np.asarray(array, np.float64) for array in compiled(x, *arrays)]

    return run


@pytest.mark.parametrize(
    ("dtype", "size"),
    [
        (np.float32, 1e5),
        pytest.param(np.float32, 1e15, marks=thorough),
        pytest.param(jnp.bfloat16, 1e5, marks=thorough),
        pytest.param(np.float16, 1e4, marks=thorough),
    ],
)
def test_a_lone_key_takes_all_the_weight_and_equal_keys_share_it(attend, dtype, size):
    lengths = [1, 2, 0, 1, 30, 1]
    rows = np.repeat(np.arange(len(lengths)), lengths)
    q = (normal(0, (len(rows), 2, 23)) * size).astype(dtype)
    k = (normal(1, (len(lengths), 2, 23)) * size).astype(dtype)[rows]
    v, cotangent = ((normal(seed, q.shape) / 16).astype(dtype) for seed in (2, 3))
    result, dq, dk, dv = attend(lengths, q, k, v, cotangent)
    means = (rows[:, None] == rows) / np.array(lengths)[rows]
    tolerance = 4 * float(jnp.finfo(dtype).eps)
    close(result, np.einsum("qk,khd->qhd", means, v.astype(float)), tolerance)
    close(dv, np.einsum("qk,qhd->khd", means, cotangent.astype(float)), tolerance)
    assert np.isfinite(dq).all() and np.isfinite(dk).all()


def test_one_large_token_attends_to_itself(attend):
    token = np.full((1, 1, 2), 1e5, np.float32)
    result, dq, dk, dv = attend([1], token, token, token, np.ones_like(token))
    assert result.tolist() == token.tolist()
    assert (dq.ravel().tolist(), dk.ravel().tolist(), dv.ravel().tolist()) == ([0, 0], [0, 0], [1, 1])
