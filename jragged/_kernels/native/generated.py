"""Lowers a fusion to a call of its generated loop, which `generated.h` runs."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jragged._core import lowering
from jragged._core.kernel_sets import Call, Declined, Implementation, Spec
from jragged._core.options import restored
from jragged._kernels.fused import Fusible
from jragged._kernels.moving.rows import longest
from jragged._kernels.native import ffi, library, loops


def _supports(call: Call) -> bool | Declined:
    """On several devices a check has no side effect, and a loop would not keep it alive."""
    if not call.is_local:
        return Declined("the program is for several devices, or is being exported")
    return all(isinstance(size, int) and size > 0 for size in call.batch)


def _lower(ctx: Any, call: Call, operands: Sequence[Any]) -> Any:
    fusion: Fusible = call.params["fusion"]
    loop, depth = fusion.loop, len(call.batch)

    def mapped(function: Any) -> Any:
        return lowering.vmap_leading(function, depth)

    def looped(*operands: Array) -> list[Array]:
        arrays = [operands[i][..., None] if operands[i].ndim == depth else operands[i] for i in loop.reads]
        types = [Spec((*call.batch, *result.shape), result.dtype) for result in call.results]
        numbers = {name: np.int64(getattr(loop, name)) for name in ("forms", "spills", "limit", "columns", "idle")}
        run = jax.ffi.ffi_call(library.LOOP_TARGET, types)
        results = run(*arrays, **ffi.common_attributes(call), loop=loop.name, roles=loop.roles, **numbers)
        return mapped(fusion.with_spares)(operands, results)

    def either(*operands: Array) -> list[Array]:
        with restored(call.settings):
            if loop.capacity <= loop.limit:
                return looped(*operands)
            axes = [operands[i] for i in loop.reads[: loop.roles.count("o")]]
            fits = jnp.stack([mapped(longest)(offsets) for offsets in axes]).max() <= loop.limit
            return lax.cond(fits, looped, mapped(fusion.define), *operands)

    ctx.module_context.add_keepalive(loops.lease(loop))
    return lowering.lower_untyped(ctx, either, *operands)


ENTRY = Implementation(_supports, _lower)
