"""`open_writer`: a file that is written piece by piece.

In the file each tensor's bytes lie together, after a header that tells their sizes, and neither is known until the end.
So each tensor grows in a file of its own, and those are joined when the writer closes. The largest tensor of the first
piece grows in the draft itself, after room for the longest possible header. Most data is thus written only once.
"""

from __future__ import annotations

import contextlib
import copy
import os
import shutil
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from jragged._files import format, pieces
from jragged._files.format import Node
from jragged._files.replacing import replacing
from jragged._files.whole import Path
from jragged._ops import host

_OP = "open_writer"
_LARGEST = 2**63
_ALIGNMENT = 64
_COPIED_AT_ONCE = 2**20


class _Spool(NamedTuple):
    """What has been written of one tensor.

    Attributes:
        path: The file that it grows in.
        start: Where it starts there.
        size: Its number of bytes.
        length: The size of its first axis.
        hasher: The running checksum of those bytes.
    """

    path: str
    start: int
    size: int
    length: int
    hasher: Any

    def extended(self, tensor: np.ndarray) -> _Spool:
        """Write `tensor` at the end. If that fails, `self` still describes what was written before."""
        data = format.as_bytes(tensor)
        # The file is opened for each piece, since a table may have more columns than a process may have open files.
        with open(os.open(self.path, os.O_WRONLY | os.O_CREAT | getattr(os, "O_BINARY", 0), 0o600), "wb") as file:
            file.seek(self.start + self.size)
            file.write(data.data)
            if self.start and hasattr(os, "posix_fadvise"):
                # This starts the draft's way to the disk, so that the sync at the end finds little left to do.
                os.posix_fadvise(file.fileno(), self.start + self.size, len(data), os.POSIX_FADV_DONTNEED)
        hasher = self.hasher.copy()
        hasher.update(data)
        return self._replace(size=self.size + len(data), length=self.length + len(tensor), hasher=hasher)


class _Written(NamedTuple):
    """All that the pieces so far have made.

    Attributes:
        like: Their columns, with no rows.
        manifest: The manifest's tree for those columns.
        spools: The tensors, by name. The first grows in the draft.
        longest: The longest row on each ragged axis.
        totals: The number of items on each ragged axis.
    """

    like: Any
    manifest: Node
    spools: dict[str, _Spool]
    longest: list[int]
    totals: list[int]


def _header(manifest: Node, spools: dict[str, _Spool], longest: list[int]) -> bytes:
    manifest = copy.deepcopy(manifest)
    for array in format.nodes(manifest, "array"):
        spool = spools[array["name"]]
        array["shape"][0] = spool.length
        array["xxh3"] = spool.hasher.hexdigest()
    for rows, length in zip(format.nodes(manifest, "ragged"), longest, strict=True):
        rows["longest"] = length
    extents = {}
    end = 0
    for name, spool in spools.items():
        extents[name] = end, end + spool.size
        end += spool.size
    return format.header(_OP, manifest, extents)


def _begin(draft: str, piece: Any) -> _Written:
    """A file with the columns of `piece`, and no rows."""
    tensors, manifest = format.describe(_OP, piece)
    largest = max(tensors, key=lambda name: tensors[name].nbytes)
    # Wider elements come first, as safetensors has them, so that the narrow ones do not spoil their alignment.
    names = sorted(tensors, key=lambda name: (name != largest, -tensors[name].itemsize))
    spools = {name: _Spool(f"{draft}.{i}", 0, 0, 0, format.hasher(_OP)) for i, name in enumerate(names)}
    axes = list(format.nodes(manifest, "ragged"))
    fullest = {name: spool._replace(size=_LARGEST, length=_LARGEST) for name, spool in spools.items()}
    room = 8 + len(_header(manifest, fullest, [_LARGEST] * len(axes)))
    spools[largest] = spools[largest]._replace(path=draft, start=room + -room % _ALIGNMENT)
    for rows in axes:
        name = rows["offsets"]["name"]
        spools[name] = spools[name].extended(np.zeros(1, np.int64))
    return _Written(pieces.empty_like(piece), manifest, spools, [0] * len(axes), [0] * len(axes))


