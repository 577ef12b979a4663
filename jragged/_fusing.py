"""`fuse`: code that is written with ops, in few passes over memory."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

from jragged import _fuse
from jragged._core import placement
from jragged._interop import flax

P = ParamSpec("P")
R = TypeVar("R")


def _run(function: Callable[..., R], *trees: Any) -> tuple[None, R]:
    return None, _fuse.run(lambda: function(*trees))


def fuse(f: Callable[P, R], /) -> Callable[P, R]:
    """`f` with the same results, but with each fusion of work on the same rows as one loop on a CPU.

    Put it inside `jax.jit`. Gradients are fused too, whether it is inside `jax.grad` or around it. `jragged.vmap` fuses
    without being asked. What cannot be fused runs as before, and so does everything on a GPU or TPU.

    Args:
        f: Any function that JAX can trace.

    Examples:
        >>> @jax.jit
        ... @jrg.fuse
        ... def spread(x):
        ...     return abs(x - x.mean(axis=1, keepdims=True)).sum(axis=1)
        >>> spread(jrg.asarray([[1.0, 2.0, 6.0], [], [4.0, 5.0]])).tolist()
        [6.0, 0.0, 1.0]
    """
    if not callable(f):
        raise TypeError(f"jragged.fuse: f must be a function, but is {type(f).__name__}. Write jragged.fuse(f)(*args).")

    @functools.wraps(f, updated=())
    def fused(*args: P.args, **kwargs: P.kwargs) -> R:
        if not placement.is_traced((args, kwargs)) or not _fuse.is_available():
            return f(*args, **kwargs)
        return flax.call_in_new_trace("fuse", _run, f, args, kwargs)[1]

    return fused
