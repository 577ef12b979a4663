"""Reuses the trace of a function for as long as nothing that it can read has changed.

A function is traced again whenever that cannot be shown, so a closure never goes stale.
"""

from __future__ import annotations

import dis
import functools
import sys
import types
import weakref
from collections.abc import Callable, Hashable
from typing import Any, TypeVar

import jax
import numpy as np

from jragged._core.options import use_checks, use_native

T = TypeVar("T")

_PURE_PACKAGES = frozenset({"jax", "jaxlib", "jragged", "math", "functools"})
_PURE_BUILTINS = frozenset("abs all any dict enumerate float int len list max min range slice sum tuple zip".split())  # noqa: SIM905
_SIGNATURES_KEPT = 8

_traces: weakref.WeakKeyDictionary[Any, dict[Hashable, tuple[Any, Any]]] = weakref.WeakKeyDictionary()


class _OpaqueError(Exception):
    """The function can reach something that may change unseen."""


class _Same:
    """Equal to another for as long as both stand for one living object."""

    def __init__(self, value: Any) -> None:
        self._value = weakref.ref(value)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Same) and self._value() is other._value() is not None


@functools.lru_cache(maxsize=1024)
def _global_names(code: types.CodeType) -> tuple[str, ...]:
    names = []
    for instruction in dis.get_instructions(code):
        if instruction.opname in ("IMPORT_NAME", "STORE_GLOBAL", "LOAD_NAME"):
            raise _OpaqueError
        names += [instruction.argval] * (instruction.opname == "LOAD_GLOBAL")
    inner = (name for part in code.co_consts if isinstance(part, types.CodeType) for name in _global_names(part))
    return tuple(dict.fromkeys([*names, *inner]))


def _is_library(value: Any) -> bool:
    """Whether `value` is a pure package or is defined at the top of one; a wrapper made there may hold anything."""
    if isinstance(value, types.ModuleType):
        return value.__name__.partition(".")[0] in _PURE_PACKAGES
    module, name = getattr(value, "__module__", None), getattr(value, "__name__", None)
    if not (isinstance(module, str) and isinstance(name, str)) or module.partition(".")[0] not in _PURE_PACKAGES:
        return False
    return getattr(sys.modules.get(module), name, None) is value


def _state(value: Any, path: tuple[int, ...] = ()) -> Any:
    """What a trace can learn from `value`, in a form to compare."""
    kind = type(value)
    if value is None or kind in (bool, int, float, complex, str) or isinstance(value, (np.number, np.dtype)):
        return kind, repr(value)
    if isinstance(value, jax.Array) and not isinstance(value, jax.core.Tracer):
        return _Same(value)
    if id(value) in path:
        return path.index(id(value))
    path = (*path, id(value))
    if kind in (tuple, list, dict):
        return kind, [_state(part, path) for part in (value.items() if kind is dict else value)]
    if kind is functools.partial:
        return kind, _state((value.func, value.args, value.keywords), path)
    if kind is jax.tree_util.PyTreeDef:
        node = value.node_data()
        if node is not None and node[0] not in (tuple, list, dict, type(None)):
            raise _OpaqueError
        return kind, node and (node[0], _state(node[1], path)), _state(value.children(), path)
    if _is_library(value):
        return id(value)
    if kind is not types.FunctionType:
        raise _OpaqueError
    names = [n for n in _global_names(value.__code__) if n in value.__globals__ or n not in _PURE_BUILTINS]
    try:
        reachable = [value.__globals__[n] for n in names], [cell.cell_contents for cell in value.__closure__ or ()]
    except (KeyError, ValueError):
        raise _OpaqueError from None
    return value.__code__, _state((*reachable, value.__defaults__, value.__kwdefaults__, vars(value)), path)


def reused(f: Callable[..., Any], shared: Any, signature: Hashable, trace: Callable[[], T]) -> T:
    """`trace()`, or what it gave when last called for `f` with this `signature`, if `f` and `shared` are as then."""
    try:
        state = _state((f, shared)), jax.config.values, jax.sharding.get_abstract_mesh(), use_checks(), use_native()
        known = _traces.setdefault(f, {})
    except (_OpaqueError, TypeError):
        return trace()
    last = known.get(signature)
    if last is None or last[0] != state:
        if len(known) >= _SIGNATURES_KEPT:
            known.clear()
        last = known[signature] = state, trace()
    return last[1]
