"""The item axes along which a kernel's work can be divided among devices.

XLA divides the kernels that are written in JAX by itself. One that is opaque to it, such as a call into C++, it can
divide only along the leading batch axes. So in a program for several devices, each item axis that the work is
independent along is cut into blocks, and the blocks become a batch axis. If the item axis is sharded, each device then
gets the blocks that it holds already. Nobody knows yet whether it is: on Auto axes XLA decides that later.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, ParamSpec, TypeAlias

import jax
import jax.numpy as jnp
from jax import Array, lax

from jragged._core.kernel_sets import Spec

P = ParamSpec("P")

OnArrays: TypeAlias = Callable[..., list[Array]]

Labels: TypeAlias = list[dict[str, int]]
"""For each operand and then each result, its divisible axes by name. As in `einsum`, one name is one axis, and a result
that lacks a name is a sum over that axis."""

_BY_ELEMENT = frozenset([
    "add_ranges", "argreduce", "argsort", "centered", "compress", "diff", "expand", "gather", "hold", "hold_back",
    "join", "mean", "overlay_sum", "pad", "pair_members", "pair_sums", "partner_sums", "partners", "pick", "place",
    "ranges", "reduce", "roll", "rolling_std", "scan", "scan_back", "scatter_add", "shift", "softmax", "softmax_jvp",
    "sort", "sort_at", "tie_jvp", "top", "with_row", "zero_spares",
])  # fmt: skip
"""The kernels that treat each element of an item apart. Their other operands, such as offsets, have no item axes."""

_FAR_WIDER = 4

_SUBSCRIPTS = {
    "matmul": ".hm .hmn . .hn",
    "outer": ".hm .hn . .hmn",
    "bag_sum": ".hd .h . . .hd",
    "bag_max": ".hd .h . . .hd .hd",
    "bag_dots": ".hd .hd . . .h",
}


def _by_element(arrays: Sequence[Spec]) -> Labels:
    return [{str(axis): axis for axis in range(1, array.ndim)} for array in arrays]


def labels(kernel: str, arrays: Sequence[Spec], params: Mapping[str, Any]) -> Labels | None:
    """Those of a kernel whose operands and results, for one batch member, are `arrays`. None if it has not said."""
    if kernel in _BY_ELEMENT:
        return _by_element(arrays)
    if kernel in _SUBSCRIPTS:
        return [{name: axis for axis, name in enumerate(own) if name != "."} for own in _SUBSCRIPTS[kernel].split()]
    if kernel.startswith("attention") and params["score_mod"] is None:
        return [{"h": 1} if array.ndim > 1 else {} for array in arrays]
    return None


def _mesh_sizes(avals: Iterable[Any]) -> list[int]:
    """The sizes of the mesh axes that XLA may divide these arrays among."""
    meshes = [aval.sharding.mesh for aval in avals if not aval.sharding.mesh.empty]
    return [size for mesh in meshes[:1] for name, size in mesh.shape.items() if name not in mesh.manual_axes]


def spare_devices(avals: Iterable[Any], batch: Sequence[int]) -> int:
    """Among how many devices the items may be divided, if the first of the `batch` axes takes one axis of the mesh."""
    sizes = _mesh_sizes(avals)
    members = batch[0] if batch and isinstance(batch[0], int) else 1
    candidates = [size for size in sizes if size > 1 and members % size == 0]
    return math.prod(sizes) // (math.gcd(*candidates) or 1)


def block_counts(named: Labels, arrays: Sequence[Spec], devices: int) -> dict[str, int]:
    """Into how many blocks to cut each axis that is worth cutting. An axis of size 1 is shared by all blocks."""
    sizes: dict[str, list[Any]] = {}
    for own, array in zip(named, arrays, strict=True):
        for name, axis in own.items():
            if array.shape[axis] != 1:
                sizes.setdefault(name, []).append(array.shape[axis])
    static = {name: found for name, found in sizes.items() if all(isinstance(size, int) for size in found)}
    if "m" in static and "n" in static:
        # Each block of one side of a matrix needs an array as wide as the other side. That costs too much memory if
        # the other is far wider, as a hidden layer is, and then it is the wide side that is sharded.
        narrow, wide = sorted("mn", key=lambda name: static[name][0])
        if static[wide][0] >= _FAR_WIDER * static[narrow][0]:
            del static[narrow]
    counts = {name: math.gcd(devices, *found) for name, found in static.items()}
    return {name: count for name, count in counts.items() if count > 1}


def _cut(array: Array, axis: int | None, count: int) -> Array:
    if axis is None:
        return array
    return array.reshape(*array.shape[:axis], count, array.shape[axis] // count, *array.shape[axis + 1 :])


def _joined(blocks: Array, axis: int | None) -> Array:
    if axis is None:
        return blocks.sum(0, dtype=blocks.dtype)
    return lax.collapse(jnp.moveaxis(blocks, 0, axis), axis, axis + 2)


def in_blocks(function: OnArrays, name: str, count: int, named: Labels, arrays: Sequence[Spec]) -> OnArrays:
    """`function`, mapped over `count` blocks of the axis `name`."""
    axes = [
        own[name] if name in own and array.shape[own[name]] != 1 else None
        for own, array in zip(named, arrays, strict=True)
    ]

    def mapped(*operands: Array) -> list[Array]:
        in_axes = axes[: len(operands)]
        blocks = [_cut(operand, axis, count) for operand, axis in zip(operands, in_axes, strict=True)]
        return [*map(_joined, jax.vmap(function, in_axes)(*blocks), axes[len(operands) :])]

    return mapped


def by_columns(function: Callable[P, Array]) -> Callable[P, Array]:
    """Decorate a function that treats each element of an item apart, but ravels the items to do so.

    XLA would gather sharded items before it ravels them, so on a mesh the function runs on blocks of them. Its
    positional arguments are pytrees, in which each array of several axes has the item axes of the result.
    """

    @functools.wraps(function)
    def call(*operands: P.args, **static: P.kwargs) -> Array:
        leaves, structure = jax.tree.flatten(operands)
        devices = math.prod(_mesh_sizes(jax.typeof(leaf) for leaf in leaves))
        if devices == 1:
            return function(*operands, **static)

        def flat(*leaves: Array) -> list[Array]:
            return [function(*jax.tree.unflatten(structure, leaves), **static)]

        arrays = [Spec(jnp.shape(leaf), jax.typeof(leaf).dtype) for leaf in leaves]
        item = jnp.broadcast_shapes(*(array.shape[1:] for array in arrays))
        arrays.append(Spec((1, *item), bool))
        named = _by_element(arrays)
        mapped: OnArrays = flat
        for name, count in block_counts(named, arrays, devices).items():
            mapped = in_blocks(mapped, name, count, named, arrays)
        return mapped(*leaves)[0]

    return call
