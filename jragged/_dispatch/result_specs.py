"""Works out how the results of a jaxpr are sharded, from how its operands are.

An op runs with Auto axes, but on an Explicit mesh its results need a sharding in their types. So each mesh axis is
followed along the array axis that it divides. A wrong guess costs a transfer between devices, and never a wrong value.
"""

from __future__ import annotations

import enum
import math
from collections.abc import Sequence
from typing import Any, TypeAlias

from jragged._core import jaxprs
from jragged._core.kernel_sets import Spec
from jragged._kernels import item_axes


class Unknown(enum.Enum):
    """The entry of an axis that owes nothing to an operand, as a broadcast one does. Any sharding suits it."""

    FREE = enum.auto()


FREE = Unknown.FREE

Entry: TypeAlias = tuple[str, ...] | Unknown
"""The mesh axes that divide one axis of an array."""

Entries: TypeAlias = tuple[Entry, ...]

Shape: TypeAlias = tuple[int, ...]

Places: TypeAlias = Sequence[int | None]
"""For each axis of an operand, the axis of the result that it becomes, if any."""


def _by_position(operand: Shape, result: Shape) -> Places:
    """The operand's axes that have the result's sizes: in place, or else counting from the front and from the back."""
    if len(operand) == len(result):
        return [axis if size == result[axis] else None for axis, size in enumerate(operand)]
    names: list[int | None] = [None] * len(operand)
    shared = min(len(operand), len(result))
    front = next((axis for axis in range(shared) if operand[axis] != result[axis]), shared)
    names[:front] = range(front)
    for back in range(1, shared - front + 1):
        if operand[-back] != result[-back]:
            break
        names[-back] = len(result) - back
    return names


def _reshaped(operand: Shape, result: Shape) -> Places:
    """An axis goes to the one that begins at the same element."""
    starts = {(math.prod(result[:axis]), size == 1): axis for axis, size in reversed([*enumerate(result)])}
    return [starts.get((math.prod(operand[:axis]), size == 1)) for axis, size in enumerate(operand)]


def _without(removed: Sequence[int], ndim: int, kept_first: Sequence[int] = (), start: int = 0) -> Places:
    """The result has `kept_first` at its front, and from `start` on all other axes but the `removed`."""
    rest = [axis for axis in range(ndim) if axis not in removed and axis not in kept_first]
    places = {axis: place for place, axis in [*enumerate(kept_first), *enumerate(rest, start)]}
    return [places.get(axis) for axis in range(ndim)]


def _of_kernel(equation: Any, result: int) -> list[Places] | None:
    batch = equation.params["batch"]
    arrays = [Spec(x.aval.shape[batch:], x.aval.dtype) for x in [*equation.invars, *equation.outvars]]
    named = item_axes.labels(equation.primitive.name.removeprefix("jragged_"), arrays, equation.params)
    if named is None:
        return None
    places = {name: batch + axis for name, axis in named[len(equation.invars) + result].items()}
    found: list[Places] = []
    for own, array in zip(named, arrays[: len(equation.invars)], strict=False):
        by_axis = {axis: places.get(name) for name, axis in own.items()}
        found.append([*range(batch), *map(by_axis.get, range(array.ndim))])
    return found


def _destinations(equation: Any, result: int) -> list[Places]:
    """For each axis of each operand, the axis that it becomes in the result of this number."""
    name, params = equation.primitive.name, equation.params
    shapes = [x.aval.shape for x in equation.invars]
    shape = equation.outvars[result].aval.shape
    if name.startswith("jragged_") and "batch" in params and (found := _of_kernel(equation, result)):
        return found
    if name == "broadcast_in_dim":
        pairs = zip(params["broadcast_dimensions"], shapes[0], strict=True)
        return [[axis if size == shape[axis] else None for axis, size in pairs]]
    if name == "transpose":
        return [_without((), len(shape), params["permutation"])]
    if name == "reshape":
        return [_reshaped(shapes[0], shape)]
    if name in ("slice", "dynamic_slice", "pad", "concatenate"):
        return [range(len(own)) for own in shapes]
    if name == "dot_general":
        summed, batch = params["dimension_numbers"]
        starts = len(batch[0]), len(shapes[0]) - len(summed[0])
        return [_without(summed[i], len(shapes[i]), batch[i], starts[i]) for i in (0, 1)]
    removed = params.get("axes", params.get("dimensions"))
    if removed is not None and len(shapes[0]) - len(removed) == len(shape):
        return [_without(removed, len(own)) for own in shapes]
    return [_by_position(own, shape) for own in shapes]


def without_repeats(entries: Sequence[Entry]) -> Entries:
    """A mesh axis can divide only one axis of an array. The first keeps it, so a stack's axis wins over a weight's."""
    used: set[str] = set()
    kept: list[Entry] = []
    for entry in entries:
        if entry is FREE:
            kept.append(entry)
        else:
            kept.append(() if used.intersection(entry) else entry)
            used.update(entry)
    return tuple(kept)


def _apply(equation: Any, operands: list[Entries]) -> list[Entries]:
    results = []
    for number, out in enumerate(equation.outvars):
        entries: list[Entry] = [FREE] * len(out.aval.shape)
        for given, names in zip(operands, _destinations(equation, number), strict=False):
            for entry, axis in zip(given, names, strict=True):
                if axis is not None and entry is not FREE and entries[axis] in (FREE, ()):
                    entries[axis] = entry
        results.append(without_repeats(entries))
    return results


def follow(jaxpr: Any, operands: Sequence[Entries]) -> list[Entries]:
    """The entries of each result of `jaxpr`."""
    return jaxprs.eval_jaxpr(jaxpr, operands, _apply, lift=lambda _, aval: ((),) * aval.ndim, inline=jaxprs.is_call)
