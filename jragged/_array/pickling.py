"""Pickles a `Ragged` without its spare slots, which may hold items that a filter or a slice has dropped."""

from __future__ import annotations

from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np

from jragged._array import flax_state
from jragged._array.ragged import Ragged, Values, is_ragged, wrap
from jragged._array.validity import require_valid_to_leave
from jragged._core import placement


def with_spares(
    real: np.ndarray, axis: int, size: int, mode: Literal["constant", "edge"], kind: str, key_impl: Any = None
) -> Any:
    """A leaf of a pickle, grown back to `size` along `axis`. `kind` is "numpy", "jax", "weak" or "key"."""
    widths = [(0, size - n if i == axis else 0) for i, n in enumerate(real.shape)]
    array = np.pad(real, widths, mode)
    if kind == "numpy":
        return array
    with placement.outside_traces():
        if kind == "weak":
            return jnp.full(array.shape, array.dtype.type(0).item()).at[...].set(array)
        placed = jax.device_put(array)
        return jax.random.wrap_key_data(placed, impl=key_impl) if kind == "key" else placed


# Pickles name this function, so that name must not follow this file around.
with_spares.__module__ = "jragged._ragged"


class _Cut:
    """Pickles as the first `counts` entries of each member of `leaf`, and loads in its whole shape."""

    def __init__(self, leaf: Any, counts: np.ndarray, mode: Literal["constant", "edge"]) -> None:
        self._leaf, self._counts, self._mode = leaf, counts, mode

    def __reduce__(self) -> tuple[Any, ...]:
        leaf, axis, key_impl = self._leaf, self._counts.ndim, None
        if isinstance(leaf, np.ndarray):
            kind = "numpy"
        elif jax.dtypes.issubdtype(leaf.dtype, jax.dtypes.prng_key):
            kind, leaf, key_impl = "key", jax.random.key_data(leaf), jax.random.key_impl(leaf)
        else:
            kind = "weak" if leaf.weak_type else "jax"
        most = int(self._counts.max(initial=self._mode == "edge"))
        real = np.array(jax.device_get(leaf)[(slice(None),) * axis + (slice(most),)])
        if self._mode == "constant":
            real[np.arange(most) >= self._counts[..., None]] = 0
        return with_spares, (real, axis, leaf.shape[axis], self._mode, kind, key_impl)


def _real_part(values: Values, counts: np.ndarray) -> Values:
    """What stands in a pickle for `values`, of which each member uses `counts` slots."""
    if isinstance(values, dict):
        return {name: _real_part(field, counts) for name, field in values.items()}
    if is_ragged(values):
        ends = np.take_along_axis(jax.device_get(values.offsets), counts[..., None], -1)[..., 0]
        is_full = (counts == values.nrows).all()
        offsets = values.offsets if is_full else _Cut(values.offsets, np.asarray(counts + 1), "edge")
        return _Level(_real_part(values.values, ends), offsets)
    return values if (counts == values.shape[counts.ndim]).all() else _Cut(values, counts, "constant")


class _Level:
    """Pickles as a `Ragged` of these children."""

    def __init__(self, values: Values, offsets: Any) -> None:
        self._children = values, offsets

    def __reduce__(self) -> tuple[Any, ...]:
        return wrap, self._children


def _holds_data(x: Ragged) -> bool:
    leaves = jax.tree.leaves(x, is_leaf=lambda leaf: leaf is None)
    return not placement.is_traced(leaves) and all(isinstance(leaf, (jax.Array, np.ndarray)) for leaf in leaves)


def reduce(x: Ragged) -> tuple[Any, ...]:
    """`x.__reduce__()`. Leaves that are not data, such as shapes, shardings and None, are pickled as they are."""
    if not _holds_data(x):
        return wrap, (x._values, x._offsets)
    require_valid_to_leave("pickle", x)
    return _real_part(x, np.full(x.offsets.shape[:-1], x.nrows)).__reduce__()


def _require_valid_for_flax(x: Ragged) -> None:
    if _holds_data(x):
        require_valid_to_leave("to_state_dict", x)


flax_state.add(Ragged, _require_valid_for_flax)
