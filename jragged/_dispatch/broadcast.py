"""Lines operands up slot by slot: equal row lengths, and NumPy's broadcasting with ragged axes."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jragged import _kernels as K
from jragged._array.capacity import resize
from jragged._array.ragged import Known, Ragged, Values, is_ragged, levels, stack_ndim, wrap
from jragged._array.structure import compose_offsets, has_ragged, map_fields
from jragged._checks import checks
from jragged._dispatch.compiling import compiled


class ShapeError(ValueError, IndexError):
    """An argument, which may be part of an index, does not have one entry for each row."""


def _first_difference(a: Array, b: Array) -> list[Array]:
    return checks.at_first(a[1:] != b[1:], jnp.diff(a), jnp.diff(b))


def require_equal(a: Array, b: Array, message: str) -> Array | int:
    """A check that two arrays of offsets are equal. `message` takes the first row that differs, and its two lengths."""
    return checks.require(K.any_true(a != b), ValueError, message, a, b, explain=_first_difference)


@compiled
def _equal_offsets(a: Array, b: Array, *, op: str) -> Array:
    """`compiled`, so that concrete offsets under traced values are compared at once and stay concrete."""
    message = (
        f"jragged.{op}: the operands have different row lengths: row {{0}} has {{1}} items in one and {{2}} in the "
        "other. Select the same items from both."
    )
    return a + require_equal(a, b, message)


def same_offsets(op: str, a: Array, b: Array) -> Array:
    """Offsets that raise when used unless `a` and `b` are equal."""
    if a.shape[0] != b.shape[0]:
        raise ValueError(f"jragged.{op}: one operand has {len(a) - 1} rows and another {len(b) - 1}. They must agree.")
    return a if a is b else _equal_offsets(a, b, op=op)


def _is_checked_against(x: Ragged, other: Ragged) -> bool:
    return any(offsets is other.offsets for offsets in (x.offsets, *x._known.equal_offsets))


def _have_one_origin(x: Ragged, other: Ragged) -> bool:
    return any(a is b for a in x._known.equal_offsets for b in other._known.equal_offsets)


def _with_same_rows(op: str, x: Ragged, other: Ragged) -> Ragged:
    """`x`, with offsets that raise when used unless `other` has the same.

    The result remembers what it was compared with, so that a chain such as `(a + b) * b - a` is checked once.
    """
    if _is_checked_against(x, other) or _have_one_origin(x, other):
        return x
    if _is_checked_against(other, x):
        return wrap(x.values, other.offsets, other._known)
    equal = x.offsets, other.offsets, *x._known.equal_offsets, *other._known.equal_offsets
    return wrap(x.values, same_offsets(op, x.offsets, other.offsets), Known(equal))


def _shared_levels(op: str, chains: Sequence[Sequence[Ragged]]) -> list[Ragged]:
    """For each depth, the first chain's level there, with offsets that are checked against all the others'."""
    shared: list[Ragged] = []
    outer_check: Array | None = None
    for depth in range(max(map(len, chains))):
        present = [chain[depth] for chain in chains if len(chain) > depth]
        if shared:
            nrows = shared[-1].capacity
            present = [x if x.nrows == nrows else resize(x, nrows) for x in present]
        level = functools.reduce(functools.partial(_with_same_rows, op), present)
        if outer_check is not None:
            # Whoever reads only the inner offsets must meet the outer check too.
            level = wrap(level.values, level.offsets + outer_check)
        if level.offsets is not present[0].offsets:
            # Offsets start at 0, but XLA cannot know that, so this zero keeps their check alive.
            outer_check = jnp.minimum(level.offsets[0], 0)
        shared.append(level)
    return shared


def share_rows(op: str, xs: Sequence[Ragged], rank: int) -> tuple[list[Array], list[Values]]:
    """The common offsets of the outer `rank` ragged axes, and each operand's values below them in one capacity."""
    if rank == 0:
        return [], list(xs)
    chains = [levels(x)[:rank] for x in xs]
    shared = _shared_levels(op, chains)
    return [level.offsets for level in shared], [resize(chain[-1].values, shared[-1].capacity) for chain in chains]


def nest(offsets: Sequence[Array], values: Values) -> Any:
    """`values` inside these offsets, outermost first."""
    for level in reversed(offsets):
        values = wrap(values, level)
    return values


def broadcasts_to(shape: Sequence[int], target: Sequence[int]) -> bool:
    """Whether a dense array of `shape` can be stretched to `target`."""
    return len(shape) <= len(target) and all(a in (1, b) for a, b in zip(shape[::-1], target[::-1], strict=False))


