"""Stand-ins for the functions of JAX that need a length as a Python int, or give one that depends on the data.

While a row function is traced, each has the place of its namesake in JAX's modules and in the module of `f`. It passes
on every call that has nothing to do with a row, so other threads notice nothing.
"""

from __future__ import annotations

import contextlib
import contextvars
import functools
import inspect
import threading
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import jax
import jax.numpy as jnp

from jragged._vmap.tracing.lengths import Length

_STAND_INS: dict[int, tuple[Any, Any]] = {}
"""By the id of a function of JAX's: that function, and its stand-in."""

max_length: contextvars.ContextVar[int | None] = contextvars.ContextVar("max_length", default=None)

_lock, _traces = threading.Lock(), 0
_replaced: list[Callable[[], None]] = []  # Each puts one function back.


def has_length(x: Any) -> bool:
    """Whether `x` is a row's length, or an array with a length axis."""
    return type(x) is Length or (isinstance(x, jax.core.Tracer) and any(type(size) is Length for size in x.shape))


def overrides(original: Any, applies: Callable[[Any], bool] = has_length) -> Callable[[Any], Any]:
    """Register a stand-in for the calls in which `applies` to some argument. It may return NotImplemented."""

    def register(function: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(original)
        def stand_in(*args: Any, **kwargs: Any) -> Any:
            if any(map(applies, jax.tree.leaves((args, kwargs)))):
                with jax.numpy_rank_promotion("allow"):
                    if (found := function(*args, **kwargs)) is not NotImplemented:
                        return found
            return original(*args, **kwargs)

        _STAND_INS[id(original)] = original, stand_in
        return function

    return register


def _names_in(namespace: Mapping[str, Any]) -> list[tuple[Mapping[str, Any], str]]:
    return [(namespace, name) for name, value in list(namespace.items()) if id(value) in _STAND_INS]


@functools.cache
def _names_in_jax() -> list[tuple[Mapping[str, Any], str]]:
    """The public ones, and those by which JAX's own functions call one another."""
    homes = [inspect.unwrap(original).__globals__ for original, _ in _STAND_INS.values()]
    spaces = {id(own): own for own in (*homes, *map(vars, (jnp, jnp.linalg, jax.lax, jax.random, jnp.ufunc)))}
    return [found for namespace in spaces.values() for found in _names_in(namespace)]


def _in_place_of(f: Any) -> Any:
    if type(f) is functools.partial and id(f.func) in _STAND_INS:
        return functools.partial(_in_place_of(f.func), *f.args, **f.keywords)
    return _STAND_INS.get(id(f), (f, f))[1]


@contextlib.contextmanager
def standing_in(f: Callable[..., Any], most: int | None) -> Iterator[Callable[..., Any]]:
    """Put the stand-ins in place until the last such block, in any thread, has ended. It gives `f`, or its stand-in."""
    global _traces
    own = getattr(inspect.unwrap(getattr(f, "func", f)), "__globals__", {})
    is_ours = own is globals() or str(own.get("__name__")).startswith("jragged.")
    with _lock:
        _traces += 1
        for namespace, name in (*_names_in_jax(), *_names_in({} if is_ours else own)):
            if id(original := namespace[name]) in _STAND_INS:
                put = namespace.__setitem__ if isinstance(namespace, dict) else functools.partial(setattr, jnp.ufunc)
                _replaced.append(functools.partial(put, name, original))
                put(name, _in_place_of(original))
    token = max_length.set(most)
    try:
        yield _in_place_of(f)
    finally:
        max_length.reset(token)
        with _lock:
            _traces -= 1
            while _replaced and not _traces:
                _replaced.pop()()
