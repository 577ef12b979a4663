"""Overrides for functions that work along a length axis, and that JAX has written for a length that is an int."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.extend.core import Primitive
from jax.interpreters import batching

from jragged._core import dtypes
from jragged._core.jax_internals import tracing as jax_tracing
from jragged._vmap.overrides.registry import overrides
from jragged._vmap.tracing.lengths import has_length

_search = Primitive("jragged_searchsorted")  # `rules/ranking.py` runs it.
_search.def_abstract_eval(lambda table, queries, side: queries.update(dtype=np.dtype(np.int32), weak_type=False))


def _search_each(operands: Any, axes: Any, *, side: str) -> tuple[Array, int]:
    if axes[0] is None:
        return _search.bind(*operands, side=side), axes[1]

    def count(table: Array, queries: Array) -> Array:
        table, queries = jnp.broadcast_arrays(table, queries[..., None])
        return (lax.lt_to_p if side == "left" else lax.le_to_p).bind(table, queries).sum(-1, np.int32)

    return jax.vmap(count, axes)(*operands), 0


batching.primitive_batchers[_search] = _search_each


def _inexact(*arrays: Any) -> list[Array]:
    dtype = dtypes.inexact(jnp.result_type(*arrays))
    return [jnp.asarray(x, dtype) for x in arrays]


@overrides(jnp.searchsorted)
def _searchsorted(a: Any, v: Any, side: str = "left", sorter: Any = None, *, method: str = "") -> Any:
    if jnp.ndim(a) != 1 or side not in ("left", "right"):
        return NotImplemented
    table, queries = (lax.stop_gradient(jnp.asarray(x, jnp.result_type(a, v))) for x in (a, v))
    return _search.bind(table if sorter is None else table[sorter], queries, side=side)


@overrides(jnp.interp)
def _interp(x: Any, xp: Any, fp: Any, left: Any = None, right: Any = None, period: Any = None) -> Any:
    if not has_length(xp) and not has_length(fp):
        return NotImplemented
    (x, xp), [fp] = _inexact(x, xp), _inexact(fp)
    lax.select(xp > 0, fp, fp)  # Their shapes must agree.
    if period is not None:
        period = abs(period)
        x, (xp, fp) = x % period, lax.sort_key_val(xp % period, fp)
        xp, fp = jnp.concatenate([xp[-1:] - period, xp, xp[:1] + period]), jnp.concatenate([fp[-1:], fp, fp[:1]])
    upper = jnp.minimum(jnp.maximum(jnp.searchsorted(xp, x, side="right"), 1), xp.shape[0] - 1)
    (x0, f0), (x1, f1) = ((xp[at], fp[at]) for at in (jnp.maximum(upper - 1, 0), upper))
    is_step = abs(x1 - x0) <= np.spacing(jnp.finfo(xp.dtype).eps)
    found = jnp.where(is_step, f0, f0 + (x - x0) / jnp.where(is_step, 1, x1 - x0) * (f1 - f0))
    for outside, given, nearest in ((x < x0, left, f0), (x > x1, right, f1)):
        if period is None and not isinstance(given, str):  # The only string is "extrapolate".
            found = jnp.where(outside, nearest if given is None else given, found)
    return found


def _slide(is_convolution: bool, a: Any, v: Any, mode: str, **options: Any) -> Any:
    if jnp.ndim(a) != 1 or jnp.ndim(v) != 1 or mode not in ("full", "same", "valid"):
        return NotImplemented
    dtype = options.get("preferred_element_type")
    a, v = _inexact(a, v) if dtype is None else (jnp.asarray(x, jnp.result_type(a, v)) for x in (a, v))
    v = v if is_convolution else v[::-1].conj()
    if any(x.size == 0 for x in (a, v) if not has_length(x)):
        raise ValueError("the operands of a convolution cannot be empty")
    row, kernel = (a, v) if has_length(a) else (v, a)
    padding = [(kernel.shape[0] - 1,) * 2]
    full = lax.conv_general_dilated(row[None, None], kernel[None, None, ::-1], (1,), padding, **options)[0, 0]
    if mode == "full":
        return full
    is_swapped = a.shape[0] < v.shape[0]
    short, long = (a.shape[0], v.shape[0]) if is_swapped else (v.shape[0], a.shape[0])
    if mode == "valid":
        return lax.slice_in_dim(full, short - 1, long)
    start = short // 2 if is_swapped and not is_convolution else (short - 1) // 2
    return lax.slice_in_dim(full, start, start + long)


overrides(jnp.convolve)(lambda a, v, mode="full", **options: _slide(True, a, v, mode, **options))
overrides(jnp.correlate)(lambda a, v, mode="valid", **options: _slide(False, a, v, mode, **options))


@overrides(jnp.linspace)
def _linspace(
    start: Any, stop: Any, num: Any = 50, endpoint: bool = True, retstep: bool = False, dtype: Any = None, axis: int = 0
) -> Any:
    if not has_length(num):
        return NotImplemented
    start, stop = jnp.broadcast_arrays(*_inexact(*(jnp.asarray(x) for x in (start, stop))))
    parts = jnp.asarray(num - endpoint, start.dtype)
    share = jnp.expand_dims(jnp.arange(num, dtype=start.dtype) / jnp.maximum(parts.real, 1), range(1, 1 + start.ndim))
    found = jnp.moveaxis(start * (1 - share) + stop * share, 0, axis)
    if dtype is not None:
        found = (jnp.floor(found) if jnp.issubdtype(dtype, jnp.integer) else found).astype(dtype)
    return (found, jnp.where(parts.real > 0, (stop - start) / parts, jnp.nan)) if retstep else found


@overrides(jnp.gradient)
def _gradient(f: Any, *spacings: Any, axis: Any = None, edge_order: None = None) -> Any:
    axes = np.atleast_1d(range(jnp.ndim(f)) if axis is None else axis).tolist()
    if not any(map(has_length, spacings)) or len(spacings) not in (1, len(axes)):
        return NotImplemented

    def along(axis: int, spacing: Any) -> Any:
        if not has_length(spacing) or jnp.ndim(spacing) != 1:
            return _gradient_of_even_steps(f, spacing, axis=axis, edge_order=edge_order)
        y, t = _inexact(jnp.moveaxis(f, axis, -1), spacing)
        y, t = jnp.broadcast_arrays(y, t)
        if y.shape[-1] < 2:
            raise ValueError("a gradient needs at least 2 elements")
        steps = jnp.diff(t)
        slopes = jnp.diff(y) / steps
        before = steps[..., :-1]
        after = steps[..., 1:]
        inner = (after * slopes[..., :-1] + before * slopes[..., 1:]) / (before + after)
        return jnp.moveaxis(jnp.concatenate([slopes[..., :1], inner, slopes[..., -1:]], axis=-1), -1, axis)

    found = [*map(along, axes, itertools.cycle(spacings))]
    return found[0] if len(found) == 1 else found


_gradient_of_even_steps = jnp.gradient
_lstsq_of_a_square = jnp.linalg.lstsq


@overrides(jnp.linalg.lstsq)
def _lstsq(a: Any, b: Any, rcond: Any = None, *, numpy_resid: bool = False) -> Any:
    """Modified Gram-Schmidt on `a` and `b` side by side leaves a square problem with the same singular values."""
    if numpy_resid or jnp.ndim(a) != 2 or jnp.ndim(b) > 2 or any(map(has_length, (*a.shape[1:], *b.shape[1:]))):
        return NotImplemented
    (a, b), (count, width) = _inexact(a, b), a.shape
    targets = b[:, None] if b.ndim == 1 else b

    def step(rest: Array, column: Array) -> tuple[Array, Array]:
        own = rest[:, column]
        square = (own * own.conj()).real.sum()
        unit = own * jnp.where(square > 0, lax.rsqrt(jnp.where(square > 0, square, 1)), 0)
        shares = (unit.conj()[:, None] * rest).sum(0) * (jnp.arange(rest.shape[1]) >= column)
        return rest - unit[:, None] * shares, shares

    _, square = lax.scan(step, jnp.concatenate([a, targets], axis=1), jnp.arange(width))
    rcond = jnp.finfo(a.dtype).eps * jnp.maximum(count, width) if rcond is None else rcond
    x, _, rank, singular = _lstsq_of_a_square(square[:, :width], square[:, width:], rcond)
    misses = targets - jnp.matmul(a, x, precision="highest")
    return x[:, 0] if b.ndim == 1 else x, (misses * misses.conj()).real.sum(0), rank, singular[:count]


@overrides(jnp.polyfit)
def _polyfit(x: Any, y: Any, deg: int, rcond: Any = None, full: bool = False, w: Any = None, cov: Any = False) -> Any:
    if jnp.ndim(x) != 1 or cov:
        return NotImplemented
    x, y = _inexact(x, y)
    weights = jnp.ones_like(x) if w is None else jnp.asarray(w, x.dtype)
    powers = jnp.vander(x, deg + 1) * weights[:, None]
    scale = jnp.sqrt((powers * powers).sum(0))
    rcond = jnp.finfo(x.dtype).eps * jnp.asarray(x.shape[0]) if rcond is None else jnp.asarray(rcond)
    found, *details = _lstsq(powers / scale, (y.T * weights).T, rcond)
    return ((found.T / scale).T, *details, rcond) if full else (found.T / scale).T


@overrides(lax.associative_scan)
def _associative_scan(fn: Callable[[Any, Any], Any], elems: Any, reverse: bool = False, axis: int = 0) -> Any:
    if not has_length(jnp.shape(jax.tree.leaves(elems)[0])[axis]):
        return NotImplemented

    def step(state: Any, item: Any) -> Any:
        has_begun, before = state
        choose = functools.partial(jax.tree.map, functools.partial(jnp.where, has_begun))
        # As in JAX, `fn` gets arrays that still have the axis. At first it gets real items too, and so makes no NaN.
        found = choose(fn(choose(before, item), item), item)
        return (np.True_, found), found

    items = jax.tree.map(lambda x: jnp.expand_dims(jnp.moveaxis(x, axis, 0), axis % x.ndim + 1), elems)
    start = np.False_, jax.tree.map(lambda x: jnp.zeros(x.shape[1:], x.dtype), items)
    found = lax.scan(step, start, items, reverse=reverse)[1]
    return jax.tree.map(lambda x: jnp.moveaxis(jnp.squeeze(x, axis % (x.ndim - 1) + 1), 0, axis), found)


@overrides(jnp.ufunc.accumulate)
def _accumulate(self: jnp.ufunc, a: Any, axis: int = 0, dtype: Any = None, out: None = None) -> Any:
    is_along = isinstance(axis, int) and -a.ndim <= axis < a.ndim and has_length(a.shape[axis])
    if not is_along or self in (jnp.add, jnp.multiply) or self.nin != 2 or out is not None:
        return NotImplemented
    one = jax.ShapeDtypeStruct((), a.dtype)
    dtype = jax.eval_shape(self, one, one).dtype if dtype is None else dtype
    return _associative_scan(lambda before, x: self(before, x).astype(dtype), a.astype(dtype), axis=axis)


@overrides(jax.random.permutation)
def _permutation(key: Array, x: Any, axis: int = 0, independent: bool = False, **_: Any) -> Any:
    """JAX sorts by random bits, the more often the larger the array. A round that a row does not get has equal keys."""
    x = x if jnp.ndim(x) else jnp.arange(x)
    is_moved = independent or x.ndim == 1
    order = x if is_moved else jnp.arange(x.shape[axis])
    for largest_without in (1, 1625, 2642245):
        key, own = jax.random.split(key)
        bits = jnp.where(jnp.asarray(order.size) > largest_without, jax.random.bits(own, order.shape, np.uint32), 0)
        order = lax.sort_key_val(bits, order, axis if is_moved else 0)[1]
    return order if is_moved else jnp.take(x, order, axis, mode="clip")


@overrides(jax_tracing.window_mask)
def _window_mask(queries: Any, keys: Any, local_window_size: tuple[int, int]) -> Array:
    """That of `jax.nn.dot_product_attention`."""
    ahead = jnp.arange(keys)[None] - jnp.arange(queries)[:, None]
    return ((ahead >= -local_window_size[0]) & (ahead <= local_window_size[1]))[None, None]