def _extended(written: _Written, piece: Any) -> _Written:
    tensors, manifest = format.describe(_OP, piece)
    longest = []
    totals = []
    for rows, length, total in zip(format.nodes(manifest, "ragged"), written.longest, written.totals, strict=True):
        offsets = tensors[rows["offsets"]["name"]]
        tensors[rows["offsets"]["name"]] = offsets[1:] + total
        longest.append(max(length, rows["longest"]))
        totals.append(total + int(offsets[-1]))
    spools = {name: spool.extended(tensors[name]) for name, spool in written.spools.items()}
    return written._replace(spools=spools, longest=longest, totals=totals)


def _finish(written: _Written) -> None:
    """Join the tensors in the draft, and write its header."""
    for spool in written.spools.values():
        os.truncate(spool.path, spool.start + spool.size)  # A piece whose write failed may have left more.
    first, *others = written.spools.values()
    room = first.start - 8
    with open(first.path, "r+b") as draft:
        draft.write(room.to_bytes(8, "little"))
        draft.write(_header(written.manifest, written.spools, written.longest).ljust(room))
        draft.seek(0, os.SEEK_END)
        for spool in others:
            with open(spool.path, "rb") as source:
                shutil.copyfileobj(source, draft, _COPIED_AT_ONCE)
            os.remove(spool.path)


@contextlib.contextmanager
def _explaining(path: str, outcome: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        message = f"jragged.{_OP}: {outcome}, because the write failed: {error.strerror}"
        raise OSError(error.errno, message, path) from None


class Writer:
    """What `open_writer` gives."""

    def __init__(self, path: str, draft: str) -> None:
        self._path = path
        self._draft = draft
        self._written: _Written | None = None
        self._is_open = True

    def append(self, tree: Any, /) -> None:
        """Add the rows of `tree` to the file. If this raises, none of them is added, and the writer can go on."""
        if not self._is_open:
            raise ValueError(f"jragged.{_OP}: the writer of {self._path!r} is closed. Append inside its with block.")
        format.require_storable(_OP, tree)
        piece = host.fetch(_OP, tree)
        host.row_count(_OP, piece)
        piece = host.trimmed(piece)
        with _explaining(self._path, "this piece was not added"):
            if self._written is None:
                self._written = _extended(_begin(self._draft, piece), piece)
            else:
                self._written = _extended(self._written, pieces.conformed(_OP, piece, self._written.like))

    def __repr__(self) -> str:
        return f"<jragged.open_writer({self._path!r})>"


@contextlib.contextmanager
def open_writer(path: Path, /) -> Iterator[Writer]:
    """Write a file piece by piece: `with open_writer(path) as file: file.append(tree)`.

    A piece is a `Ragged`, an array, or nested dicts of them with equally many rows. All pieces have the columns, dtypes
    and item axes of the first. Memory does not grow with the file, which may hold more than 2³¹ items. The file appears
    whole when the block ends without an error. Otherwise an old file of that name stays as it was.

    Args:
        path: The file's name, by custom ending in `.safetensors`.

    Examples:
        >>> with jrg.open_writer("train.safetensors") as file:
        ...     file.append({"tokens": jrg.asarray([[5, 6], [7]])})
        ...     file.append({"tokens": jrg.asarray([[8]])})
        >>> jrg.load("train.safetensors")["tokens"].tolist()
        [[5, 6], [7], [8]]
    """
    format.hasher(_OP)  # A package that is missing is named before any work is done.
    name = os.fspath(path)
    with replacing(_OP, os.path.realpath(name)) as draft:
        writer = Writer(name, draft)
        try:
            yield writer
        finally:
            writer._is_open = False
        if writer._written is None:
            raise ValueError(
                f"jragged.{_OP}: nothing was appended to {name!r}, so its columns are unknown and no file was written. "
                "Append a piece, even one with no rows."
            )
        with _explaining(name, "nothing was changed"):
            _finish(writer._written)
