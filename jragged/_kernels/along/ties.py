"""Running extremes whose gradient is that of `lax.cummax` and `lax.cummin`.

JAX halves the gradient at each tie in the tree of its scan, so only the same tree gives the same shares.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import jax
from jax import Array, lax

from jragged._core import dtypes
from jragged._kernels.along.segments import scan
from jragged._kernels.kernel import Kernel

_tie_jvp = Kernel("tie_jvp", lambda tangent, values, offsets, op, longest, transposed: tangent)
_tie_jvp.deflinear(0)


@_tie_jvp.deftranspose
def _transpose(cotangents: Sequence[Array], _: Any, *operands: Array, transposed: bool, **params: Any) -> Any:
    return {0: _tie_jvp(cotangents[0], *operands, transposed=not transposed, **params)}


@functools.partial(jax.custom_jvp, nondiff_argnums=(2, 3))
def scan_sharing_ties(values: Array, offsets: Array, op: str, longest: int) -> Array:
    """The running `"max"` or `"min"` of floats, in rows of at most `longest` items."""
    return scan(values, offsets, op)


@scan_sharing_ties.defjvp
def _scan_jvp(op: str, longest: int, primals: Sequence[Array], tangents: Sequence[Array]) -> tuple[Array, Array]:
    values, offsets = primals
    wide = (x.astype(dtypes.accumulator(x.dtype)) for x in (tangents[0], lax.stop_gradient(values)))
    tangent_out = _tie_jvp(*wide, offsets, op=op, longest=longest, transposed=False)
    return scan_sharing_ties(values, offsets, op, longest), tangent_out.astype(values.dtype)
