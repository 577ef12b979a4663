"""The one place where jragged changes another module, and the fence around it.

`jnp.unique`, `jnp.interp` and a few others need the length as a Python int, or the values themselves, and fail before
they make any equation. So no tracer or rule can help them. If a trace of `f` fails in one of them, `f` is traced again
with an `Override` under each of their names in JAX's own modules. Nothing else is ever written.

Other threads see the overrides during that time, but for them an override only passes the call on, has the attributes
of its function, and pickles as that function. The same holds for a reference that someone has kept.
"""

from __future__ import annotations

import contextlib
import contextvars
import functools
import inspect
import pkgutil
import threading
import traceback
import types
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jragged._vmap.tracing.lengths import has_length


class _Use(NamedTuple):
    """A trace that wants the overrides."""

    max_length: int | None


_use: contextvars.ContextVar[_Use | None] = contextvars.ContextVar("use", default=None)


class NeedsOverrides(BaseException):
    """Asks for the search to begin again, with the overrides in place."""


class Override:
    """Passes for `original`. In a trace that wants it, `function` gets the calls where `applies` to some argument."""

    def __init__(self, original: Any, function: Callable[..., Any], applies: Callable[[Any], bool]) -> None:
        functools.update_wrapper(self, original, updated=())
        self._original = original
        self._function = function
        self._applies = applies

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if _use.get() is not None and any(map(self._applies, jax.tree.leaves((args, kwargs)))):
            with jax.numpy_rank_promotion("allow"):
                if (found := self._function(*args, **kwargs)) is not NotImplemented:
                    return found
        return self._original(*args, **kwargs)

    def __get__(self, instance: Any, owner: Any = None) -> Any:
        return self if instance is None else types.MethodType(self, instance)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._original, name)

    def __eq__(self, other: object) -> bool:
        return other is self or other is self._original

    def __hash__(self) -> int:
        return hash(self._original)

    def __reduce__(self) -> tuple[Any, ...]:
        return pkgutil.resolve_name, (f"{self._original.__module__}:{self._original.__qualname__}",)


_OVERRIDES: dict[int, Override] = {}
"""By the id of the original."""

_NAMES: dict[types.CodeType, str] = {}
"""The name of the original, for the code in which it fails."""

_lock = threading.RLock()
_users: set[object] = set()


def overrides(
    original: Any, applies: Callable[[Any], bool] = has_length, *, fails_in: Sequence[Any] | None = None
) -> Callable[[Any], Any]:
    """Register an override, which may return NotImplemented. It is wanted if a trace fails in one of `fails_in`."""

    def register(function: Callable[..., Any]) -> Callable[..., Any]:
        _OVERRIDES[id(original)] = Override(original, function, applies)
        for own in [original] if fails_in is None else fails_in:
            _NAMES[inspect.unwrap(own).__code__] = original.__name__
        return function

    return register


def _codes(error: BaseException) -> list[types.CodeType]:
    return [frame.f_code for frame, _ in traceback.walk_tb(error.__traceback__)]


def failed_in(error: BaseException | None) -> str | None:
    """The name of the function with an override in which `error`, or one that led to it, was raised."""
    while error is not None:
        if name := next(filter(None, map(_NAMES.get, _codes(error))), None):
            return name
        error = error.__context__
    return None


def was_overridden(error: BaseException) -> bool:
    """Whether the call that raised `error` went through an override."""
    return Override.__call__.__code__ in _codes(error)


def has_override(name: str) -> bool:
    """Whether the function of this name has one."""
    return name in _NAMES.values()


def max_length() -> int | None:
    """That of the call whose trace is running."""
    use = _use.get()
    return None if use is None else use.max_length


def in_place_of(f: Any) -> Any:
    """The override of `f`, in a trace that wants it, or else `f`."""
    if _use.get() is None:
        return f
    if type(f) is functools.partial and id(f.func) in _OVERRIDES:
        return functools.partial(_OVERRIDES[id(f.func)], *f.args, **f.keywords)
    return _OVERRIDES.get(id(f), f)


@functools.cache
def _places() -> list[tuple[Any, str, Override]]:
    """The public names of the originals, and those by which JAX's own functions call them."""
    homes = [pkgutil.resolve_name(inspect.unwrap(own).__globals__["__name__"]) for own in _OVERRIDES.values()]
    owners = dict.fromkeys([*homes, jnp, jnp.linalg, jax.lax, jax.random, jnp.ufunc])
    found = [(owner, name, id(value)) for owner in owners for name, value in vars(owner).items()]
    return [(owner, name, _OVERRIDES[key]) for owner, name, key in found if key in _OVERRIDES]


def _settle() -> None:
    """Put the overrides in place if any trace wants them, and otherwise the originals. It may be repeated."""
    with _lock:
        for owner, name, override in _places():
            if override == vars(owner)[name]:  # Someone else's replacement is left alone.
                setattr(owner, name, override if _users else override._original)


@contextlib.contextmanager
def in_place(is_wanted: bool, most: int | None = None) -> Iterator[None]:
    """If `is_wanted`, put the overrides in place until the last such block, in any thread, has ended."""
    user = object()
    token = _use.set(_Use(most) if is_wanted else None)
    try:
        if is_wanted:
            _users.add(user)
            _settle()
        yield
    finally:
        _users.discard(user)
        _use.reset(token)
        if is_wanted:
            try:
                _settle()
            except BaseException:  # An interrupt has landed in the loop.
                _settle()
                raise
