"""The `capacity=` of an op on a whole tree of arrays, as a size for each of its ragged axes."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple, TypeAlias

from jragged._array import Capacity, is_ragged
from jragged._array.capacity import parse
from jragged._ops import host

Capacities: TypeAlias = Capacity | Mapping[str, Capacity]


class Limit(NamedTuple):
    """The caller's capacity for one ragged axis, if any, and the number of ragged axes further out."""

    size: int | None
    depth: int


def limits(op: str, tree: Any, capacity: Capacities) -> Iterator[Limit]:
    """One for each of `host.ragged_axes(tree)`."""
    if isinstance(capacity, Mapping):
        if not isinstance(tree, dict) or not set(capacity) <= set(tree):
            found = f"has the keys {list(tree)}" if isinstance(tree, dict) else "is no dict"
            raise ValueError(f"jragged.{op}: capacity has the keys {list(capacity)}, but the data {found}.")
        for name in sorted(tree):
            yield from limits(op, tree[name], capacity.get(name))
        return
    given = parse(op, capacity)
    sizes = given if isinstance(given, tuple) else (given,)
    depths = [depth for _, depth in host.ragged_axes(tree)]
    if any(map(is_ragged, host.fields(tree))) and len(sizes) > max(depths) + 1:
        raise ValueError(f"jragged.{op}: capacity has more entries than there are ragged axes. Drop the last.")
    for depth in depths:
        yield Limit(sizes[depth] if depth < len(sizes) else None, depth)
