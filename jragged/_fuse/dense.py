"""Primitives of JAX on small arrays of nodes, which NumPy holds as objects.

So item axes are unrolled. An item of more than `NARROW` elements is *wide*: it is one node that stands for any column,
and only work that keeps the columns apart can use it.
"""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import numpy as np
from jax import lax
from jax.core import ShapedArray, Tracer

from jragged._core import dtypes, jax_internals, jaxprs, primitives
from jragged._core.jaxprs import AnyJaxpr, Equation, Variable
from jragged._fuse import conversions, functions
from jragged._fuse.graph import DTYPES, HELD_WIDER, INT, KINDS, Node, UnfusibleError, constant, where

Nodes: TypeAlias = np.ndarray
Shape: TypeAlias = tuple[int, ...]

NARROW = 16
COMBINE: dict[str, Callable[[Node, Node], Node]] = {
    "sum": operator.add,
    "prod": operator.mul,
    "max": functions.maximum,
    "min": functions.minimum,
    "or": operator.or_,
    "and": operator.and_,
}
_RESHAPES = ("reshape", "squeeze")
MOVES = (*_RESHAPES, "broadcast_in_dim", "transpose", "slice", "split", "rev", "concatenate", "stack", "unstack", "pad")
_REDUCTIONS = tuple(f"reduce_{op}" for op in COMBINE)
_ALONG_AXES = (*MOVES, *_REDUCTIONS, "argmax", "argmin", "cumsum", "cumprod", "cummax", "cummin")
_ON_ARRAYS = (*_ALONG_AXES, "dot_general", "gather", "iota")
_ON_BITS = ("bitcast_convert_type", "shift_left", "shift_right_arithmetic", "shift_right_logical")
# Their results are values of their dtype already, and need no rounding.
_IN_RANGE = (*MOVES, *functions.IDENTITIES, "convert_element_type", "select_n", "max", "min", "clamp", "dynamic_slice")


def each(function: Callable[..., Node], *arrays: Any) -> Nodes:
    """`function` of the elements of `arrays`, broadcast."""
    with np.errstate(all="ignore"):  # Constants such as 0 * inf are worked out on the way.
        return np.asarray(np.frompyfunc(function, len(arrays), 1)(*arrays), object)


def constants(array: Any, dtype: Any) -> Nodes:
    """The nodes of an array whose values are known."""
    return each(lambda number: constant(number, KINDS[dtype]), np.asarray(array, dtype).astype(DTYPES[KINDS[dtype]]))


def folded(op: str, array: Nodes, axes: Sequence[int]) -> Nodes:
    """The reduction `op` over `axes`."""
    moved = np.moveaxis(array, axes, range(len(axes)))
    parts = moved.reshape(-1, *moved.shape[len(axes) :])
    return each(lambda *nodes: functools.reduce(COMBINE[op], nodes), *(parts[i, ...] for i in range(len(parts))))


def _product(a: Nodes, b: Nodes, dimensions: Any) -> Nodes:
    """Its axes are the batch, the free ones of `a`, and those of `b`, each merged into one."""

    def arranged(x: Nodes, summed: Sequence[int], batch: Sequence[int]) -> Nodes:
        sizes = [math.prod(x.shape[axis] for axis in axes) for axes in (summed, batch)]
        return np.moveaxis(x, [*summed, *batch], range(len(summed) + len(batch))).reshape(*sizes, -1)

    a, b = map(arranged, (a, b), *dimensions)
    return folded("sum", each(operator.mul, a[..., None], b[:, :, None]), [0])


def _padded(x: Nodes, filler: Nodes, config: Any) -> Nodes:
    for axis, (low, high, between) in enumerate(config):
        size, spots = x.shape[axis], low + (between + 1) * np.arange(x.shape[axis])
        index = [np.append(np.flatnonzero(spots == at), size)[0] for at in range(spots[-1] + 1 + high)]
        x = np.insert(x, size, filler[()], axis).take(index, axis)
    return x


def _winners(op: str, x: Nodes, axis: int) -> Nodes:
    def winner(best: Node, *others: Node) -> Node:
        at = constant(0, INT)
        for i, other in enumerate(others, 1):
            wins = functions.beats(op, other, best)
            best, at = where(wins, other, best), where(wins, i, at)
        return at

    return each(winner, *np.split(x, x.shape[axis], axis))


