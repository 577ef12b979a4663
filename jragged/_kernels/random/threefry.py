"""The Threefry-2x32 hash, elementwise.

JAX's own is a loop on CPU, which XLA cannot fuse; written out, the twenty rounds become one vectorised pass.
"""

from __future__ import annotations

import numpy as np
from jax import Array

_ROTATIONS = (13, 15, 26, 6), (17, 29, 16, 24)


def threefry(key0: Array, key1: Array, count0: Array, count1: Array) -> tuple[Array, Array]:
    """Two random words from two key words and two counter words, all uint32 and broadcast together.

    `jax.random.bits(key, shape)` is the xor of the two for the counters `(0, flat position)`.
    """
    schedule = key0, key1, key0 ^ key1 ^ np.uint32(0x1BD11BDA)
    a, b = count0 + key0, count1 + key1
    for block in range(1, 6):
        for distance in _ROTATIONS[(block - 1) % 2]:
            a = a + b
            b = ((b << np.uint32(distance)) | (b >> np.uint32(32 - distance))) ^ a
        a, b = a + schedule[block % 3], b + schedule[(block + 1) % 3] + np.uint32(block)
    return a, b
