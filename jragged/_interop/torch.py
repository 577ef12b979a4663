"""PyTorch's nested tensors."""

from __future__ import annotations

import itertools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jragged._array import Ragged, wrap
from jragged._array.structure import has_ragged, require_ragged
from jragged._core import optional
from jragged._interop import lists, transfer
from jragged._ops import host
from jragged._ops.building import buffers


def _view(op: str, tensor: Any) -> np.ndarray:
    return np.asarray(buffers.as_array(op, tensor.detach().cpu()))


def _jagged(op: str, nested: Any) -> Ragged:
    if isinstance(nested.shape[1], int):
        raise ValueError(
            f"jragged.{op}: the nested tensor has shape {tuple(nested.shape)}, but axis 1 must be the ragged one. "
            "Transpose it back first."
        )
    values, offsets = _view(op, nested.values()), _view(op, nested.offsets())
    starts = offsets[:-1]
    stops = offsets[1:] if nested.lengths() is None else starts + _view(op, nested.lengths())
    if ((starts < 0) | (stops < starts) | (stops > len(values))).any():
        raise ValueError(f"jragged.{op}: the nested tensor's offsets decrease or leave its values. Mend them.")
    if len(starts) and np.array_equal(starts[1:], stops[:-1]):
        return wrap(values[starts[0] : stops[-1]], host.offsets_of(stops - starts))
    return wrap(host.take_ranges(op, values, starts, stops), host.offsets_of(stops - starts))


def _strided(op: str, nested: Any, rank: int | None) -> Ragged:
    rows = nested.unbind()
    shapes = np.array([row.shape for row in rows], np.int64).reshape(len(rows), nested.dim() - 1)
    varying = np.flatnonzero((shapes != shapes[:1]).any(0))
    rank = rank or int(varying.max(initial=0)) + 1
    if shapes.size and rank == 1 and not varying.any() and nested.is_contiguous():
        values = _view(op, nested.values())[: shapes.prod(1).sum()]
        return wrap(values.reshape(shapes[:, 0].sum(), *shapes[0, 1:]), host.offsets_of(shapes[:, 0]))
    return lists.from_sequence([_view(op, row) for row in rows], None, rank)


def read(op: str, nested: Any, copy: bool | None, rank: int | None) -> Ragged:
    """A nested tensor of either layout as a host tree."""
    is_jagged = nested.layout == optional.require(op, "torch").jagged
    x = _jagged(op, nested) if is_jagged else _strided(op, nested, rank)
    if copy is False:
        transfer.require_views(op, x, [_view(op, nested.values())] if nested.is_contiguous() or is_jagged else [])
    return x


def _tensor(op: str, torch: Any, array: np.ndarray) -> Any:
    dtype = getattr(torch, array.dtype.name, None)
    if dtype is None or (jnp.issubdtype(array.dtype, jnp.integer) and array.dtype.kind == "V"):
        raise TypeError(f"jragged.{op}: PyTorch has no {array.dtype}. Convert it first, with x.astype.")
    # Through bytes, since PyTorch does not know NumPy's bfloat16. A copy, since tensors can be written to.
    tensor = torch.empty(array.shape, dtype=dtype)
    if array.size:
        tensor.reshape(-1).view(torch.uint8).numpy()[:] = np.ascontiguousarray(array).reshape(-1).view(np.uint8)
    return tensor


def to_torch(x: Ragged, /, *, layout: Any = None) -> Any:
    """A copy of `x`, which has one ragged axis, as a nested tensor on the CPU. Records give a dict of them.

    Args:
        x: The rows.
        layout: `torch.jagged`, the default, or `torch.strided`.

    Examples:
        >>> jrg.to_torch(jrg.asarray([[1, 2], [], [3]])).offsets()  # doctest: +SKIP
        tensor([0, 2, 2, 3])
    """
    op = "to_torch"
    torch = optional.require(op, "torch")
    if layout not in (None, torch.jagged, torch.strided):
        raise ValueError(f"jragged.{op}: layout must be torch.jagged or torch.strided, but is {layout!r}.")
    x = transfer.columns(op, require_ragged(op, x))
    if has_ragged(x.values):
        raise ValueError(
            f"jragged.{op}: a nested tensor has one ragged axis, but x has more. Join the inner rows with "
            "jragged.flatten(x, axis=2), for records one field at a time."
        )
    # One tensor for all fields: PyTorch tells by its identity that they have the same rows.
    offsets, lengths = torch.from_numpy(x.offsets.astype(np.int64)), np.diff(x.offsets).tolist() or [0]

    def one(array: np.ndarray) -> Any:
        values = _tensor(op, torch, array)
        if layout != torch.strided:
            return torch.nested.nested_tensor_from_jagged(
                values, offsets, min_seqlen=min(lengths), max_seqlen=max(lengths)
            )
        rows = [values[start:stop] for start, stop in itertools.pairwise(offsets.tolist())]
        return torch.nested.as_nested_tensor(rows, dtype=values.dtype, layout=layout)

    with torch.device("cpu"):  # PyTorch puts what it makes for a nested tensor on its default device.
        return jax.tree.map(one, x.values)
