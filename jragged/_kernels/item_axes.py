"""The item axes along which a kernel's work can be divided among devices.

XLA divides the kernels that are written in JAX by itself. One that is opaque to it, such as a call into C++, it can
divide only along the leading batch axes. So in a program for several devices, each item axis that the work is
independent along is cut into blocks, and the blocks become a batch axis. If the item axis is sharded, each device then
gets the blocks that it holds already. Nobody knows yet whether it is: on Auto axes XLA decides that later.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
from jax import Array, lax

from jragged._core.kernel_sets import Spec

Labels: TypeAlias = list[dict[str, int]]
"""For each operand and then each result, its divisible axes by name. As in `einsum`, one name is one axis, and a result
that lacks a name is a sum over that axis."""

_BY_ELEMENT = frozenset([
    "add_ranges", "argreduce", "argsort", "centered", "compress", "diff", "expand", "gather", "hold", "hold_back",
    "join", "pad", "pair_members", "pair_sums", "pick", "place", "ranges", "reduce", "scan", "scan_back", "scatter_add",
    "shift", "softmax", "softmax_jvp", "sort", "tie_jvp", "top", "with_row", "zero_spares",
])  # fmt: skip
"""The kernels that treat each element of an item apart. Their other operands, such as offsets, have no item axes."""

_SUBSCRIPTS = {
    "matmul": ".hm .hmn . .hn",
    "outer": ".hm .hn . .hmn",
    "bag_sum": ".hd .h . . .hd",
    "bag_max": ".hd .h . . .hd .hd",
    "bag_dots": ".hd .hd . . .h",
}


def labels(kernel: str, arrays: Sequence[Spec], params: Mapping[str, Any]) -> Labels | None:
    """Those of a kernel whose operands and results, for one batch member, are `arrays`. None if it has not said."""
    if kernel in _BY_ELEMENT:
        return [{str(axis): axis for axis in range(1, array.ndim)} for array in arrays]
    if kernel in _SUBSCRIPTS:
        return [{name: axis for axis, name in enumerate(own) if name != "."} for own in _SUBSCRIPTS[kernel].split()]
    if kernel.startswith("attention") and params["score_mod"] is None:
        return [{"h": 1} if array.ndim > 1 else {} for array in arrays]
    return None


def spare_devices(ctx: Any, batch: Sequence[int]) -> int:
    """Among how many devices the items may be divided, if the first of the `batch` axes takes one axis of the mesh."""
    meshes = [aval.sharding.mesh for aval in ctx.avals_in if not aval.sharding.mesh.empty]
    if not meshes:
        return 1
    sizes = [size for name, size in meshes[0].shape.items() if name not in meshes[0].manual_axes]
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
    counts = {name: math.gcd(devices, *found) for name, found in static.items()}
    return {name: count for name, count in counts.items() if count > 1}


def in_blocks(
    function: Callable[..., list[Array]], name: str, count: int, named: Labels, arrays: Sequence[Spec]
) -> Callable[..., list[Array]]:
    """`function`, mapped over `count` blocks of the axis `name`."""
    axes = [
        own[name] if name in own and array.shape[own[name]] != 1 else None
        for own, array in zip(named, arrays, strict=True)
    ]

    def cut(array: Array, axis: int | None) -> Array:
        if axis is None:
            return array
        return array.reshape(*array.shape[:axis], count, array.shape[axis] // count, *array.shape[axis + 1 :])

    def joined(blocks: Array, axis: int | None) -> Array:
        if axis is None:
            return blocks.sum(0, dtype=blocks.dtype)
        return lax.collapse(jnp.moveaxis(blocks, 0, axis), axis, axis + 2)

    def mapped(*operands: Array) -> list[Array]:
        in_axes = axes[: len(operands)]
        results = jax.vmap(function, in_axes)(*map(cut, operands, in_axes))
        return [*map(joined, results, axes[len(operands) :])]

    return mapped
