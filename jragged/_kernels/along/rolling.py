"""The standard deviation of the window that ends at each item.

Composed of other kernels it takes a dozen passes over memory, and a kernel set can do it in one. The composition is
shared with the other rolling statistics, so the op passes it in as the definition, which also gives the derivative.
"""

from __future__ import annotations

from collections.abc import Callable

from jax import Array

from jragged._kernels.kernel import Kernel

_rolling_std = Kernel("rolling_std", lambda values, offsets, fill, **_: values)


def rolling_std(
    values: Array, offsets: Array, fill: Array, *, size: int, least: int, ddof: int, define: Callable[..., Array]
) -> Array:
    """`define(values, offsets, fill, size=size, least=least, ddof=ddof)`. Spare slots may hold anything.

    Args:
        values: Floats. A NaN is left out of its windows.
        offsets: Their rows.
        fill: One element of the same dtype, for a window that has fewer than `least` numbers, or at most `ddof`.
        size: The number of items in a full window.
        least: See `fill`.
        ddof: What to take off the count before dividing by it.
        define: A function that is the same object in every call.
    """
    return _rolling_std(values, offsets, fill, size=size, least=least, ddof=ddof, define=define)
