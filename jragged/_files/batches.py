"""`batches`: one pass over the rows, in batches of one shape."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterator, Mapping
from typing import Any, Literal

import jax
import numpy as np
from jax.sharding import NamedSharding

from jragged import _sharding
from jragged._array import Capacity
from jragged._array.structure import map_fields
from jragged._core import dtypes, placement
from jragged._core.placement import Device
from jragged._files import memmap, packing, shuffle
from jragged._ops import host

_OP = "batches"


def _source(data: Any) -> tuple[Any, list[int]]:
    """`data` as a host tree, and the longest row on each of its ragged axes."""
    longest: list[int] = []

    def one(part: Any) -> Any:
        if isinstance(part, memmap.MappedFile):
            tree, known = memmap.contents(part)
        else:
            tree = host.fetch(_OP, part, keys=True)
            host.require_plain(_OP, tree)
            known = list(host.longest(tree))
        longest.extend(known)
        return tree

    return map_fields(one, data), longest


class Batches:
    """What `batches` returns: an iterable with a `len`, which gives the same batches on every pass."""

    def __init__(
        self, data: Any, batch_size: int | None, key: Any, capacity: Any, device: Any, copies: bool, start: int
    ) -> None:
        self._start = start
        self._device = device
        self._files = [part for part in host.fields(data) if isinstance(part, memmap.MappedFile)]
        self._is_stack = isinstance(device, NamedSharding) and any(tuple(device.spec))
        shards = _sharding.shard_count(_OP, device) if self._is_stack else 1
        nrows = None if batch_size is None else -(-batch_size // shards)
        self._packing = packing.plan(*_source(data), nrows, capacity, copies=copies)
        batch_size = batch_size or shards * self._packing.nrows
        self._quotas = [batch_size // shards + (i < batch_size % shards) for i in range(shards)]
        self._order = shuffle.order(_OP, key, self._packing.count)

    def _parts(self) -> Iterator[list[np.ndarray]]:
        """The rows of each batch. A file can be truncated at any time, so each step looks before it reads."""
        parts = self._packing.parts(self._order, self._quotas, self._start)
        while True:
            for file in self._files:
                memmap.require_whole(file)
            if (rows := next(parts, None)) is None:
                return
            yield rows

    @functools.cached_property
    def _length(self) -> int:
        for file in self._files:
            memmap.require_whole(file)
        return max(self._packing.batch_count(self._order, self._quotas) - self._start, 0)

    def __len__(self) -> int:
        return self._length

    def __iter__(self) -> Iterator[tuple[Any, jax.Array]]:
        placed = map(self._place, self._parts())
        # Transfers and steps are asynchronous, so the next batch travels while the caller's step runs on this one.
        for batch, _ in itertools.pairwise(itertools.chain(placed, [None])):
            assert batch is not None
            yield batch

    def _place(self, parts: list[np.ndarray]) -> Any:
        if not self._is_stack:
            return host.put(_OP, self._packing.read(parts[0]), self._device)
        members = {i: self._packing.read(parts[i]) for i in _sharding.local_members(_OP, self._device)}
        return _sharding.assemble(_OP, members, self._device)

    def __repr__(self) -> str:
        plan = self._packing
        return f"<jragged.batches of {plan.count} rows, batch_size={sum(self._quotas)}, capacities={plan.capacities}>"


def batches(
    data: Any,
    /,
    batch_size: int | None = None,
    *,
    key: jax.Array | None = None,
    capacity: Capacity | Mapping[str, Capacity] = None,
    device: Device | None = None,
    filler: Literal["copy", "empty"] | None = None,
    start: int = 0,
) -> Batches:
    """Every row exactly once, in pairs `(batch, is_real_row)` of one shape, so that a jitted step compiles once.

    A batch takes the next rows until it has `batch_size` or its slots are full. The rest are filler rows, on which
    `is_real_row` is False. The result has a `len`, which can differ a little from key to key. Shapes never do.

    Args:
        data: A `Ragged`, an array or an opened file, or a pytree of these with equally many rows.
        batch_size: The number of rows in a batch. Leave it out to fill each batch to `capacity`, a budget of items.
        key: Shuffles the rows. None keeps their order. Pass a new key for each epoch.
        capacity: The slots in a batch, or in each of its shards: an int, a tuple for nested axes, or a dict of these
            by column. By default a little over what `batch_size` rows take on average, and enough for the longest.
        device: Where batches are put, one ahead of their use. A `NamedSharding` that splits the first axis gives
            stacks as `shard` does, of which each process reads only its own members.
        filler: `"copy"`, the default with a `batch_size`, repeats a short, non-empty row, so that a masked loss has
            finite gradients. `"empty"`, the default without one, gives rows that take no slots, and zeros in dense
            columns.
        start: How many batches to skip, to resume a run. Only the offsets of their rows are read.

    Examples:
        >>> x = jrg.asarray([[1, 2], [3], [4, 5, 6]])
        >>> for batch, is_real_row in jrg.batches(x, 2, capacity=4):
        ...     print(batch.tolist(), is_real_row.tolist())
        [[1, 2], [3]] [True, True]
        [[4, 5, 6], [3]] [True, False]
        >>> [batch.tolist() for batch, _ in jrg.batches(x, capacity=4)]
        [[[1, 2], [3], []], [[4, 5, 6], [], []]]
    """
    if device is not None:
        placement.require_device(_OP, device)
    if filler not in (None, "copy", "empty"):
        raise ValueError(f"jragged.{_OP}: filler must be 'copy' or 'empty', but is {filler!r}.")
    if batch_size is not None:
        batch_size = dtypes.static_int(_OP, "batch_size", batch_size, 1)
    copies = batch_size is not None if filler is None else filler == "copy"
    return Batches(data, batch_size, key, capacity, device, copies, dtypes.static_int(_OP, "start", start))
