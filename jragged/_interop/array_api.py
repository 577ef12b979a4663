"""The namespace of the array API standard, which `x.__array_namespace__()` gives.

A reduction of rows is a dense array, and code that is written against the standard passes it to the same namespace.
So each function here is jragged's if an operand is a `Ragged`, and that of `jax.numpy` otherwise.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping
from types import ModuleType
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jragged._array import Ragged, is_ragged, levels, stack_ndim
from jragged._array.structure import axis_index, map_buffer, numbers
from jragged._asarray import asarray as _asarray
from jragged._dispatch.stacks import rowwise
from jragged._ops.along import cumulative, order
from jragged._ops.building import fill
from jragged._ops.elements import elementwise, matmul
from jragged._ops.elements.applying import apply
from jragged._ops.reducing import reduce
from jragged._ops.reshaping import concatenate, reshape
from jragged._ops.selecting import slicing
from jragged._ops.writable import writable

VERSIONS = ("2021.12", "2022.12", "2023.12", "2024.12")

# These take no array, or only look at a dtype.
_CONSTANTS = """bool int8 int16 int32 int64 uint8 uint16 uint32 uint64 float32 float64 complex64 complex128 e inf nan
newaxis pi isdtype __array_namespace_info__""".split()  # noqa: SIM905
_OF_DTYPES = ("can_cast", "finfo", "iinfo", "result_type")

# These have no meaning for ragged rows. They serve dense arrays alone.
_DENSE_ONLY = """arange empty eye from_dlpack full linspace meshgrid nonzero ones tensordot tril triu unique_all
unique_inverse zeros""".split()  # noqa: SIM905
_LINALG = """cholesky cross det diagonal eigh eigvalsh inv matrix_norm matrix_power matrix_rank norm outer pinv qr
slogdet solve svd svdvals tensordot trace vector_norm""".split()  # noqa: SIM905


def _astype(x: Ragged, dtype: Any, /, *, copy: bool = True, device: Any = None) -> Ragged:
    return x.astype(dtype) if device is None else x.astype(dtype).to_device(device)


def _broadcast_arrays(*arrays: Any) -> list[Any]:
    nothing = functools.reduce(elementwise.logical_and, (elementwise.not_equal(x, x) for x in arrays))
    return [elementwise.where(nothing, x, x) for x in arrays]


def _broadcast_to(x: Any, /, shape: tuple[int | None, ...]) -> Any:
    """A shape has no row lengths. So a dense array keeps a size of 1 for each ragged axis, which broadcasts later."""
    if not is_ragged(x):
        return jnp.broadcast_to(x, [1 if size is None else size for size in shape])
    count = stack_ndim(x) + 1 + len(levels(x))
    if len(shape) != x.ndim or tuple(shape[:count]) != x.shape[:count]:
        raise ValueError(f"jragged.broadcast_to: only the item axes of shape {x.shape} can stretch, not to {shape}.")
    return _broadcast_arrays(x, jnp.zeros(shape[count:], bool))[0]


def _concat(arrays: Any, /, *, axis: int | None = 0) -> Any:
    if axis is None:
        return jnp.concatenate([reshape.ravel(x) if is_ragged(x) else jnp.ravel(x) for x in arrays])
    return concatenate.concatenate(arrays, axis)


def _cumulative(function: Callable[..., Ragged], initial: int) -> Callable[..., Ragged]:
    def running(x: Ragged, /, *, axis: Any = None, dtype: Any = None, include_initial: bool = False) -> Ragged:
        result = function(x, axis, dtype=dtype)
        if not include_initial:
            return result
        first = reduce.sum(result, axis, keepdims=True)
        first = (
            fill.full_like(first, initial, dtype=result.dtype) if is_ragged(first) else jnp.full_like(first, initial)
        )
        return concatenate.concatenate([first.astype(result.dtype), result], axis)

    return running


def _diff(x: Ragged, /, *, axis: int = -1, n: int = 1, prepend: Any = None, append: Any = None) -> Ragged:
    parts = [part for part in (prepend, x, append) if part is not None]
    return slicing.diff(concatenate.concatenate(parts, axis) if len(parts) > 1 else x, axis, n=n)


def _item_axes(op: str, x: Ragged, axes: Any) -> tuple[int, ...]:
    """`axes` as those of the buffer of one member."""
    count = stack_ndim(x) + len(levels(x))
    found = [axis_index(op, x, axis) - count for axis in (axes if isinstance(axes, (tuple, list)) else [axes])]
    if any(axis < 1 for axis in found):
        raise ValueError(f"jragged.{op}: only the item axes of shape {x.shape} can change, not {axes}.")
    return tuple(found)


@rowwise
def _on_items(x: Ragged, *, op: str, arguments: tuple[Any, ...]) -> Ragged:
    numbers(op, x)
    return map_buffer(x, lambda flat: getattr(jnp, op)(flat, *arguments))


def _expand_dims(x: Ragged, /, axis: int = 0) -> Ragged:
    if not -x.ndim - 1 <= axis <= x.ndim:
        raise IndexError(f"jragged.expand_dims: axis {axis} is out of range for shape {x.shape}.")
    return x[(slice(None),) * (axis % (x.ndim + 1)) + (None,)]


def _squeeze(x: Ragged, /, axis: Any) -> Ragged:
    return _on_items(x, op="squeeze", arguments=(_item_axes("squeeze", x, axis),))


def _moveaxis(x: Ragged, source: Any, destination: Any, /) -> Ragged:
    if np.array_equal(np.mod(source, x.ndim), np.mod(destination, x.ndim)):
        return x
    return _on_items(
        x, op="moveaxis", arguments=tuple(_item_axes("moveaxis", x, axes) for axes in (source, destination))
    )


def _permute_dims(x: Ragged, /, axes: tuple[int, ...]) -> Ragged:
    count = stack_ndim(x) + 1 + len(levels(x))
    if [axis_index("permute_dims", x, axis) for axis in axes[:count]] != list(range(count)):
        raise ValueError(f"jragged.permute_dims: only the item axes of shape {x.shape} can change, not {axes}.")
    return _on_items(x, op="permute_dims", arguments=((0, *_item_axes("permute_dims", x, axes[count:])),))


def _reshape(x: Ragged, /, shape: Any, *, copy: bool | None = None) -> Any:
    """The class's method takes the items' shape too, which here would be read as the whole shape."""
    if None in shape:
        return x.reshape(*shape)
    return jnp.reshape(reshape.ravel(x), shape)


def _tile(x: Ragged, repetitions: tuple[int, ...], /) -> Ragged:
    if len(repetitions) > x.ndim or min(repetitions, default=1) < 1:
        raise ValueError(f"jragged.tile: shape {x.shape} takes up to {x.ndim} positive repetitions, not {repetitions}.")
    for axis, count in enumerate(repetitions, x.ndim - len(repetitions)):
        x = concatenate.concatenate([x] * count, axis) if count > 1 else x
    return x


def _flip(x: Ragged, /, *, axis: Any = None) -> Ragged:
    return slicing.flip(x, tuple(range(x.ndim)) if axis is None else axis)


def _vecdot(x1: Any, x2: Any, /, *, axis: int = -1) -> Any:
    return reduce.sum(apply("vecdot", jnp.multiply, elementwise.conj(x1), x2), axis)


def _with_correction(function: Callable[..., Any]) -> Callable[..., Any]:
    def spread(x: Ragged, /, *args: Any, correction: float = 0, **options: Any) -> Any:
        return function(x, *args, **{"ddof": correction, **options})

    return spread


def _with_stable(function: Callable[..., Any]) -> Callable[..., Any]:
    def ordering(x: Ragged, /, *args: Any, stable: bool = True, **options: Any) -> Any:
        return function(x, *args, **options)

    return ordering


def _of_all_elements(name: str) -> Callable[..., Any]:
    return lambda x, /: getattr(jnp, name)(reshape.ravel(x))


def _stack(arrays: Any, /, *, axis: int = 0) -> Ragged:
    if axis == 0:
        return reshape.stack(arrays)
    _item_axes("stack", _expand_dims(arrays[0], axis), axis)
    return concatenate.concatenate([_expand_dims(x, axis) for x in arrays], axis)


def _unstack(x: Ragged, /, *, axis: int = 0) -> tuple[Any, ...]:
    axis = axis_index("unstack", x, axis)
    if x.shape[axis] is None:
        raise ValueError(f"jragged.unstack: axis {axis} of shape {x.shape} is ragged. Use jragged.to_padded first.")
    return tuple(x[(slice(None),) * axis + (i,)] for i in range(x.shape[axis]))  # type: ignore[arg-type]


def _roll(x: Ragged, /, shift: Any, *, axis: Any = None) -> Ragged:
    """Several shifts go with several axes, or add up on one."""
    if np.ndim(shift) == 0 and np.ndim(axis) == 0:
        return slicing.roll(x, shift, axis)
    axes = list(axis) if np.ndim(axis) else [axis] * len(shift)
    shifts = list(shift) if np.ndim(shift) else [shift]
    if len(axes) == 1 or len(shifts) == 1:
        axes, shifts = axes * len(shifts), shifts * len(axes)
    if len(axes) != len(shifts):
        raise ValueError(f"jragged.roll: there are {len(shifts)} shifts for {len(axes)} axes. Give one each.")
    for one_shift, one_axis in zip(shifts, axes, strict=True):
        x = slicing.roll(x, one_shift, one_axis)
    return x


def _repeat(own: Callable[..., Ragged], x: Ragged, repeats: Any, /, axis: Any = None, **options: Any) -> Ragged:
    """A vector has a count for each position on the axis, where `jragged.repeat` takes one for each row."""
    if not is_ragged(repeats) and np.ndim(repeats):
        if np.size(repeats) == 1:
            repeats = np.asarray(repeats).item()
        elif axis_index("repeat", x, axis) != stack_ndim(x):
            raise ValueError(
                f"jragged.repeat: NumPy takes a count for each position on axis {axis}, which shape {x.shape} does not "
                "allow. Pass a Ragged of counts, or for one count a row, call jragged.repeat."
            )
    return own(x, repeats, axis, **options)


def with_numpy_meaning(ours: Mapping[str, Any]) -> dict[str, Callable[..., Any]]:
    """The functions that the standard shares with NumPy, where ours of that name read an argument in another way."""
    return {"repeat": functools.partial(_repeat, ours["repeat"]), "roll": _roll}


_ADAPTED: dict[str, Callable[..., Any]] = {
    "argsort": _with_stable(order.argsort),
    "astype": _astype,
    "broadcast_arrays": _broadcast_arrays,
    "concat": _concat,
    "cumulative_prod": _cumulative(cumulative.cumprod, 1),
    "cumulative_sum": _cumulative(cumulative.cumsum, 0),
    "diff": _diff,
    "empty_like": fill.zeros_like,
    "expand_dims": _expand_dims,
    "flip": _flip,
    "full_like": lambda x, /, fill_value, **options: fill.full_like(x, fill_value, **options),
    "matmul": matmul.matmul,
    "matrix_transpose": lambda x, /: _moveaxis(x, -1, -2),
    "moveaxis": _moveaxis,
    "permute_dims": _permute_dims,
    "reshape": _reshape,
    "sort": _with_stable(order.sort),
    "squeeze": _squeeze,
    "stack": _stack,
    "std": _with_correction(reduce.std),
    "tile": _tile,
    "unstack": _unstack,
    "var": _with_correction(reduce.var),
    "vecdot": _vecdot,
    **{name: _of_all_elements(name) for name in ("unique_counts", "unique_values")},
}


def _asarray_of_either(obj: Any, /, *, dtype: Any = None, device: Any = None, copy: Any = None, **options: Any) -> Any:
    """Rows give a `Ragged`. Numbers, flat lists and dense arrays give a dense array, as the standard says."""
    if is_ragged(obj):
        is_same = device is None and not copy and not options and (dtype is None or dtype == obj.dtype)
        return writable(obj if is_same else _asarray(obj, dtype=dtype, device=device, copy=copy, **options))
    has_rows = isinstance(obj, (list, tuple)) and any(
        hasattr(row, "__len__") and getattr(row, "ndim", 1) for row in obj
    )
    if has_rows or options:
        return writable(_asarray(obj, dtype=dtype, device=device, copy=copy, **options))
    return jnp.asarray(obj, dtype=dtype, device=device, copy=copy)


def _either(name: str, ours: Callable[..., Any] | None, library: ModuleType = jnp) -> Callable[..., Any]:
    dense = getattr(library, name)

    def function(*args: Any, **options: Any) -> Any:
        if not any(map(is_ragged, jax.tree.leaves((args, options), is_leaf=is_ragged))):
            return dense(*args, **options)
        if ours is None:
            raise TypeError(f"jragged: {name} has no meaning for ragged rows. Use jragged.to_padded, or jragged.vmap.")
        return jax.tree.map(writable, ours(*args, **options), is_leaf=is_ragged)

    function.__name__ = function.__qualname__ = name
    return function


def _of_dtypes(name: str) -> Callable[..., Any]:
    return lambda *operands: getattr(jnp, name)(*(x.dtype if is_ragged(x) else x for x in operands))


def namespace(ours: Mapping[str, Any]) -> ModuleType:
    """The standard's names, and the other public ones of `ours`."""
    module = ModuleType("jragged.array_api", __doc__)
    public = {name: value for name, value in ours.items() if not name.startswith("_")}
    shared = {name: own for name, own in public.items() if callable(getattr(jnp, name, None))}
    del shared["load"], shared["save"], shared["frombuffer"]  # These take no `Ragged` to tell them by.
    for_rows = shared | with_numpy_meaning(ours) | _ADAPTED
    for_rows["take_along_axis"] = lambda x, index, /, axis=-1, **more: ours["take_along_axis"](x, index, axis, **more)
    vars(module).update(public)
    vars(module).update({name: _either(name, own) for name, own in (for_rows | dict.fromkeys(_DENSE_ONLY)).items()})
    vars(module).update({name: getattr(jnp, name) for name in _CONSTANTS})
    vars(module).update({name: _of_dtypes(name) for name in _OF_DTYPES})
    linalg = ModuleType("jragged.array_api.linalg")
    vars(linalg).update({name: _either(name, getattr(ours["linalg"], name, None), jnp.linalg) for name in _LINALG})
    vars(linalg).update({name: getattr(module, name) for name in ("matmul", "matrix_transpose", "vecdot")})
    vars(module).update(
        linalg=linalg,
        asarray=_asarray_of_either,
        broadcast_to=lambda x, /, shape: writable(_broadcast_to(x, shape)),
        __array_api_version__=VERSIONS[-1],
    )
    return module
