"""Keeps each row's count of evicted tokens in the high bits of a cache's list of free slots.

A checkpoint is restored into a pytree of the same leaves and shapes, so a cache cannot gain an array and still read the
stored ones. But a slot's number leaves the high bits of an int32 unused. Each row takes as many entries as its count
needs, and spreads the count over their high bits. A cache that has evicted nothing holds zeros there.
"""

from __future__ import annotations

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array


class Layout(NamedTuple):
    """Where the counts lie in a cache of some shape.

    Attributes:
        nrows: The number of counts.
        low: How many bits of an entry hold a slot's number.
        entries: How many entries each count takes.
    """

    nrows: int
    low: int
    entries: int

    @classmethod
    def of(cls, nrows: int, capacity: int) -> Layout:
        """The layout for a cache of this shape."""
        low = max(capacity - 1, 1).bit_length()
        wanted = -(-31 // (31 - low)) if low < 31 else 0
        return cls(nrows, low, min(wanted, capacity // max(nrows, 1)))

    @property
    def greatest(self) -> int:
        """The greatest count that fits. It is below 2³¹ - 1 only if a row has very few slots on average."""
        return 2 ** min(self.entries * (31 - self.low), 31) - 1

    def _shifts(self) -> Array:
        return jnp.arange(self.entries, dtype=jnp.int32)[None] * (31 - self.low)

    def slots(self, entries: Array) -> Array:
        """The slots' numbers in some entries."""
        return entries & (2**self.low - 1)

    def counts(self, free: Array) -> Array:
        """The count of each row."""
        digits = free[: self.nrows * self.entries].reshape(self.nrows, self.entries) >> self.low
        return (digits << self._shifts()).sum(1, dtype=jnp.int32)

    def packed(self, slots: Array, counts: Array) -> Array:
        """The list that holds both."""
        digits = (counts[:, None] >> self._shifts()) & (2 ** (31 - self.low) - 1)
        return slots | jnp.pad(digits.ravel() << self.low, (0, slots.shape[0] - digits.size))
