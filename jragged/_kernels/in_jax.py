"""Table entries for implementations that are written in JAX."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax import Array
from jax.sharding import PartitionSpec

from jragged._core import lowering
from jragged._core.kernel_sets import Call, Declined, Implementation
from jragged._core.options import restored
from jragged._kernels.kernel import Rule, as_list


def _on_each_device(function: Rule, size: int) -> Rule:
    """`function` on each device's part of a stack, so that devices need not agree on when a loop ends.

    On a mesh of several axes, nobody knows yet which of them divide the stack and which the items. XLA divides the loop
    there, and the devices exchange one flag for each of its steps.
    """
    mesh = jax.sharding.get_abstract_mesh()
    names = [name for name in mesh.auto_axes if mesh.shape[name] > 1]
    if mesh.manual_axes or len(names) != 1 or size % mesh.shape[names[0]]:
        return function
    spec = PartitionSpec(*names)
    return jax.shard_map(function, mesh=mesh, in_specs=spec, out_specs=spec, check_vma=False)


def in_jax(
    function: Rule,
    *,
    supports: Callable[[Call], bool | Declined] = lambda call: True,
    loops: bool = False,
    **by_platform: Rule,
) -> Implementation:
    """The entry for `function(*operands, **params)` on one batch member. It may call other kernels.

    Args:
        function: The implementation.
        supports: Whether to use it for a call.
        loops: Whether it loops a number of times that depends on the data.
        by_platform: Another form of `function` for `cpu`, `gpu` or `tpu`, where that needs one.
    """

    def lower(ctx: Any, call: Call, operands: Sequence[Any]) -> Any:
        form = by_platform.get(call.platform or "", function)

        def mapped(*operands: Array) -> list[Array]:
            run = lowering.vmap_leading(lambda *xs: as_list(form(*xs, **call.params)), len(call.batch))
            if loops and call.batch and call.is_partitioned:
                run = _on_each_device(run, call.batch[0])
            with (
                restored(call.settings),
                jax.numpy_dtype_promotion("standard"),
                jax.numpy_rank_promotion("allow"),
            ):
                return run(*operands)

        return lowering.lower_untyped(ctx, mapped, *operands)

    return Implementation(supports, lower, function)
