"""Kernels that order each row. Each column of the items is sorted on its own."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from jragged._kernels.copy import copy_ranges
from jragged._kernels.gather import gather_columns
from jragged._kernels.primitive import Kernel, Spec
from jragged._kernels.segments import expand
from jragged._kernels.xla import slots, sorting


def _fits_keys(values: Spec, *_: Spec, **__: Any) -> bool:
    """The library packs a position into 29 bits beside its key."""
    return values.shape[0] < 2**29


def _read(values: Array, positions: Array, offsets: Array, kept: Array) -> Array:
    """The elements of the rows `offsets` at `positions`, which are laid out by `kept`."""
    index = positions + slots.column(expand(offsets[:-1], kept, len(positions)), positions)
    return gather_columns(values, slots.keep_live(index, kept[-1], -1), unique=True)


def _top_xla(values: Array, offsets: Array, kept: Array) -> tuple[Array, Array]:
    positions = copy_ranges([argsort(values, offsets, descending=True)], offsets[:-1], kept, len(values))
    return _read(values, positions, offsets, kept), positions


_sort = Kernel("sort", sorting.sort, lambda values, offsets, descending: values, native=_fits_keys)
_argsort = Kernel(
    "argsort", sorting.argsort, lambda values, offsets, descending: Spec(values.shape, np.int32), native=_fits_keys
)
_top = Kernel("top", _top_xla, lambda values, offsets, kept: (values, Spec(values.shape, jnp.int32)), native=_fits_keys)


def sort(values: Array, offsets: Array, *, descending: bool = False) -> Array:
    """Each row in order, NaN counting as the largest, and zeros in spare slots."""
    return _sort(values, offsets, descending=descending)


def argsort(values: Array, offsets: Array, *, descending: bool = False) -> Array:
    """The int32 positions in each row that put it in order. Ties keep their order."""
    return _argsort(values, offsets, descending=descending)


def top(values: Array, offsets: Array, kept: Array) -> tuple[Array, Array]:
    """The largest elements of each row and their positions, as many as the rows `kept` hold, largest first."""
    largest, positions = _top.bind(values, offsets, kept)
    return largest, positions


@_sort.defjvp
def _sort_jvp(primals: Sequence[Array], tangents: Sequence[Array], *, descending: bool) -> Any:
    values, offsets = primals
    order = argsort(values, offsets, descending=descending)
    return _read(values, order, offsets, offsets), _read(tangents[0], order, offsets, offsets)


@_top.defjvp
def _top_jvp(primals: Sequence[Array], tangents: Sequence[Array]) -> Any:
    largest, positions = top(*primals)
    return (largest, positions), (_read(tangents[0], positions, *primals[1:]), None)
