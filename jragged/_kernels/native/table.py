"""Which calls go to the C++ library: those that it can do, and at which it is faster than XLA."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from jragged._checks import checks, failures
from jragged._core import jax_internals, kernel_sets
from jragged._core.dtypes import MAX_SLOTS
from jragged._core.kernel_sets import Call, Implementation, Spec
from jragged._kernels import slots
from jragged._kernels.along.segments import expand
from jragged._kernels.in_jax import in_jax
from jragged._kernels.moving.copy import copy_ranges
from jragged._kernels.native import direct, ffi, generated
from jragged._kernels.raising import after_early_checks, raising_by

_HALF = ("bfloat16", "float16")
_ROUND = 64 * 3 * 5 * 7  # Whole vectors for each of most numbers of threads.


def _always(*_: Any, **__: Any) -> bool:
    return True


def _in_cpp(can: Callable[..., bool] = _always, *, pays: Callable[..., bool] = _always) -> Implementation:
    """The C++ kernel of the same name. `can` and `pays` take the operands' types and the parameters."""

    def is_able(call: Call) -> bool:
        return ffi.can_call(call) and can(*call.operands, **call.params)

    return Implementation(
        lambda call: is_able(call) and pays(*call.operands, **call.params),
        ffi.lower,
        on_host=lambda call: direct.kernel(call) if is_able(call) else None,
    )


def _width(items: Spec) -> int:
    return math.prod(items.shape[1:])


def _is_float(first: Spec, *_: Spec, **__: Any) -> bool:
    return first.dtype.name in ffi.FLOATS


def _can_compare(values: Spec, *_: Spec, op: str, **__: Any) -> bool:
    """The library compares in signed types, and none of those holds uint64."""
    return op not in ("max", "min") or values.dtype != np.uint64


def _fits_sort_keys(values: Spec, *_: Spec, **__: Any) -> bool:
    """The library packs a position into 29 bits beside its key."""
    return values.shape[0] < 2**29


def _fuses_well(rows: Spec) -> bool:
    """Whether items are so wide that XLA, which fuses their gather into other work, is the faster."""
    return _width(rows) >= 16


def _expand(rows: Spec, offsets: Spec, *, capacity: int, for_elementwise: bool) -> bool:
    return not (for_elementwise and _fuses_well(rows))


def _with_row(values: Spec, items: Spec, offsets: Spec, *, op: str) -> bool:
    """XLA's own loops over 16-bit floats are slow at any width."""
    return values.dtype.name in _HALF or not _fuses_well(items)


def _gather(items: Spec, index: Spec, **_: Any) -> bool:
    """Narrow items, and few, are better left to XLA, which fuses a gather into the work that reads it."""
    size = _width(items) * items.dtype.itemsize
    return size >= 32 and size * len(index) >= 2**16


def _is_full_float(first: Spec, *_: Spec, **__: Any) -> bool:
    """Some kernels add in place, and so take no 16-bit floats."""
    return first.dtype.name in ("float32", "float64")


def _add_ranges(starts: Spec, counts: Spec, offsets: Spec, values: Spec, **_: Any) -> bool:
    return _is_full_float(values)


def _draw(logits: Spec, offsets: Spec, key: Spec) -> bool:
    return _is_float(logits) and _width(logits) < 2**30 and key.ndim == 1


def _row_ids_by_expanding(offsets: Array, *, capacity: int) -> Array:
    # Counting from -nrows makes the zeros of the spare slots come out as nrows.
    nrows = offsets.shape[0] - 1
    return expand(slots.iota(nrows) - nrows, offsets, capacity) + nrows


def _is_large_mask(call: Call) -> bool:
    mask = call.operands[0]
    return mask.dtype == np.bool_ and mask.ndim == 1 and ffi.can_call(call) and mask.shape[0] >= 16 * _ROUND


def _zero_spares_in_parts(mask: Array, count: Array) -> Array:
    """XLA vectorises the work that makes `mask` only if it divides evenly among the threads.

    Reading the mask as a round part and the rest makes XLA compute it as those two.
    """
    size, cut = len(mask), len(mask) - len(mask) % _ROUND
    parts = [mask[:cut], mask[cut:]] if cut < size else [mask]
    bounds = jnp.array([0, cut, size], jnp.int32)
    return copy_ranges(parts, bounds[:2], jnp.minimum(bounds, count), size)


def _attention(first: Spec, *_: Spec, score_mod: Any, **__: Any) -> bool:
    """The library cannot call a function that is written in JAX."""
    return _is_float(first) and score_mod is None


