"""Refuses a `Ragged` whose offsets no longer describe its values.

To JAX the offsets are a leaf like any other, so `jax.tree.map`, an optimiser or `out_axes` can change them, and
unflattening must accept whatever it is given. The check therefore comes at first use. Dtypes and shapes are checked
even while tracing; contents are read when they are concrete. An array that has passed is marked, as the results of
eager ops are from the start, so each array that JAX rebuilds is read once and a chain of eager ops reads nothing.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, TypeVar

import jax
import numpy as np

from jragged._array.ragged import Ragged, Values, is_ragged, set_valid, slot_count, stack_ndim
from jragged._checks import checks, deferred, failures
from jragged._core import dtypes, placement
from jragged._core.options import use_checks

T = TypeVar("T")


def contents_error(op: str, offsets: np.ndarray, capacity: int) -> Exception:
    """The exception for the host offsets of one member, which do not rise from 0 to at most `capacity`."""
    if offsets[0] <= failures.GREATEST_CODE:
        deferred.take()  # The failure is raised here, and must not be raised again by the next call.
        return failures.exception(failures.in_offsets(offsets, capacity, np))
    falls = np.flatnonzero(offsets[1:] < offsets[:-1])
    if offsets[0] != 0:
        fault = f"they start at {offsets[0]}, not at 0"
    elif len(falls):
        fault = f"they fall from {offsets[falls[0]]} to {offsets[falls[0] + 1]} in row {falls[0]}"
    else:
        fault = f"they end at {offsets[-1]}, but the capacity is {capacity}"
    return ValueError(f"jragged.{op}: the offsets are damaged: {fault}. {failures.DAMAGE_FIX}")


def _fields(values: Values) -> list[Any]:
    if not isinstance(values, dict):
        return [values]
    return [field for part in values.values() for field in _fields(part)]


def _type_fault(x: Ragged) -> str | None:
    """What is wrong with the dtype and shapes of the outermost level, whose inner ones are known to be right."""
    offsets = x._offsets
    if not hasattr(offsets, "shape") or not hasattr(offsets, "dtype"):
        return f"they must be an array, but are of type {type(offsets).__name__}"
    if offsets.dtype == jax.dtypes.float0:
        return "they have dtype float0, so this is a tangent or a gradient, which has no rows of its own"
    # NumPy's int64 is narrowed on its way to a device, unless x64 is on.
    if offsets.dtype != np.int32 and (offsets.dtype != np.int64 or dtypes.canonical(np.int64) != np.int32):
        return f"they must be int32, but are {offsets.dtype}"
    depth = stack_ndim(x)
    if offsets.shape[-1] == 0:
        return "they are empty, but need one entry more than there are rows"
    capacities = set()
    for field in _fields(x._values):
        if not hasattr(field, "shape"):
            return f"their values must be an array, but are of type {type(field).__name__}"
        is_stacked_alike = stack_ndim(field) == depth if is_ragged(field) else len(field.shape) > depth
        if not is_stacked_alike or field.shape[:depth] != offsets.shape[:-1]:
            return f"their shape {offsets.shape} does not fit values of shape {field.shape}"
        capacities.add(slot_count(field, depth))
    if len(capacities) != 1:
        return f"the fields that share them must have one capacity, but have {list(capacities)}"
    return None


def _on_host(offsets: Any) -> Iterator[np.ndarray]:
    """As much of concrete `offsets` as this process holds, in whole members."""
    if isinstance(offsets, np.ndarray):
        yield offsets
    elif isinstance(offsets, jax.Array) and not isinstance(offsets, jax.core.Tracer):
        if offsets.is_fully_addressable:
            yield jax.device_get(offsets)
        else:
            parts = (shard.data for shard in offsets.addressable_shards)
            yield from (jax.device_get(part) for part in parts if part.shape[-1] == offsets.shape[-1])


def _inspect(op: str, x: Ragged, *, reads: bool, trusts: bool) -> None:
    """Check `x` and all inside it. `reads` includes the contents, and `trusts` skips what is marked."""
    if trusts and x._known.is_valid:
        return
    for field in filter(is_ragged, _fields(x._values)):
        _inspect(op, field, reads=reads, trusts=trusts)
    if fault := _type_fault(x):
        raise TypeError(f"jragged.{op}: the offsets are damaged: {fault}. {failures.DAMAGE_FIX}")
    if not reads:
        return
    capacity = x.capacity
    for part in _on_host(x._offsets):
        members = np.asarray(part).reshape(-1, part.shape[-1])
        is_bad = (members[:, 0] != 0) | (members[:, 1:] < members[:, :-1]).any(1)
        if isinstance(capacity, int):  # Under `jax.export` it may be symbolic.
            is_bad |= members[:, -1] > capacity
        if is_bad.any():
            raise contents_error(op, members[is_bad.argmax()], capacity)
    # NumPy's arrays can be written to later.
    if all(isinstance(leaf, jax.Array) for leaf in jax.tree.leaves(x)):
        set_valid(x)


def _arrays(tree: Any) -> Iterator[Ragged]:
    return filter(is_ragged, jax.tree.leaves(tree, is_leaf=is_ragged))


def require_valid(op: str, *operands: Any) -> None:
    """Refuse damaged offsets anywhere in the operands of an op. With checks off, their contents are not read."""
    for operand in operands:
        if type(operand) is Ragged:
            if operand._known.is_valid:
                continue
        elif operand is None or type(operand) in placement.SCALARS or isinstance(operand, jax.Array):
            continue
        try:
            for x in _arrays(operand):
                _inspect(op, x, reads=use_checks(), trusts=True)
        except (jax.errors.JaxRuntimeError, ValueError) as error:
            # The computation that was to give these offsets may have failed a check.
            raise checks.original_error(error) or error from None


def require_valid_to_leave(op: str, tree: Any, *, trusts_marks: bool = False) -> None:
    """Refuse damaged offsets anywhere in what is about to be saved, exported or shown, even with checks off."""
    for x in _arrays(tree):
        _inspect(op, x, reads=True, trusts=trusts_marks)
    deferred.raise_if_any()


def mark_valid(tree: T) -> T:
    """`tree`, which an op has made on a device from valid operands, marked so that its offsets are never read."""
    if isinstance(tree, Ragged):
        set_valid(tree)
        mark_valid(tree._values)
    elif isinstance(tree, (tuple, list, dict)):
        for part in tree.values() if isinstance(tree, dict) else tree:
            mark_valid(part)
    return tree
