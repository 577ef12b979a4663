"""Lets `flax.serialization` take our pytrees, without importing Flax.

Flax finds a type's state in a registry of its own, and has no protocol that a class could follow. So the types wait
here until the program has imported Flax. Every new `Ragged` looks whether it has.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import jax

from jragged._core import optional

_waiting: list[tuple[type, Callable[[Any], None]]] = []


def _children(node: Any) -> tuple[dict[str, Any], Any]:
    named, structure = jax.tree.flatten_with_path(node, is_leaf=lambda part: part is not node)
    return {path[0].name: child for path, child in named}, structure


def _register(serialization: Any, kind: type, require_valid: Callable[[Any], None]) -> None:
    def to_state(node: Any) -> dict[str, Any]:
        require_valid(node)
        return serialization.to_state_dict(_children(node)[0])

    def from_state(target: Any, state: dict[str, Any]) -> Any:
        children, structure = _children(target)
        return structure.unflatten(serialization.from_state_dict(children, state).values())

    if not serialization.is_serializable(kind):  # The program may have registered a form of its own.
        serialization.register_serialization_state(kind, to_state, from_state)


def catch_up() -> None:
    """Register the types that wait, if Flax has been imported."""
    while _waiting and optional.is_imported("flax.serialization"):
        _register(optional.require("to_state_dict", "flax.serialization"), *_waiting[0])
        del _waiting[:1]


def add(kind: type, require_valid: Callable[[Any], None] = lambda node: None) -> None:
    """Have a pytree class stored as the dict of its children, which must be attributes."""
    _waiting.append((kind, require_valid))
    catch_up()
