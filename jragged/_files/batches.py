"""`batches`: one pass over the rows, in batches of one shape."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterator, Mapping
from typing import Any, Literal, NamedTuple, TypeAlias

import jax
import numpy as np
from jax.sharding import NamedSharding
from jax.typing import DTypeLike

from jragged import _sharding
from jragged._array import Capacity
from jragged._array.structure import map_fields
from jragged._core import dtypes, placement
from jragged._core.placement import Device
from jragged._files import memmap, packing, shuffle
from jragged._files.packing import Packing
from jragged._files.windows import Windows
from jragged._ops import host

_OP = "batches"

Batch: TypeAlias = tuple[Any, jax.Array]
"""Rows, and which of them are real."""

Parts: TypeAlias = list[np.ndarray]
"""The numbers of the real rows in each part of a batch."""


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


class _Request(NamedTuple):
    """The caller's options, checked."""

    batch_size: int | None
    key: jax.Array | None
    capacity: Capacity | Mapping[str, Capacity]
    device: Any
    copies: bool
    start: int
    floats: np.dtype | None

    @property
    def is_stack(self) -> bool:
        """Whether a batch is a sharded stack, with a part for each member."""
        return isinstance(self.device, NamedSharding) and any(tuple(self.device.spec))

    @property
    def part_count(self) -> int:
        """The number of parts in a batch."""
        return _sharding.shard_count(_OP, self.device) if self.is_stack else 1

    def plan(self, tree: Any, longest: list[int], nrows: int | None = None) -> Packing:
        """The packing of a host tree. Without a `batch_size` a part has `nrows` rows, or as many as suit `tree`."""
        if self.batch_size is not None:
            nrows = -(-self.batch_size // self.part_count)
        return packing.plan(tree, longest, nrows, self.capacity, copies=self.copies)

    def quotas(self, plan: Packing) -> list[int]:
        """The most real rows in each part of a batch."""
        count = self.part_count
        batch_size = self.batch_size or count * plan.nrows
        return [batch_size // count + (i < batch_size % count) for i in range(count)]

    def place(self, plan: Packing, parts: Parts) -> Batch:
        """Read a batch, and put it on its device."""
        if not self.is_stack:
            return host.put(_OP, plan.read(parts[0]), self.device, self.floats)
        local = _sharding.local_members(_OP, self.device)
        members = {i: host.narrowed(_OP, plan.read(parts[i]), self.floats) for i in local}
        return _sharding.assemble(_OP, members, self.device)


def _one_ahead(batches: Iterator[Batch]) -> Iterator[Batch]:
    """Transfers and steps are asynchronous, so the next batch travels while the caller's step runs on this one."""
    for batch, _ in itertools.pairwise(itertools.chain(batches, [None])):
        assert batch is not None
        yield batch


class Batches:
    """What `batches` returns: an iterable with a `len`, which gives the same batches on every pass."""

    def __init__(self, data: Any, request: _Request) -> None:
        self._files = [part for part in host.fields(data) if isinstance(part, memmap.MappedFile)]
        asked = [request.floats, *map(memmap.floats_of, self._files)]
        self._request = request._replace(floats=next((dtype for dtype in asked if dtype is not None), None))
        self._packing = request.plan(*_source(data))
        self._quotas = request.quotas(self._packing)
        self._order = shuffle.order(_OP, request.key, self._packing.count)

    def _require_whole_files(self) -> None:
        """A file can be truncated at any time, so each step looks before it reads."""
        for file in self._files:
            memmap.require_whole(file)

    def _placed(self) -> Iterator[Batch]:
        self._require_whole_files()
        for parts in self._packing.parts(self._order, self._quotas, self._request.start):
            yield self._request.place(self._packing, parts)
            self._require_whole_files()

    @functools.cached_property
    def _length(self) -> int:
        self._require_whole_files()
        return max(self._packing.batch_count(self._order, self._quotas) - self._request.start, 0)

    def __len__(self) -> int:
        return self._length

    def __iter__(self) -> Iterator[Batch]:
        return _one_ahead(self._placed())

    def __repr__(self) -> str:
        plan = self._packing
        return f"<jragged.batches of {plan.count} rows, batch_size={sum(self._quotas)}, capacities={plan.capacities}>"


def _parts_of_pieces(source: Iterator[Any], request: _Request, window: int) -> Iterator[tuple[Packing, Parts]]:
    """The rows of each batch. Every window is packed like a data set of its own, in the shapes of the first."""
    windows = Windows(source, request.floats)
    carried: list[Any] = []
    nrows = None
    number = 0
    while windows.has_rows():
        tree = host.join([*carried, *windows.take(window)])
        packing.require_capacities(tree, request.capacity)
        plan = request.plan(tree, list(host.longest(tree)), nrows)
        nrows = plan.nrows
        order = shuffle.order(_OP, request.key, plan.count, number)
        number += 1
        *full, last = plan.parts(order, request.quotas(plan))
        yield from ((plan, parts) for parts in full)
        if windows.has_rows():
            # The last batch may have room left, so its rows join the next window.
            rows = np.concatenate(last)
            carried = [host.take_ranges(_OP, tree, rows, rows + 1)]
        else:
            yield plan, last


class BatchesOfPieces:
    """What `batches` returns for an iterator: an iterable that can be passed over once, and has no `len`."""

    def __init__(self, source: Iterator[Any], request: _Request, window: int) -> None:
        found = _parts_of_pieces(source, request, window)
        # The first window is read now, so that a mistake in the call is not left for the first batch to show.
        first = list(itertools.islice(found, 1))
        found = itertools.islice(itertools.chain(iter(first), found), request.start, None)
        self._batches = _one_ahead(itertools.starmap(request.place, found))
        self._is_spent = False

    def __iter__(self) -> Iterator[Batch]:
        if self._is_spent:
            raise ValueError(
                f"jragged.{_OP}: the pieces have been read. For another pass, call it with a new iterator."
            )
        return self

    def __next__(self) -> Batch:
        try:
            return next(self._batches)
        except Exception:
            self._is_spent = True
            raise

    def __repr__(self) -> str:
        return "<jragged.batches of an iterator>"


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
    window: int = 10_000,
    dtype: DTypeLike | None = None,
) -> Any:
    """Every row exactly once, in pairs `(batch, is_real_row)` of one shape, so that a jitted step compiles once.

    A batch takes the next rows until it has `batch_size` or its slots are full. The rest are filler rows, on which
    `is_real_row` is False. The result has a `len`, which can differ a little from key to key. Shapes never do.

    Args:
        data: A `Ragged`, an array or an opened file, or a pytree of these with equally many rows. Or an iterator
            of pieces of a data set, in any form that `asarray` or `from_arrow` takes. That needs `capacity`, and the
            result has no `len`.
        batch_size: The number of rows in a batch. Leave it out to fill each batch to `capacity`, a budget of items.
        key: Shuffles the rows. None keeps their order. Pass a new key for each epoch.
        capacity: The slots in a batch, or in each of its shards: an int, a tuple for nested axes, or a dict of these
            by column. By default a little over what `batch_size` rows take on average, and enough for the longest.
        device: Where batches are put, one ahead of their use. A `NamedSharding` that splits the first axis gives
            stacks as `shard` does, of which each process reads only its own members.
        filler: `"copy"`, the default with a `batch_size`, repeats a short, non-empty row, so that a masked loss has
            finite gradients. `"empty"`, the default without one, gives rows that take no slots, and zeros in dense
            columns.
        start: How many batches to skip, to resume a run. Only the offsets of their rows are read. An iterator's
            pieces are read all the same.
        window: For an iterator, how many rows are held and shuffled together.
        dtype: The dtype for all columns of floats, whatever they lose by it. Others keep theirs.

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
    request = _Request(
        batch_size=batch_size,
        key=key,
        capacity=capacity,
        device=device,
        copies=copies,
        start=dtypes.static_int(_OP, "start", start),
        floats=dtypes.optional(dtype),
    )
    if not isinstance(data, Iterator):
        return Batches(data, request)
    return BatchesOfPieces(data, request, dtypes.static_int(_OP, "window", window, 1))
