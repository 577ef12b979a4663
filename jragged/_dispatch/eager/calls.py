"""Takes an eager call to the host and back."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np

from jragged import _kernels as K
from jragged._core import dtypes, jax_internals, options, placement
from jragged._core.kernel_sets import Spec
from jragged._dispatch.eager.rules import DTYPES, Unable
from jragged._dispatch.eager.schedule import Schedule

# Ops treat small sizes specially, as broadcasting does 1. So those stay numbers, and a symbol is known to be larger.
_LEAST_SYMBOL = 17
_DEBUGGING = "jax_debug_nans", "jax_debug_infs", "jax_disable_jit"

Traced = Callable[[tuple[Any, ...], Sequence[Any]], tuple[Any, list[Any]]]
"""From static arguments and inputs to anything static, and outputs."""


class Size(int):
    """A static argument, alone or in a tuple, that was read from the data and so is another number in each call."""


def _map_sizes(function: Callable[[Any], Any], value: Any) -> Any:
    if type(value) is tuple:
        return tuple([_map_sizes(function, part) for part in value])
    return function(value) if isinstance(value, Size) else value


def sizes_in(static: Any) -> list[int]:
    """Each `Size` in `static`."""
    found: list[int] = []
    _map_sizes(found.append, static)
    return found


def plain(static: Any) -> Any:
    """`static` with an int for each `Size`."""
    return _map_sizes(int, static)


class _Symbol(Size):
    """Stands for a size in a cache's key: `n<i> + k` is written as 1000 i + k. No number is equal to it."""

    def __eq__(self, other: object) -> bool:
        return type(other) is _Symbol and int(self) == int(other)

    __hash__ = int.__hash__


def _symbols(shapes: list[tuple[int, ...]], static: Any) -> tuple[dict[int, _Symbol], dict[str, int]]:
    """A symbol for each size of a leading axis, and their values.

    A trace takes different symbols for different numbers. So equal sizes share a symbol, as do neighbours such as the
    numbers of rows and of offsets. If one of those must stay a number, as the size of an item axis does, they all stay.
    """
    sizes = [shape[0] for shape in shapes if shape] + sizes_in(static)
    item_sizes = {size for shape in shapes for size in shape[1:]}
    present = item_sizes.union(sizes)
    symbols: dict[int, _Symbol] = {}
    values: dict[str, int] = {}
    for size in sizes:
        first, stop = int(size), size + 1
        while first - 1 in present:
            first -= 1
        while stop in present:
            stop += 1
        is_free = _LEAST_SYMBOL <= first <= dtypes.SYMBOL_BOUND and item_sizes.isdisjoint(range(first, stop))
        if is_free and size not in symbols:
            symbols |= {n: _Symbol(1000 * len(values) + n - first) for n in range(first, stop)}
            values[f"n{len(values)}"] = first - _LEAST_SYMBOL + 1
    return symbols, values


@functools.cache
def _dimension(symbol: int) -> Any:
    [least_is_one] = jax.export.symbolic_shape(f"n{symbol // 1000}", scope=dtypes.bounded_sizes())
    return least_is_one + (_LEAST_SYMBOL - 1 + symbol % 1000)


@functools.lru_cache(maxsize=2048)
def _schedule(traced: Traced, static: Any, types: tuple[Any, ...], context: Any) -> tuple[Any, ...] | None:
    """What is static about the result, the schedule, and which outputs are weakly typed.

    That is empty if the host lacks a rule, and None if the op cannot be traced with these types.
    """

    def as_dimension(size: int) -> Any:
        return _dimension(int(size)) if type(size) is _Symbol else int(size)

    found = []

    def outputs(*inputs: Any) -> list[Any]:
        layout, arrays = traced(_map_sizes(as_dimension, static), inputs)
        found.append(layout)
        return arrays

    specs = [Spec(tuple(map(as_dimension, shape)), dtype, weak_type=is_weak) for shape, dtype, is_weak in types]
    try:
        with placement.outside_traces():
            closed = jax.make_jaxpr(outputs)(*specs)
            return found[0], Schedule(closed), [aval.weak_type for aval in closed.out_avals]
    except Unable:
        return ()
    except Exception:
        # Either the op must know a size, or the call is wrong and compiling it will say so.
        return None


def _place(leaves: list[Any]) -> tuple[Any, bool] | None:
    """The sharding that `jit` would give the results and whether they are committed, if that is one CPU."""
    arrays = [leaf for leaf in leaves if type(leaf) not in placement.SCALARS]
    is_committed = any(leaf.committed for leaf in arrays)
    if is_committed:
        device = next(iter(arrays[0].sharding.device_set))
    else:
        device = jax.config.jax_default_device  # type: ignore[attr-defined]
        device = device if isinstance(device, jax.Device) else jax.local_devices(backend=device)[0]
    if device.platform != "cpu" or not jax.sharding.get_abstract_mesh().empty:
        return None
    sharding = _sharding_on(device)
    is_plain = all(leaf.sharding == sharding and leaf.dtype in DTYPES for leaf in arrays)
    return (sharding, is_committed) if is_plain else None


_sharding_on = functools.cache(jax.sharding.make_single_device_sharding)


def run(traced: Traced, static: Any, leaves: list[Any]) -> tuple[Any, list[Any]] | None:
    """`traced(static, leaves)`, or None if it must be compiled. `static` is hashable, and may hold a `Size`."""
    if not jax_internals.CAN_RUN_EAGERLY:
        return None
    place = _place(leaves)
    if place is None or options.explains() or any(getattr(jax.config, name) for name in _DEBUGGING):
        return None
    avals = [*map(jax.typeof, leaves)]
    symbols, values = _symbols([aval.shape for aval in avals], static)
    context = jax_internals.trace_context()
    for named in (symbols, {}) if 0 < len(values) <= dtypes.BOUNDED_SYMBOLS else ({},):
        types = tuple([(tuple([named.get(n, n) for n in aval.shape]), aval.dtype, aval.weak_type) for aval in avals])
        symbolic = _map_sizes(lambda n, named=named: named.get(n, n), static)  # type: ignore[misc]
        if (found := _schedule(traced, symbolic, types, context)) is not None:
            break
    if not found:
        return None
    layout, schedule, are_weak = found
    try:
        with np.errstate(all="ignore"):
            arrays = [np.asarray(leaf, aval.dtype) for leaf, aval in zip(leaves, avals, strict=True)]
            with K.flushing_subnormals():
                results = schedule(arrays, values)
    except (Unable, OverflowError):
        return None
    # JAX may keep the memory that it is given, which must then be no part of an operand or of the schedule.
    owned = [np.require(x, requirements=["C", "O", "W"]) for x in results]
    return layout, [jax_internals.on_device(x, is_weak, *place) for x, is_weak in zip(owned, are_weak, strict=True)]
