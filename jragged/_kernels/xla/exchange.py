"""Sends items between devices, by dense `all_to_all`s."""

from __future__ import annotations

from collections.abc import Hashable

import jax.numpy as jnp
from jax import Array, lax

from jragged._core import jax_internals
from jragged._kernels import slots


def exchange(values: Array, sent: Array, received: Array, *, capacity: int, axis: Hashable) -> Array:
    """Each round sends an even share of one buffer to every device, until the largest group has gone.

    One device may get all of another's items. A single round with room for that would need a whole buffer for each
    device, so its memory and traffic would grow with their number. Balanced groups take one round or two.
    """
    count = len(sent) - 1
    result = jnp.zeros((capacity, *values.shape[1:]), values.dtype)
    if values.size == 0 or capacity == 0:
        return result
    most = min(len(values), capacity)
    share = min(-(-max(len(values), capacity) // count), most)

    def send(turn: Array, result: Array) -> Array:
        places = turn * share + slots.iota(share)[None]
        outgoing = slots.keep(places < jnp.diff(sent)[:, None], slots.pick(values, sent[:-1, None] + places))
        incoming = lax.all_to_all(outgoing, axis, 0, 0)
        return slots.put(result, places < jnp.diff(received)[:, None], received[:-1, None] + places, incoming)

    with jax_internals.without_varying_axes():
        largest = lax.pmax(jnp.clip(jnp.diff(sent).max(), 0, most), axis)
        return lax.fori_loop(jnp.int32(0), -(-largest // share), send, result)
