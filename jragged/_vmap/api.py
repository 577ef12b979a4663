"""`jragged.vmap`."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import jax

from jragged._core import dtypes
from jragged._vmap import calling
from jragged._vmap.mapping import Options

_OP = "vmap"


def vmap(
    f: Callable[..., Any],
    /,
    in_axes: Any = 0,
    *,
    min_length: int | None = None,
    max_length: int | None = None,
    fill_value: Any = None,
) -> Callable[..., Any]:
    """Map plain JAX code for one row over all rows, with no padding: `[f(row) for row in x]`.

    `f` is traced with a symbolic length, so it must write `row.shape[0]` and not `len(row)`. It may compare that
    length and branch on it: it is traced again for each answer. Results whose size depends on the row come back as
    `Ragged`, and the rest as arrays with an entry for each row. Empty rows reduce as they do in `jragged.sum` and its
    kin, and indexing one raises. What cannot be mapped is refused, with your line and a way out.

    Args:
        f: A function of one row of each mapped `Ragged`, and one entry of each mapped array. The row of a record is a
            dict. Arguments and results may be pytrees.
        in_axes: 0 to map an argument and None to share it, as in `jax.vmap`. Keyword arguments are mapped.
        min_length: The least length that `f` may assume. A shorter row raises, unless there is a `fill_value`.
        max_length: The greatest length of any row; a longer one raises. `f` may assume it, as `table[:n]` does.
            Under `jit`, a result with two length axes needs it. With it, a function that needs the length as a Python
            int is traced once for each length.
        fill_value: Skip the rows shorter than `min_length`, by default the empty ones. They get this in dense results,
            are empty in ragged ones, and give no gradient. One value, or a pytree like the result.

    Examples:
        >>> x = jrg.asarray([[1.0, 2.0, 6.0], [], [4.0, 5.0]])
        >>> jrg.vmap(lambda row: row - row.mean())(x).tolist()
        [[-2.0, -1.0, 3.0], [], [-0.5, 0.5]]
        >>> jrg.vmap(lambda row: row[-1] - row[0], fill_value=0)(x).tolist()
        [5.0, 0.0, 1.0]
    """
    if not callable(f):
        raise TypeError(f"jragged.vmap: f must be a function, but is {type(f).__name__}. Write jragged.vmap(f)(x).")
    in_axes = tuple(in_axes) if isinstance(in_axes, list) else in_axes
    if not all(type(axis) is int and axis == 0 for axis in jax.tree.leaves(in_axes)):
        raise ValueError(f"jragged.vmap: in_axes may hold only 0 and None, but is {in_axes!r}. Rows lie on axis 0.")
    skips = fill_value is not None
    least = int(skips) if min_length is None else dtypes.static_int(_OP, "min_length", min_length)
    most = None if max_length is None else dtypes.static_int(_OP, "max_length", max_length, least)

    @functools.wraps(f, updated=())
    def mapped(*args: Any, **kwargs: Any) -> Any:
        # `f` is traced in any case, and under `disable_jit` a scan would be a Python loop, which needs an int.
        with jax.disable_jit(False):
            return calling.run(calling.Call.of(f, in_axes, args, kwargs), Options(least, most, fill_value))

    return mapped
