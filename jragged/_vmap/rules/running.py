"""Cumulative primitives."""

from __future__ import annotations

import functools
from collections.abc import Callable

import jax.numpy as jnp
from jax import Array

from jragged import _kernels as K
from jragged._core import dtypes
from jragged._vmap.batch import Batch
from jragged._vmap.interpreter import rule
from jragged._vmap.sizes import is_length
from jragged._vmap.steps import Step
from jragged._vmap.values import Value, local, stored


def _running_logsumexp(values: Array, offsets: Array) -> Array:
    return K.scan_from_heads(jnp.logaddexp, K.keep_live(values, offsets[-1]), K.head_flags(offsets, len(values)))


@rule("cumsum", "cumprod", "cummax", "cummin", "cumlogsumexp")
def _cumulative(batch: Batch, step: Step, x: Value) -> Value | list[Value]:
    axis, op = step.params["axis"], step.name.removeprefix("cum")
    if not is_length(x.shape[axis]):
        return local(batch, step.bind, [x], step.results)
    slots, reverse = batch.slots(x.shape[axis]), step.params["reverse"]
    arrays = stored(batch, x, axis).data, slots.offsets
    scan: Callable[[Array, Array], Array] = _running_logsumexp
    if op in ("max", "min") and dtypes.is_inexact(x.dtype):
        longest = min(batch.longest(x.shape[axis]) or slots.capacity, slots.capacity)
        scan = functools.partial(K.scan_sharing_ties, op=op, longest=longest)
    elif op != "logsumexp":
        return Value(K.scan(*arrays, op, reverse=reverse), x.shape, True, (axis,))
    return Value(K.mirrored(scan, *arrays) if reverse else scan(*arrays), x.shape, True, (axis,))
