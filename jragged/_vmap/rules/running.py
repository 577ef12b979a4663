"""Cumulative primitives."""

from __future__ import annotations

import functools
from collections.abc import Callable

import jax.numpy as jnp
from jax import Array

from jragged import _fuse, _kernels as K
from jragged._core import dtypes
from jragged._vmap.interpreter.batch import Batch
from jragged._vmap.interpreter.equations import Equation
from jragged._vmap.interpreter.evaluation import rule
from jragged._vmap.interpreter.values import Value, local, stored
from jragged._vmap.sizes import is_length


def _running_logsumexp(values: Array, offsets: Array) -> Array:
    return K.scan_from_heads(jnp.logaddexp, K.keep_live(values, offsets[-1]), K.head_flags(offsets, len(values)))


@rule("cumsum", "cumprod", "cummax", "cummin", "cumlogsumexp")
def _cumulative(batch: Batch, eqn: Equation, x: Value) -> Value | list[Value]:
    axis, op = eqn.params["axis"], eqn.name.removeprefix("cum")
    if not is_length(x.shape[axis]):
        return local(batch, eqn.bind, [x], eqn.results)
    slots, reverse = batch.slots(x.shape[axis]), eqn.params["reverse"]
    arrays = stored(batch, x, axis).data, slots.offsets
    scan: Callable[[Array, Array], Array] = _running_logsumexp
    if op in ("max", "min") and dtypes.is_inexact(x.dtype):
        longest = min(batch.longest(x.shape[axis]) or slots.capacity, slots.capacity)
        scan = functools.partial(K.scan_sharing_ties, op=op, longest=longest)
    elif op != "logsumexp":
        return Value(K.scan(*arrays, op, reverse=reverse), x.shape, True, (axis,))
    elif batch.fuses and (found := _fuse.scan_in_a_loop(jnp.logaddexp, *arrays, reverse=reverse)) is not None:
        return Value(found, x.shape, True, (axis,))
    return Value(K.mirrored(scan, *arrays) if reverse else scan(*arrays), x.shape, True, (axis,))
