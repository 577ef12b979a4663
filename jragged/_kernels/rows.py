"""Kernels that choose, join and pair whole rows. Simpler kernels define them, in more passes."""

from __future__ import annotations

import itertools
from collections.abc import Sequence

import jax.numpy as jnp
import numpy as np
from jax import Array

from jragged._kernels.copy import copy_ranges
from jragged._kernels.gather import gather
from jragged._kernels.primitive import Kernel, Spec, always
from jragged._kernels.segments import expand, prefix, reduce
from jragged._kernels.xla import slots


def _choose_xla(offsets: Array, index: Array) -> tuple[Array, Array]:
    return gather(offsets[:-1], index), prefix(gather(jnp.diff(offsets), index))


def interleaved(offsets: Sequence[Array], sizes: Sequence[int]) -> tuple[Array, Array]:
    """The starts and offsets for `copy_ranges` that take one row in turn from each source of `sizes`."""
    starts = [one[:-1] + base for one, base in zip(offsets, itertools.accumulate(sizes, initial=0), strict=False)]
    return jnp.stack(starts, axis=1).ravel(), prefix(jnp.stack([*map(jnp.diff, offsets)], axis=1).ravel())


def _join_xla(joined: Array, *parts: Array, capacity: int) -> Array:
    sources, offsets = parts[::2], parts[1::2]
    starts, runs = interleaved(offsets, [*map(len, sources)])
    return copy_ranges(sources, starts, runs + joined[0], capacity)


def _pairs_xla(values: Array, offsets: Array, paired: Array, *, capacity: int) -> tuple[Array, Array]:
    seconds = slots.iota(len(values)) + 1
    runs = prefix(jnp.maximum(expand(offsets[1:], offsets, len(values)) - seconds, 0)) + paired[0]
    return expand(values, runs, capacity), copy_ranges([values], seconds, runs, capacity)


def _items(values: Spec, capacity: int) -> Spec:
    return Spec((capacity, *values.shape[1:]), values.dtype)


_choose = Kernel(
    "choose_rows", _choose_xla, lambda offsets, index: (index, Spec((len(index) + 1,), np.int32)), native=always
)
_ranks = Kernel(
    "ranks", lambda mask, offsets: prefix(reduce(mask, offsets, "count")), lambda mask, offsets: offsets, native=always
)
_longest = Kernel(
    "longest", lambda offsets: jnp.diff(offsets).max(initial=0)[None], lambda _: Spec((1,), np.int32), native=always
)
_any = Kernel("any", lambda flags: flags.any(keepdims=True), lambda _: Spec((1,), bool), native=always)
_join = Kernel("join", _join_xla, lambda joined, values, *_, capacity: _items(values, capacity), native=always)
_pairs = Kernel("pair_members", _pairs_xla, lambda values, *_, capacity: [_items(values, capacity)] * 2, native=always)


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
    """`flags.any()`, for checks. XLA on CPU is slow at it."""
    return _any(flags.ravel())[0] if flags.size >= 2**14 else flags.any()


def join(sources: Sequence[Array], offsets: Sequence[Array], joined: Array, capacity: int) -> Array:
    """The rows `joined`, each made of the same row of every source in turn, and then zeros."""
    return _join(joined, *itertools.chain(*zip(sources, offsets, strict=True)), capacity=capacity)


def pair_members(values: Array, offsets: Array, paired: Array, capacity: int) -> list[Array]:
    """The first and the second members of `itertools.combinations(row, 2)`, in the rows `paired`, and then zeros."""
    return _pairs.bind(values, offsets, paired, capacity=capacity)
