"""The stand-in for `array[key]`."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.extend.core import Primitive

from jragged._core.jax_internals.dimensions import expression_of
from jragged._core.jax_internals.tracing import get_item
from jragged._vmap.overrides.new_lengths import mask_site, unravelled
from jragged._vmap.overrides.registry import has_length, overrides
from jragged._vmap.tracing import sites

_chosen = Primitive("jragged_chosen")  # `array[flags]`, as long as `index`. `rules/indexing.py` runs it.
_chosen.def_abstract_eval(lambda array, flags, index: array.update(shape=(*index.shape, *array.shape[1:])))


def _is_mask(part: Any) -> bool:
    return sites.is_own(part) and part.dtype == np.bool_ and part.ndim > 0


def _is_static(part: Any) -> bool:
    return type(part) is slice and all(x is None or type(x) is int for x in (part.start, part.stop, part.step))


def _sliced(array: Array, parts: Sequence[Any], ends: Sequence[int]) -> tuple[Array, list[Any]]:
    """`array` after the parts that are a slice or a reversal, and the parts that are left.

    If any axis is a length, JAX looks each item up by its position. That is slower, and its gradient is not fused.
    """
    rest: list[Any] = []
    for part, end in zip(parts[::-1], ends[::-1], strict=True):
        size = array.shape[end - 1] if type(part) in (int, slice) else None
        if type(part) is int and type(size) is int and -size <= part < size:
            array = lax.index_in_dim(array, part, end - 1, keepdims=False)
            continue
        own = range(size)[part] if _is_static(part) and type(size) is int else None
        if _is_static(part) and part == slice(None, None, -1):
            array, part = lax.rev(array, [end - 1]), slice(None)
        elif own and own.step > 0 and len(own) != size:
            array, part = lax.slice_in_dim(array, own[0], own[-1] + 1, own.step, end - 1), slice(None)
        rest.insert(0, part)
    return array, rest


def _masked(array: Array, parts: Sequence[Any], ends: Sequence[int], **options: Any) -> Array:
    index: list[Any] = []
    for part, end in zip(parts, ends, strict=True):
        if _is_mask(part):
            lax.select(part, part, jnp.zeros(array.shape[end - part.ndim : end], bool))  # Their shapes must agree.
        index += unravelled(mask_site(part)[0], part.shape) if _is_mask(part) else [part]
    if len(parts) == len(index) == 1 and sites.is_own(array) and not any(map(has_length, array.shape[1:])):
        found, *flags = mask_site(parts[0])
        if flags and has_length(found) and expression_of(array.shape[0]) == expression_of(flags[0].shape[0]):
            return _chosen.bind(array, *flags, found)
    is_empty = any(isinstance(size, int) and size == 0 for size in array.shape)
    if is_empty and len(parts) == 1:  # JAX refuses to read from it, though there is nothing to read.
        return jnp.zeros((*index[0].shape, *array.shape[len(index) :]), array.dtype)
    return get_item(array, tuple(index), **options)


@overrides(get_item, lambda x: has_length(x) or _is_mask(x))
def _get_item(array: Array, key: Any, **options: Any) -> Any:
    parts = key if isinstance(key, tuple) else (key,)
    widths = [0 if x is None or x is ... else np.ndim(x) if getattr(x, "dtype", None) == np.bool_ else 1 for x in parts]
    widths = [array.ndim - sum(widths) if x is ... else width for x, width in zip(parts, widths, strict=True)]
    ends = np.cumsum(widths, dtype=int).tolist()
    is_basic = [x is None or x is ... or type(x) in (int, slice) for x in parts]
    if len(parts) > 1 and _is_mask(parts[0]) and all(is_basic[1:]) and not options:
        return array[parts[0]][:, *parts[1:]]
    if any(map(_is_mask, parts)):
        return _masked(array, parts, ends, **options)
    is_valid = sum(widths) <= array.ndim and min(widths, default=0) >= 0 and sum(x is ... for x in parts) <= 1
    if not (all(is_basic) and is_valid and has_length(array)):
        return NotImplemented
    array, rest = _sliced(array, parts, ends)
    return get_item(array, tuple(rest), **options)
