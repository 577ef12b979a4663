"""Which calls the kernels take, and the trial that they must pass first."""

from __future__ import annotations

import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jragged._core import dtypes
from jragged._core.kernel_sets import Call, Declined
from jragged._kernels.in_jax import in_jax
from jragged._kernels.tuned import trial
from jragged._kernels.tuned.ptx import kernels
from jragged._kernels.tuned.ptx.program import STORED_AS

_MOST_ELEMENTS = 2**30  # Indices have 32 bits, and a search may look twice as far as there are rows.
_MOST_MEMBERS = 2**16 - 1  # The limit of a grid's second axis.


def _try_out() -> None:
    """Uses each thing that the kernels ask of XLA and the device, on rows that cross tiles, in a stack."""
    lengths = np.array([3, 0, 9000, 1, 0, 700])
    offsets = np.append(0, lengths.cumsum()).astype(np.int32)
    values = (np.arange(2 * offsets[-1] * 3) % 7).astype(np.float32).reshape(2, -1, 3)

    def member(values: Array) -> list[Array]:
        bounds = jnp.asarray(offsets)
        [sums] = kernels.reduce(values.astype(jnp.bfloat16), bounds, op="sum", dtype=np.dtype(np.float32))
        return [sums, kernels.softmax(values[:, 0], bounds, log=False)]

    sums, weights = jax.jit(jax.vmap(member))(values)
    rows = np.split(values, offsets[1:-1], axis=1)
    np.testing.assert_array_equal(sums, np.stack([row.sum(1) for row in rows], axis=1))
    powers = [np.exp(row[..., 0].astype(float)) for row in rows]
    np.testing.assert_allclose(weights, np.hstack([row / row.sum(1, keepdims=True) for row in powers]), rtol=1e-4)


why_unusable = trial.on_first_use("segment kernels", _try_out)


def _lacks(call: Call) -> str | None:
    arrays = [*call.operands, *call.results]
    if call.platform != "gpu":
        return "it is for NVIDIA GPUs"
    if others := {array.dtype.name for array in arrays} - set(STORED_AS):
        return f"it takes {', '.join(STORED_AS)}, not {min(others)}"
    if call.params.get("op") in ("sum", "prod") and call.kernel == "reduce":
        if dtypes.is_inexact(arrays[0].dtype) and not dtypes.is_inexact(arrays[-1].dtype):
            return "it does not round floats to integers"
    if reason := trial.why_not_launchable(call):
        return reason
    members = math.prod(call.batch)
    if members > _MOST_MEMBERS or members * sum(array.size for array in arrays) > _MOST_ELEMENTS:
        return f"it takes at most {_MOST_ELEMENTS:,} elements in all, in at most {_MOST_MEMBERS:,} members of a stack"
    return why_unusable()


def _supports(call: Call) -> bool | Declined:
    reason = _lacks(call)
    return Declined(reason) if reason else True


TABLE = {name: in_jax(function, supports=_supports) for name, function in kernels.BY_NAME.items()}
