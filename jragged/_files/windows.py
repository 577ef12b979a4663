"""Reads an iterator of pieces as host trees of a fixed number of rows."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

import jax
import numpy as np

from jragged._array import is_ragged
from jragged._asarray import asarray
from jragged._core import optional
from jragged._files import memmap, pieces
from jragged._interop import arrow, awkward
from jragged._ops import host

_OP = "batches"


def _as_host_tree(piece: Any) -> Any:
    """A piece in any form that `asarray` or `from_arrow` takes, or a dict or tuple of such columns."""
    if isinstance(piece, memmap.MappedFile):
        return memmap.contents(piece)[0]
    if isinstance(piece, Mapping):
        return {name: _as_host_tree(column) for name, column in piece.items()}
    if type(piece) is tuple:
        return tuple(map(_as_host_tree, piece))
    if is_ragged(piece) or isinstance(piece, jax.Array) or (isinstance(piece, np.ndarray) and piece.dtype != object):
        tree = piece
    elif optional.is_instance(piece, "awkward", "Array"):
        tree = awkward.read(_OP, piece, None)
    elif isinstance(piece, list) and piece and np.isscalar(piece[0]):
        tree = np.asarray(piece)
    elif arrow.is_arrow(piece) or optional.is_instance(piece, "datasets", "Dataset"):
        tree = arrow.read(_OP, piece, None)
    else:
        with jax.enable_x64(True):  # It is narrowed later, like every other piece.
            tree = asarray(piece)
    return host.fetch(_OP, tree, keys=True)


class Windows:
    """The rows of `source`, whose pieces may have any sizes. It holds one piece at a time.

    They come in the dtypes that JAX stores, or with floats as `floats`.
    """

    def __init__(self, source: Iterator[Any], floats: np.dtype | None) -> None:
        self._floats = floats
        self._source = source
        self._like: Any = None
        self._piece: Any = None
        self._position = 0
        self._count = 0

    def has_rows(self) -> bool:
        """Whether any row is left. It may read further pieces to find out."""
        if self._position < self._count:
            return True
        self._piece = None
        for piece in map(_as_host_tree, self._source):
            self._position = 0
            self._count = host.row_count(_OP, piece)
            if self._count:
                self._piece = piece
                return True
        return False

    def take(self, count: int) -> list[Any]:
        """Copies of the next `count` rows, or of all that are left, as trimmed host trees."""
        parts = []
        while count and self.has_rows():
            stop = min(self._position + count, self._count)
            part = host.narrowed(_OP, host.trimmed(self._piece, self._position, stop), self._floats)
            if self._like is None:
                self._like = pieces.empty_like(part)
            # The source may write its next piece into the memory of this one.
            parts.append(host.join([pieces.conformed(_OP, part, self._like)]))
            count -= stop - self._position
            self._position = stop
        return parts
