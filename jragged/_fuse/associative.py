"""A scan by an associative function, in a form that a loop can do."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jragged import _kernels as K
from jragged._core.kernel_sets import Spec
from jragged._fuse import segments


def scan_in_a_loop(combine: Callable[[Any, Any], Any], items: Any, offsets: Array, *, reverse: bool) -> Any:
    """Each row's running results of `combine` on a pytree of buffers, or None if a loop cannot compute that."""
    structure: Any
    buffers, structure = jax.tree.flatten(items)
    nrows, capacity, count = offsets.shape[0] - 1, buffers[0].shape[0], len(buffers)
    one = [Spec(x.shape[1:], x.dtype) for x in buffers]
    closed, found = jax.make_jaxpr(combine, return_shape=True)(*[structure.unflatten(one)] * 2)
    keeps_types = structure == jax.tree.structure(found) and [Spec(x.shape, x.dtype) for x in closed.out_avals] == one
    if not nrows or not capacity or not keeps_types or closed.effects:
        return None
    jaxpr, held = closed.jaxpr, len(closed.consts)

    def step(constants: Sequence[Array], has_begun: Array, before: Sequence[Array], now: Sequence[Array]) -> Any:
        # At a row's start `combine` gets real items too, and so makes no NaN.
        before = [jnp.where(has_begun, a, lax.stop_gradient(b)) for a, b in zip(before, now, strict=True)]
        after = jax.core.eval_jaxpr(jaxpr, constants, *before, *now)
        after = [jnp.where(has_begun, a, b) for a, b in zip(after, now, strict=True)]
        return True, after, after

    def in_parallel(offsets: Array, *arrays: Array) -> list[Array]:
        def joined(earlier: list[Array], later: list[Array]) -> list[Array]:
            return jax.core.eval_jaxpr(jaxpr, [x[0] for x in arrays[:held]], *earlier, *later)

        running = [K.keep_live(x, offsets[-1]) for x in K.scan_rows(joined, list(arrays[-count:]), offsets, reverse)]
        lengths = jnp.diff(offsets)
        last = jnp.zeros_like(lengths) if reverse else lengths - 1
        return [lengths > 0, *(K.pick_in_rows(x, offsets, last) for x in running), *running]

    body = jax.make_jaxpr(step)(closed.consts, False, one, one)
    if not segments.is_small_function(body):
        return None
    start = [*closed.consts, False, *(jnp.zeros(x.shape, x.dtype) for x in one)]
    scan = K.Recurrence(body, held, 1 + count, reverse, nrows, capacity, in_parallel=in_parallel)
    return structure.unflatten(
        K.recurrence(scan, offsets, *(lax.broadcast(x, (nrows,)) for x in start), *buffers)[-count:]
    )