def _looked_up(x: Nodes, at: Sequence[int], starts: dict[int, Node], sizes: Shape) -> Node:
    """The element `at` a place in a slice of `sizes`. Its `starts`, by axis, are moved so that it fits in `x`."""
    spans = [x.shape[axis] - sizes[axis] + 1 if axis in starts else 1 for axis in range(x.ndim)]
    part = x[tuple(slice(first, first + span) for first, span in zip(at, spans, strict=True))]
    for axis, start in starts.items():
        part = each(functions.select, start, *np.split(part, spans[axis], axis))
    return np.asarray(part, object).item()


def _gathered(x: Nodes, indices: Nodes, params: dict[str, Any], position: Shape) -> Node:
    """One element of the result of `lax.gather`."""
    spec, sizes = params["dimension_numbers"], params["slice_sizes"]
    listed = [at for axis, at in enumerate(position) if axis not in spec.offset_dims]
    kept = [axis for axis in range(x.ndim) if axis not in (*spec.collapsed_slice_dims, *spec.operand_batching_dims)]
    at = {axis: position[own] for axis, own in zip(kept, spec.offset_dims, strict=True)}
    at |= {a: listed[b] for a, b in zip(spec.operand_batching_dims, spec.start_indices_batching_dims, strict=True)}
    starts = dict(zip(spec.start_index_map, indices[tuple(listed)], strict=True))
    found = _looked_up(x, [at.get(axis, 0) for axis in range(x.ndim)], starts, sizes)
    for axis, start in starts.items() if params["mode"] == lax.GatherScatterMode.FILL_OR_DROP else ():
        found = where((start >= 0) & (start <= x.shape[axis] - sizes[axis]), found, params["fill_value"])
    return found


def _results(name: str, params: dict[str, Any], arrays: Sequence[Nodes], shape: Shape) -> Sequence[Any]:
    """The results' elements in order, in any shape. That of the first result should be `shape`."""
    if name == "iota":
        return [each(lambda i: constant(i, KINDS[params["dtype"]]), np.indices(shape)[params["dimension"]])]
    x = arrays[0]
    if name in (*functions.IDENTITIES, *_RESHAPES):
        return [x.transpose(params["dimensions"]) if name == "reshape" and params["dimensions"] else x]
    if name in _REDUCTIONS:
        return [folded(name.removeprefix("reduce_"), x, params["axes"])]
    match name:
        case "broadcast_in_dim":
            to = params["broadcast_dimensions"]
            spread = np.expand_dims(x.transpose(np.argsort(to)), [axis for axis in range(len(shape)) if axis not in to])
            return [np.broadcast_to(spread, shape)]
        case "transpose":
            return [x.transpose(params["permutation"])]
        case "slice":
            return [x[*map(slice, params["start_indices"], params["limit_indices"], params["strides"] or [1] * x.ndim)]]
        case "split" | "unstack":
            cuts = np.cumsum(params["sizes"])[:-1] if name == "split" else x.shape[params["axis"]]
            return np.split(x, cuts, params["axis"])
        case "rev":
            return [np.flip(x, params["dimensions"])]
        case "concatenate":
            return [np.concatenate(arrays, params["dimension"])]
        case "stack":
            return [np.stack(arrays, params["axis"])]
        case "pad":
            return [_padded(x, arrays[1], params["padding_config"])]
        case "argmax" | "argmin":
            return [_winners(name.removeprefix("arg"), x, *params["axes"])]
        case "cumsum" | "cumprod" | "cummax" | "cummin":
            turned = (params["axis"],) if params["reverse"] else ()
            combine = np.frompyfunc(COMBINE[name.removeprefix("cum")], 2, 1)
            return [np.flip(combine.accumulate(np.flip(x, turned), params["axis"]), turned)]
        case "gather":
            return [[_gathered(x, arrays[1], params, position) for position in np.ndindex(shape)]]
        case "dynamic_slice":
            starts = {axis: start.item() for axis, start in enumerate(arrays[1:])}
            return [[_looked_up(x, position, starts, shape) for position in np.ndindex(shape)]]
        case "dot_general":
            return [_product(x, arrays[1], params["dimension_numbers"])]
    function = functions.function_of(name, params)
    if function is None:
        raise UnfusibleError(name)
    return [np.broadcast_to(each(function, *arrays), shape)]


