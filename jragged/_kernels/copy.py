"""Kernels that move items: copying ranges, and compressing by a mask."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from jragged._core.options import use_native
from jragged._kernels import ffi
from jragged._kernels.gather import gather, scatter_add
from jragged._kernels.primitive import Kernel, Spec
from jragged._kernels.segments import expand, prefix
from jragged._kernels.xla import slots

_ROUND = 64 * 3 * 5 * 7


def _source_slots(starts: Array, counts: Array, offsets: Array, capacity: int, step: int) -> Array:
    """For each slot of the copy, the slot that it comes from, or -1."""
    slot = slots.iota(capacity)
    ends = expand(offsets[:-1] + counts, offsets, capacity) if len(counts) == len(starts) else offsets[-1]
    index = expand(starts - offsets[:-1] * step, offsets, capacity) + slot * step
    return jnp.where((slot >= offsets[0]) & (slot < ends), index, -1)


def _ranges_xla(starts: Array, counts: Array, offsets: Array, *sources: Array, capacity: int, step: int) -> Array:
    return gather(jnp.concatenate(sources), _source_slots(starts, counts, offsets, capacity, step))


def _add_ranges_xla(starts: Array, counts: Array, offsets: Array, values: Array, *, size: int, step: int) -> Array:
    return scatter_add(values, _source_slots(starts, counts, offsets, len(values), step), size)


def _destinations(mask: Array) -> Array:
    return jnp.where(mask, prefix(mask.astype(jnp.int32))[:-1], -1)


def _compress_xla(values: Array, mask: Array) -> Array:
    return slots.put(jnp.zeros_like(values), mask, lax.cumsum(mask.astype(jnp.int32)) - 1, values)


_ranges = Kernel(
    "ranges",
    _ranges_xla,
    lambda starts, counts, offsets, source, *_, capacity, step: Spec((capacity, *source.shape[1:]), source.dtype),
    native=lambda *_, **__: True,
)
_add_ranges = Kernel(
    "add_ranges",
    _add_ranges_xla,
    lambda starts, counts, offsets, values, size, step: Spec((size, *values.shape[1:]), values.dtype),
    native=lambda starts, counts, offsets, values, **_: values.dtype.name in ffi.FLOATS[2:],
)
_compress = Kernel("compress", _compress_xla, lambda values, mask: values, native=lambda *_: True)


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


def live_flags(mask: Array, count: Array) -> Array:
    """`keep_live` for booleans that elementwise work makes and a kernel reads.

    XLA on CPU vectorises that work only if it divides evenly among the threads, so it gets a round part and the rest.
    """
    size, cut = len(mask), len(mask) - len(mask) % _ROUND
    if size < 16 * _ROUND or not use_native():
        return slots.keep_live(mask, count)

    def in_parts() -> Array:
        bounds = jnp.array([0, cut, size], jnp.int32)
        return copy_ranges(
            [mask[:cut], mask[cut:]] if cut < size else [mask], bounds[:2], jnp.minimum(bounds, count), size
        )

    return lax.platform_dependent(cpu=in_parts, default=lambda: slots.keep_live(mask, count))


def compress(values: Array, mask: Array) -> Array:
    """The items where `mask` is true, moved to the front of a buffer of the same capacity, and then zeros."""
    return _compress(values, mask)


@_ranges.defjvp
def _ranges_jvp(primals: Sequence[Array], tangents: Sequence[Array | None], **params: Any) -> Any:
    slopes = [jnp.zeros_like(x) if t is None else t for x, t in zip(primals[3:], tangents[3:], strict=True)]
    return _ranges(*primals, **params), _ranges(*primals[:3], *slopes, **params)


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
