"""What every jragged primitive needs in order to batch, vary and lower."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax import Array, lax
from jax.interpreters import batching, mlir
from jax.sharding import NamedSharding, PartitionSpec

from jragged._core import meshes


def vmap_leading(function: Callable[..., Any], count: int) -> Callable[..., Any]:
    """`function` mapped over `count` leading axes of all its arguments."""
    for _ in range(count):
        function = jax.vmap(function)
    return function


def batch_at_front(axis_data: Any, operands: Sequence[Array], axes: Sequence[int | None]) -> list[Array]:
    """The operands of a batching rule, all with the mapped axis first."""
    return [
        batching.bdim_at_front(operand, axis, axis_data.size, mesh_axis=axis_data.explicit_mesh_axis)
        for operand, axis in zip(operands, axes, strict=True)
    ]


def varying_axes(array: Any) -> frozenset[Any]:
    """The `shard_map` axes along which `array` differs."""
    return jax.typeof(array).manual_axis_type.varying


def vary_together(*operands: Any) -> list[Any]:
    """The operands, marked as varying over the same `shard_map` axes."""
    if not jax.sharding.get_abstract_mesh().manual_axes:
        return list(operands)
    axes = frozenset().union(*map(varying_axes, operands))
    missing = [tuple(axes - varying_axes(operand)) for operand in operands]
    return [lax.pcast(x, names, to="varying") if names else x for x, names in zip(operands, missing, strict=True)]


def result_aval(like: Any, batch: int, shape: tuple[int, ...], dtype: Any) -> Any:
    """The type of a result that has the `batch` leading axes of `like`, sharded as they are."""
    spec = PartitionSpec(*tuple(like.sharding.spec)[:batch], *[None] * len(shape))
    sharding = like.sharding.update(spec=spec)
    return like.update(shape=(*like.shape[:batch], *shape), dtype=dtype, weak_type=False, sharding=sharding)


def lower_untyped(ctx: Any, function: Callable[..., Any], *operands: Any) -> Any:
    """Lower `function` with its Explicit mesh axes treated as Auto and its varying axes forgotten.

    The primitive's own type rule has spoken already, and gathers, scatters and loops would each need it repeated.
    """
    found = [aval.sharding.mesh for aval in ctx.avals_in if not aval.sharding.mesh.empty]
    if not found:
        return mlir.lower_fun(function, multiple_results=True)(ctx, *operands)
    mesh = meshes.auto_mesh(found[0])

    def plain(aval: Any) -> Any:
        return jax.core.ShapedArray(aval.shape, aval.dtype, sharding=NamedSharding(mesh, PartitionSpec()))

    inner = ctx.replace(avals_in=[*map(plain, ctx.avals_in)], avals_out=[*map(plain, ctx.avals_out)])
    with jax.sharding.use_abstract_mesh(mesh):
        return mlir.lower_fun(function, multiple_results=True)(inner, *operands)


def varying(tree: Any, like: Any = ()) -> Any:
    """`tree`, varying over every `shard_map` axis that something in it or in `like` varies over."""
    leaves, structure = jax.tree.flatten(tree)
    return jax.tree.unflatten(structure, vary_together(*leaves, *jax.tree.leaves(like))[: len(leaves)])