def pad_axes(op: str, operands: Sequence[Any]) -> list[Any]:
    """The operands with every dense array given as many axes as the `Ragged` ones, after checking their shapes."""
    lead = max(filter(is_ragged, operands), key=lambda x: (x.ndim - stack_ndim(x), len(levels(x)), x.ndim))
    ndim = max(x.ndim for x in operands if is_ragged(x))
    padded = []
    for x in operands:
        shape = x.shape if is_ragged(x) else jnp.shape(x)
        prefix = f"jragged.{op}: cannot broadcast shapes {lead.shape} and {shape}:"
        if len(shape) > ndim or (is_ragged(x) and x.ndim - stack_ndim(x) != lead.ndim - stack_ndim(lead)):
            raise ValueError(f"{prefix} axes align from the right. Add item axes to the shorter with a[..., None].")
        for size, own in zip(reversed(lead.shape), reversed(shape), strict=False):
            if size is None and own not in (None, 1):
                raise ValueError(
                    f"{prefix} a dense size of {own} meets a ragged axis. For one value a row, use a[:, None]; "
                    "for one an item, use jragged.asarray(a) or x.with_values(a)."
                )
        padded.append(lax.expand_dims(x, range(ndim - len(shape))) if shape and not is_ragged(x) else x)
    return padded


class PerRow(NamedTuple):
    """A buffer that is not written out yet: each of `items` stands in all the slots of its row."""

    items: Array
    offsets: Array
    capacity: int


def written_out(buffer: Any) -> Any:
    """`buffer`, as an array if it is a `PerRow`."""
    return K.expand(*buffer, for_elementwise=True) if isinstance(buffer, PerRow) else buffer


def align(op: str, operands: Sequence[Any], *, lazy: bool = False) -> tuple[list[Ragged], list[Any]]:
    """The result's levels, outermost first, and each operand's buffer, for one member and after `pad_axes`.

    A buffer is a scalar, or has the result's innermost capacity or 1 as its first size. With `lazy` it may be
    a `PerRow`.
    """
    shared = _shared_levels(op, [levels(x) for x in operands if is_ragged(x)])
    rank = len(shared)

    def spread(array: Array, depth: int) -> Any:
        """`array` has an item for each row of level `depth`, and then a 1 for each ragged axis from there on."""
        array = lax.squeeze(array, range(1, 1 + rank - depth))
        buffer = PerRow(array, compose_offsets(shared[depth:]), shared[-1].capacity)
        return buffer if lazy else written_out(buffer)

    def buffer(x: Any) -> Any:
        if is_ragged(x):
            depth = len(levels(x))
            flat = resize(x.flat_values, shared[depth - 1].capacity)
            return flat if depth == rank else map_fields(lambda field: spread(field, depth), flat)
        if jnp.ndim(x) == 0:
            return x
        if x.shape[0] == 1:
            return lax.squeeze(x, range(1, 1 + rank))
        if x.shape[0] != shared[0].nrows:
            raise ValueError(f"jragged.{op}: a dense operand of shape {x.shape} meets {shared[0].nrows} rows.")
        return spread(x, 0)

    return shared, [buffer(x) for x in operands]


def spread_like(op: str, x: Ragged, value: Any, rank: int, name: str) -> Ragged:
    """`value` with at least `rank` ragged axes, of which it takes those that it lacks from the member `x`.

    So these align from the left: a scalar, an array `[nrows]` or `[nrows, 1, *item]`, and a `Ragged` with fewer.
    """
    chain, own = levels(x)[:rank], len(levels(value)) if is_ragged(value) else 0
    if own >= rank:
        return value
    if own:
        outer, (_, items) = share_rows(op, [x, value], own)
    else:
        outer, items = [], jnp.asarray(value)
        if items.shape[:1] not in ((), (1,), (x.nrows,)) or any(size != 1 for size in items.shape[1 : 1 + rank]):
            raise ValueError(
                f"jragged.{op}: {name} has shape {items.shape}, but for shape {x.shape} must be a Ragged, a scalar, or "
                f"have an entry for each row: ({x.nrows},), or ({x.nrows}, {'1, ' * rank}...) with item axes."
            )
        items = jnp.squeeze(items, tuple(range(1, min(items.ndim, 1 + rank))))
        items = jnp.broadcast_to(items, (x.nrows, *items.shape[1:]))
    if has_ragged(items):
        raise ValueError(f"jragged.{op}: {name} has ragged fields, which cannot be repeated. Choose the other fields.")
    values = jax.tree.map(lambda array: K.expand(array, compose_offsets(chain[own:]), chain[-1].capacity), items)
    return nest([*outer, *(level.offsets for level in chain[own:])], values)


def for_each_row(op: str, x: Ragged, value: Any, axis: int, name: str) -> Array:
    """A vector with an entry of `value` for each of the rows that lie along the ragged `axis` of the member `x`."""
    if axis == 1 and not is_ragged(value) and jnp.shape(value) in ((), (x.nrows,), (x.nrows, 1)):
        return jnp.broadcast_to(jnp.ravel(value), (x.nrows,))
    if axis > 1:
        offsets, (_, found) = share_rows(op, [x, spread_like(op, x, value, axis - 1, name)], axis - 1)
        if not is_ragged(found) and found.ndim == 1:
            return K.keep_live(found, offsets[-1][-1])
    raise ShapeError(
        f"jragged.{op}: {name} must be a scalar or one a row, but has shape {value.shape} for axis {axis} of {x.shape}."
    )