def apply(equation: Equation, arrays: Sequence[Nodes], shapes: Sequence[Shape]) -> list[Nodes]:
    """The results of `equation`, in `shapes`. Axes that it treats entry by entry may have been shrunk to size 1."""
    name = equation.primitive.name
    if name == "dot_general":
        kind = KINDS[equation.outvars[0].aval.dtype]
        arrays = [each(functools.partial(conversions.converted, kind=kind), x) for x in arrays]
    found = _results(name, equation.params, arrays, shapes[0])
    results = [np.asarray(x, object).reshape(shape) for x, shape in zip(found, shapes, strict=True)]
    return results if name in _IN_RANGE else in_dtypes(equation, results, conversions.narrowed)


def in_dtypes(equation: Equation, results: Sequence[Nodes], convert: Callable[..., Node]) -> list[Nodes]:
    """The `results` of `equation`, each made a value of its dtype by one of `conversions`."""
    pairs = zip(results, equation.outvars, strict=True)
    return [each(functools.partial(convert, dtype=x.aval.dtype), nodes) for nodes, x in pairs]


def _widens(given: np.dtype, result: np.dtype) -> bool:
    """Whether `result` is `given`, or a wider float. XLA converts such an operand of a product before it multiplies."""
    are_floats = dtypes.is_inexact(given) and dtypes.is_inexact(result)
    return given == result or (are_floats and given.itemsize < result.itemsize)


def why_not_these_types(equation: Equation, operands: Sequence[Variable]) -> str | None:
    """What keeps a loop from these operands of `equation`, or from its results. None if nothing does."""
    name = equation.primitive.name
    types = [x.aval for x in (*operands, *equation.outvars)]
    for own in types:
        if getattr(own, "dtype", None) not in KINDS:
            return f"a loop cannot compute in {getattr(own, 'dtype', own)}"
        if not all(isinstance(size, int) and size for size in own.shape):
            return "it has an empty array, or one of unknown size"
        if name in _ON_BITS and own.dtype in HELD_WIDER:
            return f"a loop cannot work on the bits of {own.dtype}"
    if name == "dot_general" and not all(_widens(own.dtype, types[-1].dtype) for own in types):
        return "it mixes dtypes"
    if name == "bitcast_convert_type" and types[0].shape != types[1].shape:
        return "it changes the size of an element"
    return None


def has_kinds(equation: Equation, operands: Sequence[Variable]) -> bool:
    """Whether a loop can hold these operands of `equation`, and its results."""
    return why_not_these_types(equation, operands) is None


def _lift_narrow(value: Any, aval: ShapedArray) -> Nodes:
    if isinstance(value, Tracer) or aval.size > NARROW:
        raise UnfusibleError("an array that a function closes over")
    if aval.dtype not in KINDS:
        raise UnfusibleError(f"a constant of {aval.dtype}")
    return constants(value, aval.dtype)


def _apply_narrow(equation: Equation, operands: list[Nodes]) -> list[Nodes]:
    name = equation.primitive.name
    if equation.effects:
        raise UnfusibleError(f"{name}, which has a side effect")
    if reason := why_not_these_types(equation, equation.invars):
        raise UnfusibleError(f"{name}, where {reason}")
    if any(x.aval.size > NARROW for x in equation.outvars):
        raise UnfusibleError(f"{name} with more than {NARROW} elements")
    if name == "cond" and jax_internals.platforms_of_branches(equation.params) is None:
        cases = [evaluate(branch, operands[1:]) for branch in equation.params["branches"]]
        return [each(functions.select, operands[0], *own) for own in zip(*cases, strict=True)]
    if not primitives.is_understood(equation):
        raise UnfusibleError(f"{name}, whose parameters a loop does not know")
    return apply(equation, operands, [x.aval.shape for x in equation.outvars])


def evaluate(jaxpr: AnyJaxpr, arrays: Sequence[Nodes]) -> list[Nodes]:
    """The results of a function whose arrays are all narrow. A loop is never differentiated, so any call is inlined."""
    return jaxprs.eval_jaxpr(jaxpr, arrays, _apply_narrow, lift=_lift_narrow, inline=jaxprs.is_call)


def operands_of(equation: Equation) -> Sequence[Any]:
    """Those that a loop reads."""
    name = equation.primitive.name
    # A gate's flags count, so that they are in the fusion, where its gradient can see that they are always true.
    return equation.invars[:1] if name in functions.IDENTITIES and name != "jragged_gate" else equation.invars


