"""An order of rows, any stretch of which can be computed without the rest."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from jragged._core import placement

Order = Callable[[int, int], np.ndarray]
"""Gives the rows at the positions from a start to a stop."""

_ROUNDS = 8
# A Feistel network on few bits is visibly far from uniform, and a table of this many rows costs little.
_TABLE = 2**16


def _mix(numbers: np.ndarray, seed: np.uint64) -> np.ndarray:
    """SplitMix64's output at each of these positions."""
    bits = numbers * np.uint64(0x9E3779B97F4A7C15) + seed
    bits = (bits ^ (bits >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    bits = (bits ^ (bits >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return bits ^ (bits >> np.uint64(31))


def _feistel(numbers: np.ndarray, rounds: list[np.ndarray], half: int) -> np.ndarray:
    """A permutation of the integers with `2 * half` bits. Each round's function is a table of `half` bits."""
    left = numbers >> half
    right = numbers & (2**half - 1)
    for table in rounds:
        left ^= table.take(right, mode="wrap")
        left, right = right, left
    return (left << half) | right


def _seeds(op: str, key: Any) -> np.ndarray:
    is_key = isinstance(key, jax.Array) and jax.dtypes.issubdtype(key.dtype, jax.dtypes.prng_key)
    if placement.is_traced(key) or not (key.ndim == 0 if is_key else getattr(key, "ndim", 0) == 1):
        raise TypeError(f"jragged.{op}: key must be one concrete key, such as jax.random.key(0), but is {key!r}.")
    return jax.device_get(jax.random.bits(key, (2 * _ROUNDS,), np.uint32)).view(np.uint64)


def order(op: str, key: Any, count: int, window: int = 0) -> Order:
    """The order that `key` gives to `count` rows, which differs for each `window`. None leaves them as they are."""
    if key is None:
        return lambda start, stop: np.arange(start, stop)
    seeds = _seeds(op, key)
    if window:
        seeds = _mix(seeds, np.uint64(window))
    if count <= _TABLE:
        table = np.argsort(_mix(np.arange(count, dtype=np.uint64), seeds[0]))
        return lambda start, stop: table[start:stop]
    half = ((count - 1).bit_length() + 1) // 2
    inputs = np.arange(2**half, dtype=np.uint64)
    rounds = [(_mix(inputs, seed) % np.uint64(2**half)).astype(np.int64) for seed in seeds]

    def stretch(start: int, stop: int) -> np.ndarray:
        rows = _feistel(np.arange(start, stop, dtype=np.int64), rounds, half)
        # Following a number's cycle until it is in range again keeps the map one to one.
        outside = np.flatnonzero(rows >= count)
        while outside.size:
            moved = _feistel(rows[outside], rounds, half)
            rows[outside] = moved
            outside = outside[moved >= count]
        return rows

    return stretch
