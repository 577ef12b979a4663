"""Whether two arrays hold the same numbers."""

from __future__ import annotations

import functools
from typing import Any

import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jragged import _kernels as K
from jragged._array import Ragged, Values, stack_ndim
from jragged._array.capacity import resize
from jragged._array.structure import require_ragged
from jragged._core import dtypes
from jragged._dispatch.compiling import compiled
from jragged._dispatch.stacks import map_stack
from jragged._ops import exact
from jragged._ops.elements.applying import apply


def _is_close(a: Any, b: Any, rtol: Any, atol: Any, equal_nan: bool) -> Array:
    dtype = jnp.result_type(a, b)
    if dtype.kind not in "iu":
        return jnp.isclose(a, b, rtol, atol, equal_nan)
    a, b = (jnp.asarray(x, dtype) for x in (a, b))
    real = dtypes.inexact(dtype)
    return abs(exact.difference(a, b, real)) <= atol + rtol * abs(b.astype(real))


def _agree(a: Values, b: Values, count: Any, same: Any) -> Array:
    """Whether the first `count` slots agree."""
    if isinstance(a, Ragged) and isinstance(b, Ragged):
        inner = _agree(a.values, resize(b.values, a.capacity), a.offsets[-1], same)
        return jnp.all(a.offsets == b.offsets) & inner
    if isinstance(a, dict) and isinstance(b, dict) and a.keys() == b.keys():
        return jnp.stack([_agree(a[name], b[name], count, same) for name in a]).all()
    if isinstance(a, (Ragged, dict)) or isinstance(b, (Ragged, dict)) or a.shape != b.shape:
        return count < 0
    return K.keep_live(same(a, b), count, True).all()


@compiled
def _compare(a: Ragged, b: Ragged, tolerances: dict[str, Any], *, op: str, equal_nan: bool) -> Array:
    def same(x: Array, y: Array) -> Array:
        if tolerances:
            return _is_close(x, y, **tolerances, equal_nan=equal_nan)
        return (x == y) | (equal_nan & (x != x) & (y != y))

    if a.shape != b.shape or stack_ndim(a) != stack_ndim(b):
        return jnp.array(False)
    return map_stack(op, functools.partial(_agree, count=None, same=same), a, b).all()


def array_equal(a: Ragged, b: Ragged, /, *, equal_nan: bool = False) -> Array:
    """Whether `a` and `b` have the same shape, row lengths and elements. Capacity and spare slots are ignored.

    Examples:
        >>> x = jrg.asarray([[1, 2], [3]])
        >>> bool(jrg.array_equal(x, x.with_capacity(10))), bool(jrg.array_equal(x, jrg.asarray([[1], [2, 3]])))
        (True, False)
    """
    op = "array_equal"
    return _compare(require_ragged(op, a, "a"), require_ragged(op, b, "b"), {}, op=op, equal_nan=equal_nan)


def allclose(a: Ragged, b: Ragged, /, *, rtol: float = 1e-5, atol: float = 1e-8, equal_nan: bool = False) -> Array:
    """`array_equal`, with elements compared as by `jnp.isclose`.

    Examples:
        >>> x = jrg.asarray([[1.0, 2.0], [3.0]])
        >>> bool(jrg.allclose(x, x + 1e-6))
        True
    """
    op = "allclose"
    tolerances = {"rtol": rtol, "atol": atol}
    return _compare(require_ragged(op, a, "a"), require_ragged(op, b, "b"), tolerances, op=op, equal_nan=equal_nan)


def isclose(
    a: Ragged | ArrayLike, b: Ragged | ArrayLike, /, *, rtol: float = 1e-5, atol: float = 1e-8, equal_nan: bool = False
) -> Ragged:
    """Whether `abs(a - b) <= atol + rtol * abs(b)`, for every element, as in `jnp.isclose`.

    Examples:
        >>> jrg.isclose(jrg.asarray([[1.0, 2.0], [1.000001]]), 1.0).tolist()
        [[True, False], [True]]
    """
    return apply("isclose", _is_close, a, b, rtol, atol, static=(bool(equal_nan),))
