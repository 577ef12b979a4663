"""Finds and checks `max_length`, the bound on the rows that fixes the shape of a dense result."""

from __future__ import annotations

import functools
import itertools

import jax
import jax.numpy as jnp
from jax import Array

from jragged import _kernels as K
from jragged._array.capacity import require_room
from jragged._array.ragged import Ragged, Values, is_ragged
from jragged._checks import checks
from jragged._core import dtypes, placement
from jragged._dispatch.compiling import compiled

MaxLength = int | tuple[int | None, ...] | None


def _all_offsets(values: Values) -> list[list[Array]]:
    """The offsets in `values`, grouped by depth."""
    found = [field for field in jax.tree.leaves(values, is_leaf=is_ragged) if is_ragged(field)]
    return [[x.offsets for x in found], *_all_offsets([x.values for x in found])] if found else []


@compiled
def _longest(*offsets: Array) -> Array:
    return functools.reduce(jnp.maximum, [jnp.diff(one).max(initial=0) for one in offsets])


@compiled
def _require_empty(longest: Array, *, op: str, depth: int) -> Array:
    return longest + require_room(op, longest, 0, "the longest row has", "max_length", depth)


def max_lengths(op: str, x: Ragged, max_length: MaxLength) -> tuple[int, ...]:
    """A bound for each ragged axis: the one given, or the longest row if the offsets are concrete."""
    groups = _all_offsets(x)
    given = tuple(max_length) if isinstance(max_length, (tuple, list)) else (max_length,)
    if len(given) > len(groups):
        raise ValueError(f"jragged.{op}: max_length has {len(given)} entries, but x has {len(groups)} ragged axes.")
    sizes = []
    for offsets, size in itertools.zip_longest(groups, given):
        if size is None and placement.is_traced(offsets):
            raise checks.TracedSizeError(
                f"jragged.{op}: the size of the result depends on row lengths that are being traced. "
                "Pass max_length=, a Python int, or a tuple with one for each ragged axis."
            )
        sizes.append(dtypes.static_int(op, "max_length", jax.device_get(_longest(*offsets)) if size is None else size))
        if size == 0 and not placement.is_traced(offsets):
            # The result is empty, so no check inside its program would ever run.
            _require_empty(_longest(*offsets), op=op, depth=len(sizes) - 1)
    return tuple(sizes)


def require_length(op: str, offsets: Array, max_length: int, depth: int = 0) -> Array | int:
    """A check that no row is longer than `max_length`. `depth` counts the ragged axes outside `offsets`."""
    return require_room(op, K.longest(offsets), max_length, "the longest row has", "max_length", depth)
