"""Arrays that take `x[key] = value`, for libraries that are written against the array API standard.

A `Ragged` is immutable. But such a library, SciPy for one, assigns into its own temporaries, and takes every array that
is not JAX's to allow that. So the standard's namespace hands out fresh `Ragged` objects that are marked here, and
operators pass the mark on to their results. Assigning points that one object at new buffers. No buffer is written to,
and an array that was made in any other way still refuses.
"""

from __future__ import annotations

import weakref
from typing import Any

import jax.numpy as jnp

from jragged._array import Ragged, is_ragged, wrap
from jragged._core import dtypes
from jragged._ops.elements.elementwise import where

_MARKED: weakref.WeakValueDictionary[int, Ragged] = weakref.WeakValueDictionary()


def is_writable(x: Any) -> bool:
    """Whether `x` has the mark."""
    return id(x) in _MARKED


def writable(x: Any) -> Any:
    """A `Ragged` as a new object with the mark, and anything else as it is."""
    if not is_ragged(x):
        return x
    fresh = wrap(x._values, x._offsets, x._known)
    _MARKED[id(fresh)] = fresh
    return fresh


def assign(x: Ragged, key: Any, value: Any) -> None:
    """`x[key] = value`."""
    if not is_writable(x):
        raise TypeError("jragged: a Ragged is immutable. Use x.at[index].set(value), which returns a new one.")
    if getattr(key, "dtype", None) == jnp.bool_ and key.ndim == x.ndim and not is_ragged(value) and not jnp.ndim(value):
        # The mask may be one that `broadcast_to` left with a size of 1 for a ragged axis.
        result = where(key, jnp.asarray(dtypes.as_fill("setitem", value, x.dtype), x.dtype), x)
    else:
        result = x.at[key].set(value)
    for name in ("_values", "_offsets", "_known"):
        object.__setattr__(x, name, getattr(result, name))