def _lower_attention(ctx: Any, call: Call, operands: Any) -> Any:
    """The library takes a window that no row can fill in place of none."""
    window = {side: MAX_SLOTS for side in ("before", "after") if call.params[side] is None}
    return ffi.lower(ctx, call._replace(params={**call.params, **window}), operands)


def _pad_by_copying(values: Array, offsets: Array, *, width: int, left: bool) -> Array:
    counts, capacity = jnp.minimum(jnp.diff(offsets), width), (offsets.shape[0] - 1) * width
    starts = slots.iota(counts.shape[0]) * width + (width - counts if left else 0)
    return copy_ranges(
        [values], offsets[:-1], jnp.append(starts, jnp.full(1, capacity, jnp.int32)), capacity, counts=counts
    )


def _lower_failure(ctx: Any, call: Call, operands: Any) -> Any:
    """On one device the call raises, so what follows may take its record for a constant. Several must first agree."""
    if not (ffi.can_call(call) and jax_internals.is_on_one_device(ctx)):
        return kernel_sets.SETS[kernel_sets.DEFINITIONS].table[call.kernel].lower(ctx, call, operands)
    ffi.lower(ctx, call, operands, has_side_effect=True)
    return in_jax(lambda offsets, capacity: failures.no_failure()).lower(ctx, call, operands)


def _lower_poison(ctx: Any, call: Call, operands: Any) -> Any:
    """A failed check has raised by now. On several devices it has no side effect, and runs only for being used here."""
    if jax_internals.is_on_one_device(ctx):
        return operands[:1]
    return kernel_sets.SETS[kernel_sets.DEFINITIONS].table["poison"].lower(ctx, call, operands)


TABLE = {
    # Checks
    checks.EARLY: raising_by(ffi.lower_raise),
    checks.LATE: in_jax(after_early_checks, supports=lambda call: call.is_local),  # "damage" has raised too.
    "failure": Implementation(lambda call: call.settings.checks, _lower_failure),
    "damage": Implementation(lambda call: call.settings.checks, _lower_failure),
    "poison": Implementation(lambda call: True, _lower_poison),
    # Offsets
    "prefix": _in_cpp(),
    "row_ids": in_jax(
        _row_ids_by_expanding, supports=lambda call: ffi.can_call(call) and call.operands[0].shape[0] > 1
    ),
    "expand": _in_cpp(pays=_expand),
    "choose_rows": _in_cpp(),
    "ranks": _in_cpp(),
    "longest": _in_cpp(),
    "any": _in_cpp(pays=lambda flags: flags.size >= 2**14),
    # Along rows
    "reduce": _in_cpp(_can_compare),
    "argreduce": _in_cpp(_can_compare),
    "scan": _in_cpp(_can_compare),
    "overlay_sum": _in_cpp(lambda values, *_: values.dtype.itemsize >= 4),
    "rolling_std": _in_cpp(_is_full_float),
    "tie_jvp": _in_cpp(),
    "with_row": _in_cpp(_is_float, pays=_with_row),
    "centered": _in_cpp(),
    "softmax": _in_cpp(),
    "softmax_jvp": _in_cpp(),
    "draw": _in_cpp(_draw),
    "fused": generated.ENTRY,
    # Moving items
    "gather": _in_cpp(pays=_gather),
    "scatter_add": _in_cpp(_is_full_float, pays=_gather),
    "ranges": _in_cpp(),
    "add_ranges": _in_cpp(_add_ranges),
    "compress": _in_cpp(),
    "pad": in_jax(_pad_by_copying, supports=ffi.can_call),
    "join": _in_cpp(),
    "pair_members": _in_cpp(),
    "pair_sums": _in_cpp(_is_full_float),
    "zero_spares": in_jax(_zero_spares_in_parts, supports=_is_large_mask),
    # Ordering
    "sort": _in_cpp(_fits_sort_keys),
    "sort_at": _in_cpp(_fits_sort_keys),
    "argsort": _in_cpp(_fits_sort_keys),
    "top": _in_cpp(_fits_sort_keys),
    "search": _in_cpp(lambda values, *_, side: values.dtype.name in ("float32", "float64", "int32", "int64")),
    "group": _in_cpp(),
    # Products
    "matmul": _in_cpp(_is_float),
    "outer": _in_cpp(_is_float),
    "bag_sum": _in_cpp(_is_float),
    "bag_max": _in_cpp(_is_float),
    "bag_dots": _in_cpp(_is_float),
    "attention": _in_cpp(_attention)._replace(lower=_lower_attention, on_host=None),
    "attention_backward": _in_cpp(_attention)._replace(lower=_lower_attention, on_host=None),
}
