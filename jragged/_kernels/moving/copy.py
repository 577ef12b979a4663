"""Kernels that move items: copying ranges, and compressing by a mask."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jragged._core.kernel_sets import Spec
from jragged._kernels import slots
from jragged._kernels.along.segments import prefix
from jragged._kernels.kernel import Kernel
from jragged._kernels.moving.gather import gather


def _destinations(mask: Array) -> Array:
    return jnp.where(mask, prefix(mask.astype(jnp.int32))[:-1], -1)


_ranges = Kernel(
    "ranges",
    lambda starts, counts, offsets, source, *_, capacity, step: Spec((capacity, *source.shape[1:]), source.dtype),
)
_add_ranges = Kernel(
    "add_ranges", lambda starts, counts, offsets, values, size, step: Spec((size, *values.shape[1:]), values.dtype)
)
_pad = Kernel(
    "pad", lambda values, offsets, width, left: Spec(((offsets.shape[0] - 1) * width, *values.shape[1:]), values.dtype)
)
_shift = Kernel("shift", lambda values, *_, capacity, step: Spec((capacity, *values.shape[1:]), values.dtype))
_roll = Kernel("roll", lambda values, *_, step: values)
_diff = Kernel("diff", lambda values, old, new: values)
_zero_spares = Kernel("zero_spares", lambda values, count: values)
_compress = Kernel("compress", lambda values, mask: values)


def copy_ranges(
    sources: Sequence[Array],
    starts: Array,
    offsets: Array,
    capacity: int,
    *,
    counts: Array | None = None,
    step: int = 1,
) -> Array:
    """A buffer with `pool[starts[i] + step * p]` in slot `offsets[i] + p` for `p < counts[i]`, and zeros elsewhere.

    The pool is `sources` end to end, and no range crosses from one to the next. `counts` defaults to the distances
    between `offsets` and never exceeds them. Here alone `offsets` need not start at 0.
    """
    # An operand of another length stands for the default. `offsets` is one, and costs nothing to pass.
    counts = offsets if counts is None else counts
    return _ranges(starts, counts, offsets, *sources, capacity=capacity, step=step)


def pad(values: Array, offsets: Array, width: int, *, left: bool = False) -> Array:
    """Each row's first `width` items and zeros after them, or with `left` before them: `[nrows * width, *item]`."""
    return _pad(values, offsets, width=width, left=left)


def shift(values: Array, old: Array, new: Array, capacity: int, by: Array | int, step: int = 1) -> Array:
    """The rows `new`, whose item `p` is item `by + step * p` of the same row of `old`, or zero if that has none.

    `by` is one number, or an int32 for each row. `step` is 1 or -1.
    """
    starts = jnp.broadcast_to(jnp.asarray(by, jnp.int32), (old.shape[0] - 1,))
    return _shift(values, old, new, starts, capacity=capacity, step=step)


def roll(values: Array, offsets: Array, by: Array | int) -> Array:
    """Each row with its items `by` places later, and its last ones first. `by` is one int32, or one for each row."""
    return _roll(values, offsets, jnp.broadcast_to(jnp.asarray(by, jnp.int32), (offsets.shape[0] - 1,)), step=1)


def diff(values: Array, old: Array, new: Array) -> Array:
    """The differences of neighbours, in the rows `new`, each of which is one shorter than that of `old`, or empty."""
    return _diff(values, old, new)


def zero_spares(values: Array, count: Array) -> Array:
    """`keep_live` as a kernel, for the end of a stretch of elementwise work, where a CPU has faster ways."""
    if jax.typeof(values).weak_type:  # A kernel's results are never weakly typed.
        return slots.keep_live(values, count)
    return _zero_spares(values, count)


def compress(values: Array, mask: Array) -> Array:
    """The items where `mask` is true, moved to the front of a buffer of the same capacity, and then zeros."""
    return _compress(values, mask)


_shift.deflinear(0)
_diff.deflinear(0)
_pad.deflinear(0)
_roll.deflinear(0)
_roll.deftranspose(lambda cotangents, values, *where, step: {0: _roll(cotangents[0], *where, step=-step)})


@_shift.deftranspose
def _shift_transpose(
    cotangents: Any, values: Spec, old: Array, new: Array, starts: Array, *, step: int, **_: Any
) -> Any:
    return {0: shift(cotangents[0], new, old, len(values), -step * starts, step)}


@_diff.deftranspose
def _diff_transpose(cotangents: Any, values: Spec, old: Array, new: Array) -> Any:
    later, earlier = (shift(cotangents[0], new, old, len(values), by) for by in (-1, 0))
    return {0: later - earlier}


@_pad.deftranspose
def _pad_transpose(cotangents: Any, values: Spec, offsets: Array, *, width: int, left: bool) -> Any:
    counts = jnp.minimum(jnp.diff(offsets), width)
    starts = slots.iota(len(counts)) * width + (width - counts if left else 0)
    return {0: copy_ranges(cotangents, starts, offsets, values.shape[0], counts=counts)}


@_ranges.defjvp
def _ranges_jvp(primals: Sequence[Array], tangents: Sequence[Array | None], **params: Any) -> Any:
    dense_tangents = [jnp.zeros_like(x) if t is None else t for x, t in zip(primals[3:], tangents[3:], strict=True)]
    return _ranges(*primals, **params), _ranges(*primals[:3], *dense_tangents, **params)


@_ranges.deftranspose
def _ranges_transpose(
    cotangents: Any, starts: Array, counts: Array, offsets: Array, *sources: Any, **params: Any
) -> Any:
    bounds = [0, *itertools.accumulate(source.shape[0] for source in sources)]
    pool = _add_ranges(starts, counts, offsets, cotangents[0], size=bounds[-1], step=params["step"])
    return {3 + i: pool[start:stop] for i, (start, stop) in enumerate(itertools.pairwise(bounds))}


_add_ranges.deflinear(3)
_compress.deflinear(0)


@_add_ranges.deftranspose
def _add_ranges_transpose(
    cotangents: Any, starts: Array, counts: Array, offsets: Array, values: Spec, **params: Any
) -> Any:
    return {3: _ranges(starts, counts, offsets, cotangents[0], capacity=values.shape[0], step=params["step"])}


_compress.deftranspose(lambda cotangents, values, mask: {0: gather(cotangents[0], _destinations(mask), unique=True)})
