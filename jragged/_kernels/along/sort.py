"""Kernels that order each row. Each column of the items is sorted on its own."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from jragged._core import dtypes
from jragged._core.kernel_sets import Spec
from jragged._kernels import slots
from jragged._kernels.along.segments import expand
from jragged._kernels.kernel import Kernel
from jragged._kernels.moving.copy import copy_ranges
from jragged._kernels.moving.gather import gather_columns


def read_rows(values: Array, positions: Array, offsets: Array, kept: Array) -> Array:
    """The elements of the rows `offsets` at `positions`, which are laid out by `kept`."""
    index = positions + slots.column(expand(offsets[:-1], kept, len(positions)), positions)
    return gather_columns(values, slots.keep_live(index, kept[-1], -1), unique=True)


_sort = Kernel("sort", lambda values, offsets, descending: values)
_sort_at = Kernel("sort_at", lambda values, offsets, ranks, descending: values)
_argsort = Kernel("argsort", lambda values, offsets, descending: Spec(values.shape, np.int32))
_top = Kernel("top", lambda values, offsets, kept: (values, Spec(values.shape, jnp.int32)))
_search = Kernel("search", lambda values, offsets, queries, query_offsets, side: Spec(queries.shape, np.int32))


def sort(values: Array, offsets: Array, *, descending: bool = False) -> Array:
    """Each row in order, NaN counting as the largest, and zeros in spare slots. Descending reverses ties too."""
    return _sort(values, offsets, descending=descending)


def sort_at(values: Array, offsets: Array, ranks: Array) -> Array:
    """`sort`, for a caller that reads only three slots of each row: at its int32 rank, after that, and the last.

    The others may hold anything, so a kernel set need not sort a long row.
    """
    return _sort_at(values, offsets, ranks, descending=False)


def argsort(values: Array, offsets: Array, *, descending: bool = False) -> Array:
    """The int32 positions in each row that put it in order. Ties keep their order."""
    return _argsort(values, offsets, descending=descending)


def top(values: Array, offsets: Array, kept: Array) -> tuple[Array, Array]:
    """The largest elements of each row and their positions, as many as the rows `kept` hold, largest first."""
    largest, positions = _top.bind(values, offsets, kept)
    return largest, positions


def search(values: Array, offsets: Array, queries: Array, query_offsets: Array, side: str) -> Array:
    """For each query, how many of the scalars in its sorted row go before it, on the `"left"` or the `"right"`."""
    dtype = jnp.result_type(values, queries)
    values, queries = (x.astype(dtype).astype(dtypes.accumulator(dtype)) for x in (values, queries))
    return _search(values, offsets, queries, query_offsets, side=side)


@_sort.defjvp
def _sort_jvp(primals: Sequence[Array], tangents: Sequence[Array], *, descending: bool) -> Any:
    values, offsets = primals
    order = argsort(values, offsets)
    if descending:
        order = copy_ranges([order], offsets[1:] - 1, offsets, len(values), step=-1)
    return read_rows(values, order, offsets, offsets), read_rows(tangents[0], order, offsets, offsets)


_sort_at.defjvp(lambda primals, tangents, descending: _sort_jvp(primals[:2], tangents, descending=descending))


@_top.defjvp
def _top_jvp(primals: Sequence[Array], tangents: Sequence[Array]) -> Any:
    largest, positions = top(*primals)
    return (largest, positions), (read_rows(tangents[0], positions, *primals[1:]), None)