def has_rule(equation: Equation) -> bool:
    """Whether `apply` has a case for the name of its primitive."""
    name = equation.primitive.name
    return name in (*functions.IDENTITIES, *_ON_ARRAYS) or functions.function_of(name, equation.params) is not None


def is_known(equation: Equation) -> bool:
    """Whether `apply` can do `equation`."""
    name = equation.primitive.name
    if name == "custom_jvp_call":
        body = jax_internals.open_jaxpr(jaxprs.body_of(equation))
        return body.outvars == body.invars[:1] and has_kinds(equation, equation.invars[:1])
    return has_rule(equation) and primitives.is_understood(equation) and has_kinds(equation, operands_of(equation))


def _leading(equation: Equation) -> list[bool] | None:
    name, params, size = equation.primitive.name, equation.params, equation.outvars[0].aval.shape[0]
    flags = [x.aval.shape[:1] == (size,) for x in operands_of(equation)]
    if name == "broadcast_in_dim":
        # The operand's axis that becomes the first must be its own first, or be stretched.
        sources = [axis for axis, to in enumerate(params["broadcast_dimensions"]) if to == 0]
        is_stretched = all(equation.invars[0].aval.shape[axis] == 1 for axis in sources)
        return [True] if sources == [0] and flags[0] else [False] if is_stretched else None
    if name == "dot_general":
        (summed, _), batch = params["dimension_numbers"]
        if batch[0]:
            return flags if batch[0][0] == batch[1][0] == 0 else None
        return [True, False] if flags[0] and 0 not in summed else None
    if name == "gather":
        spec = params["dimension_numbers"]
        heads = dict(zip(spec.start_indices_batching_dims, spec.operand_batching_dims, strict=True))
        if 0 not in spec.offset_dims:
            return [False, True] if 0 not in heads else [True, True] if heads[0] == 0 else None
        is_whole = 0 not in (*spec.collapsed_slice_dims, *spec.operand_batching_dims, *spec.start_index_map)
        return [True, False] if flags[0] and is_whole else None
    if name in _ALONG_AXES:
        touched = [
            *(params.get("dimensions") or ()),
            *params.get("axes", ()),
            *(params[key] for key in ("axis", "dimension") if key in params),
            *params.get("permutation", ())[1:],
            *(axis for axis, widths in enumerate(params.get("padding_config", ())) if any(widths)),
        ]
        return flags if flags[0] and 0 not in touched else None
    return flags


def leading(equation: Equation) -> list[bool] | None:
    """If `equation` treats each entry on the first axis of its results apart: which operands have that axis too.

    The entries share the other operands.
    """
    if not is_known(equation) or not equation.outvars[0].aval.ndim or (flags := _leading(equation)) is None:
        return None
    name, operands = equation.primitive.name, operands_of(equation)
    sizes = {width(x.aval.shape, flag) for x, flag in zip(operands, flags, strict=True)}
    own = {width(x.aval.shape, True) for x in equation.outvars}
    if max(sizes | own) <= NARROW:
        return flags
    if name == "broadcast_in_dim":
        keeps_columns = [*equation.params["broadcast_dimensions"]] == sorted(equation.params["broadcast_dimensions"])
    else:
        keeps_columns = name in _RESHAPES or name not in _ON_ARRAYS
    return flags if keeps_columns and sizes <= {1, *own} and min(own) > NARROW else None


def width(shape: Shape, leads: bool) -> int:
    """The number of elements in an entry of an array, whose first axis has the entries if it `leads`."""
    return math.prod(shape[leads:])


def shrunk(shape: Shape, leads: bool) -> Shape:
    """The shape of the nodes of such an array."""
    return (1,) * len(shape) if width(shape, leads) > NARROW else (1,) * leads + shape[leads:]


def is_exact(equation: Equation) -> bool:
    """Whether XLA and a loop would get the same bits, so that both may compute it."""
    is_listed = equation.primitive.name in (
        *functions.IDENTITIES,
        *functions.EXACT,
        *MOVES,
        "convert_element_type",
        "bitcast_convert_type",
        "iota",
    )
    return is_listed or not dtypes.is_inexact(equation.outvars[0].aval.dtype)
