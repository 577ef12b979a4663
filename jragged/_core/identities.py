"""Notes about arrays, which have no hash and take no attributes."""

from __future__ import annotations

import weakref
from typing import Generic, TypeVar

T = TypeVar("T")


class IdentityMap(Generic[T]):
    """A value for each of some objects, found by identity and dropped when the object dies."""

    def __init__(self) -> None:
        self._entries: dict[int, tuple[weakref.ref[object], T]] = {}

    def get(self, key: object) -> T | None:
        """The value for `key`, or None."""
        entry = self._entries.get(id(key))
        return None if entry is None else entry[1]

    def set(self, key: object, value: T) -> None:
        """Give `key` a value, which must not refer to it."""
        entries = self._entries
        address = id(key)
        entries[address] = weakref.ref(key, lambda _: entries.pop(address, None)), value
