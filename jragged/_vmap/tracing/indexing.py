"""What `array[key]` means in a row function: masks make new lengths, and an index beyond the row raises."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.extend.core import Primitive, jaxprs_in_params

from jragged._core import jaxprs
from jragged._core.jax_internals import tracing as jax_tracing
from jragged._core.jax_internals.dimensions import expression_of
from jragged._ops.along.cumulative import positions
from jragged._vmap.expressions import filter_symbol
from jragged._vmap.sizes import is_length
from jragged._vmap.tracing import sites
from jragged._vmap.tracing.lengths import Length, as_length, current_notes, has_length

# `rules/filters.py` runs both. The first gives the positions of the true flags, and so defines the symbol `size`.
_filter = Primitive("jragged_filter")
_filter.def_abstract_eval(lambda flags, size: flags.update(shape=(size,), dtype=np.dtype(np.int32), weak_type=False))

_chosen = Primitive("jragged_chosen")  # `array[flags]`, as long as `index`.
_chosen.def_abstract_eval(lambda array, flags, index: array.update(shape=(*index.shape, *array.shape[1:])))


class _Filtered(NamedTuple):
    """The positions that a filter keeps, and its flags if it is a primitive of this trace."""

    positions: Any
    flags: Array | None = None


_MASK = sites.Site("mask", lambda flags: _Filtered(positions(flags)[flags]))


def _in_place(pending: sites.Pending, flags: Array) -> _Filtered | None:
    notes = current_notes()
    if notes.is_probe or (isinstance(flags.size, int) and flags.size == 0):
        return _Filtered(jnp.arange(flags.size, dtype=np.int32))
    if notes.scope is None:
        return None
    name = filter_symbol(pending.number)
    notes.filters[name] = pending
    return _Filtered(_filter.bind(flags, size=as_length(notes.scope.filter_length(name))), flags)


def filtered(mask: Array) -> _Filtered:
    """The flat positions of the non-zero elements of an array that `is_own`."""
    return sites.staged(_MASK, lambda: [mask.ravel().astype(bool)], same_for=mask, in_place=_in_place)


def unravelled(flat: Array, shape: tuple[Any, ...]) -> list[Array]:
    """The position on each axis of `shape`, for the positions `flat`."""
    index = []
    for size in shape[:0:-1]:
        flat, rest = jnp.divmod(flat, jnp.maximum(size, 1))
        index.append(rest)
    return [flat, *index[::-1]]


def with_arrays(key: Any) -> Any:
    """`key` with an array for each length that is an index by itself. JAX takes a length only in a slice."""
    if type(key) is tuple:
        return tuple(map(with_arrays, key))
    return jnp.asarray(key) if type(key) is Length else key


def is_mask(part: Any) -> bool:
    return sites.is_own(part) and part.dtype == np.bool_ and part.ndim > 0


def _is_static(part: Any) -> bool:
    return type(part) is slice and all(x is None or type(x) is int for x in (part.start, part.stop, part.step))


def _is_scalar_index(part: Any) -> bool:
    if isinstance(part, (jax.Array, np.ndarray, np.generic)):
        return part.ndim == 0 and jnp.issubdtype(part.dtype, jnp.integer)
    return type(part) is int


def _item(array: Array, index: Any, axis: int) -> Array:
    """One position of a length axis. JAX would make it a `dynamic_slice`, which means that the index is clamped."""
    size = array.shape[axis]
    if type(index) is int:
        index = jnp.asarray(index + size if index < 0 else index)
    elif not jnp.issubdtype(index.dtype, jnp.unsignedinteger):
        index = index.astype(int)
        index = lax.select(index < 0, index + size, index)
    numbers = lax.GatherDimensionNumbers(tuple(range(array.ndim - 1)), (axis,), (axis,))
    sizes = (*array.shape[:axis], 1, *array.shape[axis + 1 :])
    return lax.gather(array, lax.broadcast(index, (1,)), numbers, sizes, mode="promise_in_bounds")


def _sliced(array: Array, parts: Sequence[Any], ends: Sequence[int]) -> tuple[Array, list[Any]]:
    """`array` after the parts that are an item, a slice or a reversal, and the parts that are left.

    If any axis is a length, JAX looks each item up by its position. That is slower, and its gradient is not fused.
    """
    rest: list[Any] = []
    for part, end in zip(parts[::-1], ends[::-1], strict=True):
        axis = end - 1
        size: Any = None if part is None or part is ... else array.shape[axis]
        if type(part) is int and type(size) is int and -size <= part < size:
            array = lax.index_in_dim(array, part, axis, keepdims=False)
            continue
        if _is_scalar_index(part) and is_length(size):
            array = _item(array, part, axis)
            continue
        own = range(size)[part] if _is_static(part) and type(size) is int else None
        if _is_static(part) and part == slice(None, None, -1):
            array = lax.rev(array, [axis])
            part = slice(None)
        elif own and own.step > 0 and len(own) != size:
            array = lax.slice_in_dim(array, own[0], own[-1] + 1, own.step, axis)
            part = slice(None)
        rest.insert(0, part)
    return array, rest


def _masked(array: Array, parts: Sequence[Any], ends: Sequence[int], **options: Any) -> Array:
    index: list[Any] = []
    for part, end in zip(parts, ends, strict=True):
        if is_mask(part):
            lax.select(part, part, jnp.zeros(array.shape[end - part.ndim : end], bool))  # Their shapes must agree.
        index += unravelled(filtered(part).positions, part.shape) if is_mask(part) else [part]
    if len(parts) == len(index) == 1 and sites.is_own(array) and not any(map(has_length, array.shape[1:])):
        found, flags = filtered(parts[0])
        if flags is not None and has_length(flags) and expression_of(array.shape[0]) == expression_of(flags.size):
            with sites.in_own_trace():
                return _chosen.bind(array, flags, found)
    is_empty = any(isinstance(size, int) and size == 0 for size in array.shape)
    if is_empty and len(parts) == 1:  # JAX refuses to read from it, though there is nothing to read.
        return jnp.zeros((*index[0].shape, *array.shape[len(index) :]), array.dtype)
    return jax_tracing.get_item(array, tuple(index), **options)


def _width(part: Any) -> int:
    """How many axes a part of a key takes. An ellipsis takes what is left."""
    if part is None or part is ...:
        return 0
    return np.ndim(part) if getattr(part, "dtype", None) == np.bool_ else 1


def get_item(array: Array, key: Any, **options: Any) -> Array:
    """`array[key]`, or with `options`, `array.at[key].get(**options)`."""
    key = with_arrays(key)
    parts = key if isinstance(key, tuple) else (key,)
    widths = [*map(_width, parts)]
    widths = [array.ndim - sum(widths) if x is ... else width for x, width in zip(parts, widths, strict=True)]
    ends = np.cumsum(widths, dtype=int).tolist()
    is_basic = [x is None or x is ... or type(x) in (int, slice) for x in parts]
    if len(parts) > 1 and is_mask(parts[0]) and all(is_basic[1:]) and not options:
        return get_item(get_item(array, parts[0]), (slice(None), *parts[1:]))
    if any(map(is_mask, parts)):
        return _masked(array, parts, ends, **options)
    is_simple = all(flag or _is_scalar_index(x) for x, flag in zip(parts, is_basic, strict=True))
    is_valid = sum(widths) <= array.ndim and min(widths, default=0) >= 0 and sum(x is ... for x in parts) <= 1
    if options or not (is_simple and is_valid and has_length(array)):
        return jax_tracing.get_item(array, key, **options)
    array, rest = _sliced(array, parts, ends)
    if all(part is ... or (_is_static(part) and part == slice(None)) for part in rest):
        return array
    return jax_tracing.get_item(array, tuple(rest))


def may_hide_an_index(jaxpr: Any) -> bool:
    """Whether it has what JAX makes of `row[i]` where `get_item` does not see it, as inside a `jit` or a `grad`.

    That is also what it makes of `lax.dynamic_index_in_dim`, which must be clamped, while `row[i]` must raise.
    """
    squeezed = [equation.invars[0] for equation in jaxpr.eqns if equation.primitive.name == "squeeze"]
    for equation in jaxpr.eqns:
        if equation.primitive.name == "dynamic_slice" and any(equation.outvars[0] is x for x in squeezed):
            sizes = zip(equation.invars[0].aval.shape, equation.outvars[0].aval.shape, strict=True)
            if any(is_length(whole) and not is_length(part) and part == 1 for whole, part in sizes):
                return True
        if not (jaxprs.is_plain_call(equation) and jax_tracing.is_jax_code(jaxprs.body_of(equation))):
            if any(map(may_hide_an_index, jaxprs_in_params(equation.params))):
                return True
    return False
