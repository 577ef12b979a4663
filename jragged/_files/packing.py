"""Decides the capacities of batches, and which rows go in each."""

from __future__ import annotations

import dataclasses
import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import jax
import numpy as np

from jragged._core import dtypes
from jragged._files.shuffle import Order
from jragged._ragged import capacity as capacities, host, is_ragged

_OP = "batches"
_RUN = 64  # The sample is this many runs of this many rows: few pages of a file, spread over all of it.
_STRETCH = 2048


def _sample(count: int) -> np.ndarray:
    if count <= _RUN * _RUN:
        return np.arange(count)
    return (np.arange(_RUN)[:, None] * (count - _RUN) // (_RUN - 1) + np.arange(_RUN)).ravel()


def _filler(tree: Any, count: int, longest: np.ndarray) -> int:
    """A short row that is empty on as few ragged axes as can be."""
    rest = (np.arange(start, min(start + 2**16, count)) for start in range(0, count, 2**16))
    best = (math.inf, 0)
    for rows in itertools.chain([_sample(count)], rest):
        sizes = host.sizes(_OP, tree, rows)[:, longest > 0]
        # An empty axis costs more than any lengths do.
        cost = (sizes == 0).sum(1) + (sizes / longest[longest > 0]).sum(1) / (len(longest) + 1)
        best = min(best, (cost.min(), int(rows[cost.argmin()])))
        if best[0] < 1:
            break
    return best[1]


def _given(tree: Any, capacity: Any) -> list[int | None]:
    """The caller's capacity for each ragged axis."""
    if isinstance(capacity, Mapping):
        columns = list(tree) if isinstance(tree, dict) else []
        if unknown := [name for name in capacity if name not in columns]:
            raise ValueError(f"jragged.{_OP}: capacity names {unknown}, but the columns are {columns}.")
        named = jax.tree.leaves_with_path(tree, is_leaf=lambda part: part is not tree)
        return [size for path, part in named for size in _given(part, capacity.get(path[0].key) if path else None)]
    parsed, depths = capacities.parse(_OP, capacity), [depth for _, depth in host.ragged_axes(tree)]
    sizes = parsed if isinstance(parsed, tuple) else () if parsed is None else (parsed,)
    if len(sizes) > max(depths, default=-1) + 1:
        raise ValueError(f"jragged.{_OP}: capacity={capacity} has more entries than there are ragged axes.")
    return [sizes[depth] if depth < len(sizes) else None for depth in depths]


def _totals(tree: Any, count: int) -> Iterator[int]:
    for field in filter(is_ragged, host.fields(tree)):
        yield int(field.offsets[count])
        yield from _totals(field.values, int(field.offsets[count]))


def _names(tree: Any) -> list[str]:
    named = jax.tree.leaves_with_path(tree, is_leaf=is_ragged)
    return [f"data{jax.tree_util.keystr(path)}" for path, field in named for _ in host.ragged_axes(field)]


@dataclasses.dataclass(frozen=True)
class Packing:
    """Packs `count` rows into parts of `nrows` rows: a whole batch, or one shard of it.

    Attributes:
        filler: The row that fills a part up.
        capacities: A part's slots on each ragged axis.
    """

    tree: Any
    count: int
    nrows: int
    filler: int
    capacities: list[int]

    def parts(self, order: Order, quotas: Sequence[int]) -> Iterator[list[np.ndarray]]:
        """For each batch, each part's real rows: the next in `order`, as many as its quota and its slots allow."""
        if not self.count:
            return
        filler = host.sizes(_OP, self.tree, np.array([self.filler]))
        room = np.array(self.capacities, np.int64) - self.nrows * filler[0]
        rows, extra, seen = np.zeros(0, np.int64), filler[:0], 0
        while len(rows) or seen < self.count:
            if len(rows) < sum(quotas) and seen < self.count:
                # Stretches begin short, so that the first batches touch few pages of a file.
                fresh = order(seen, min(seen + max(min(seen, _STRETCH), sum(quotas)), self.count))
                extra = np.concatenate([extra, host.sizes(_OP, self.tree, fresh) - filler])
                rows, seen = np.concatenate([rows, fresh]), seen + len(fresh)
            batch = []
            for quota in quotas:
                # Each real row takes the place of a filler, so an empty one can make room.
                fits = np.flatnonzero((extra[:quota].cumsum(0) <= room).all(1))
                if not len(fits) and len(rows) and quota:
                    raise ValueError(f"jragged.{_OP}: the offsets are damaged: row {rows[0]} is longer than recorded.")
                taken = fits[-1] + 1 if len(fits) else 0
                batch.append(rows[:taken])
                rows, extra = rows[taken:], extra[taken:]
            yield batch


def plan(tree: Any, longest: Sequence[int], nrows: int, capacity: Any) -> Packing:
    """The packing of a host tree into parts of `nrows` rows. Of large data it reads only a sample of the offsets."""
    count, given = host.row_count(_OP, tree), _given(tree, capacity)
    if not count:
        return Packing(tree, 0, nrows, 0, [size or 0 for size in given])
    filler = _filler(tree, count, np.array(longest, np.int64))
    short = host.sizes(_OP, tree, np.array([filler]))[0].tolist()
    spread = host.sizes(_OP, tree, _sample(count)).std(0)
    chosen = []
    for axis, (size, total, name) in enumerate(zip(given, _totals(tree, count), _names(tree), strict=True)):
        least = longest[axis] + (nrows - 1) * short[axis]
        if size is None:
            # One deviation above the mean: most batches have all their rows, and few slots are spare.
            usual = math.ceil(total * nrows / count + spread[axis] * math.sqrt(nrows))
            usual = total + (nrows - count) * short[axis] if count <= nrows else min(usual, nrows * longest[axis])
            size = dtypes.static_int(_OP, "the capacity of a batch", max(usual, least))
        elif size < least:
            raise ValueError(
                f"jragged.{_OP}: the longest row of {name} has {longest[axis]} items and needs {least} slots with "
                f"{nrows - 1} filler rows, but capacity is {size}. Pass capacity={least} or more."
            )
        chosen.append(size)
    return Packing(tree, count, nrows, filler, chosen)
