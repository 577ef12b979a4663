"""The kernel that sends items between the devices of a `shard_map`."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from typing import Any

from jax import Array

from jragged._core.kernel_sets import Spec
from jragged._kernels.kernel import Kernel

_exchange = Kernel("exchange", lambda values, *_, capacity, axis: Spec((capacity, *values.shape[1:]), values.dtype))


def exchange(values: Array, sent: Array, received: Array, capacity: int, axis_name: Hashable) -> Array:
    """What the devices along `axis_name` send to this one, and then zeros: `[capacity, *item]`.

    Device `j` gets `values[sent[j]:sent[j + 1]]`, and what it sends lands in the slots from `received[j]` to
    `received[j + 1]`. Items that do not fit there are dropped.
    """
    return _exchange(values, sent, received, capacity=capacity, axis=axis_name)


_exchange.deflinear(0)


@_exchange.deftranspose
def _transpose(cotangents: Sequence[Array], values: Spec, sent: Array, received: Array, *, axis: Any, **_: Any) -> Any:
    return {0: exchange(cotangents[0], received, sent, values.shape[0], axis)}
