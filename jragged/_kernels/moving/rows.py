"""Kernels that choose, join and pair whole rows."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from jragged._core.kernel_sets import Spec
from jragged._kernels.along.segments import prefix
from jragged._kernels.kernel import Kernel, or_zeros


def interleaved(offsets: Sequence[Array], sizes: Sequence[int]) -> tuple[Array, Array]:
    """The starts and offsets for `copy_ranges` that take one row in turn from each source of `sizes`."""
    starts = [one[:-1] + base for one, base in zip(offsets, itertools.accumulate(sizes, initial=0), strict=False)]
    return jnp.stack(starts, axis=1).ravel(), prefix(jnp.stack([*map(jnp.diff, offsets)], axis=1).ravel())


def _items(values: Spec, capacity: int) -> Spec:
    return Spec((capacity, *values.shape[1:]), values.dtype)


_choose = Kernel("choose_rows", lambda offsets, index: (index, Spec((index.shape[0] + 1,), np.int32)))
_ranks = Kernel("ranks", lambda mask, offsets: offsets)
_longest = Kernel("longest", lambda _: Spec((1,), np.int32))
_any = Kernel("any", lambda _: Spec((1,), bool))
_join = Kernel("join", lambda joined, values, *_, capacity: _items(values, capacity))
_pairs = Kernel("pair_members", lambda values, *_, capacity: [_items(values, capacity)] * 2)
_pair_sums = Kernel("pair_sums", lambda firsts, *_, size: _items(firsts, size))
_partners = Kernel("partners", lambda values, *_, capacity: _items(values, capacity))
_partner_sums = Kernel("partner_sums", lambda values, *_, size: _items(values, size))


def choose_rows(offsets: Array, index: Array) -> tuple[Array, Array]:
    """Where the rows at `index` start, and their offsets end to end. A row out of range is empty."""
    starts, chosen = _choose.bind(offsets, index)
    return starts, chosen


def ranks(mask: Array, offsets: Array) -> Array:
    """How many of `mask` are true before each offset: the offsets of the rows after `compress`."""
    return _ranks(mask, offsets)


def longest(offsets: Array) -> Array:
    """The length of the longest row, or 0."""
    return _longest(offsets)[0]


def any_true(flags: Array) -> Array:
    """`flags.any()`, for checks."""
    return _any(flags.ravel())[0]


def join(sources: Sequence[Array], offsets: Sequence[Array], joined: Array, capacity: int) -> Array:
    """The rows `joined`, each made of the same row of every source in turn, and then zeros."""
    return _join(joined, *itertools.chain(*zip(sources, offsets, strict=True)), capacity=capacity)


def pair_members(values: Array, offsets: Array, paired: Array, capacity: int) -> list[Array]:
    """The first and the second members of `itertools.combinations(row, 2)`, in the rows `paired`, and then zeros."""
    return _pairs.bind(values, offsets, paired, capacity=capacity)


def partners(values: Array, left: Array, right: Array, runs: Array, rows: Array, capacity: int) -> Array:
    """The second members of a Cartesian product: for each item of the rows `left`, that row of `values` and `right`.

    The pairs of each such item lie between two of `runs`. The product's own offsets are `rows`: either `runs`, or
    those that start a row.
    """
    return _partners(values, left, right, runs, rows, capacity=capacity)


_partners.deflinear(0)
_partner_sums.deflinear(0)
_partners.deftranspose(lambda given, x, *rows, **_: {0: _partner_sums(given[0], *rows, size=len(x))})
_partner_sums.deftranspose(lambda given, x, *rows, **_: {0: _partners(given[0], *rows, capacity=len(x))})


@_pairs.defjvp
def _pairs_jvp(primals: Sequence[Array], tangents: Sequence[Array], *, capacity: int) -> Any:
    return _pairs.bind(*primals, capacity=capacity), _pairs.bind(tangents[0], *primals[1:], capacity=capacity)


@_pairs.deftranspose
def _pairs_transpose(cotangents: Sequence[Array | None], values: Spec, *offsets: Array, capacity: int) -> Any:
    return {0: _pair_sums(*or_zeros(cotangents, [_items(values, capacity)] * 2), *offsets, size=len(values))}


@_pair_sums.deftranspose
def _pair_sums_transpose(cotangents: Sequence[Array], firsts: Any, _: Any, *offsets: Array, size: int) -> Any:
    return dict(enumerate(_pairs.bind(cotangents[0], *offsets, capacity=len(firsts))))
