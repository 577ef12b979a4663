"""For `asarray`: recognises other libraries' ragged arrays without importing those libraries."""

from __future__ import annotations

from typing import Any

import numpy as np

from jragged._array import Ragged, wrap
from jragged._core.optional import is_instance
from jragged._core.placement import Device
from jragged._interop import arrow, awkward, hugging_face, torch, transfer
from jragged._interop.columns import is_pandas
from jragged._ops.building import buffers
from jragged._ops.building.from_values import from_offsets


def _from_sparse(op: str, matrix: Any, dtype: Any, copy: bool | None, device: Device | None) -> Ragged:
    if matrix.ndim != 2:
        raise ValueError(f"jragged.{op}: a sparse array needs two axes, but has shape {matrix.shape}.")
    if copy is False and matrix.format != "csr":
        raise buffers.cannot_share(op, f"the {matrix.format} format does not keep rows together")
    matrix = matrix.tocsr()
    x = transfer.place(op, wrap(matrix.data[: matrix.nnz], matrix.indptr), dtype, copy, device)
    indices = buffers.import_array(op, matrix.indices[: matrix.nnz], np.int32, True, device)
    return wrap({"data": x.values, "indices": indices}, x.offsets)


def _from_jax_sparse(op: str, matrix: Any, dtype: Any, copy: bool | None, device: Device | None) -> Ragged:
    """A `BCSR` or `CSR` has a `Ragged`'s own layout, so it may be traced. Its padding becomes spare slots."""
    if matrix.indptr.ndim != 1:
        raise ValueError(
            f"jragged.{op}: a BCSR with batch axes, here of shape {matrix.shape}, is no single matrix. Use "
            "jax.vmap(jragged.asarray), which gives a stack."
        )
    data = buffers.import_array(op, matrix.data, dtype, copy, device)
    indices = buffers.import_array(op, matrix.indices, np.int32, None, device)
    return from_offsets({"data": data, "indices": indices}, matrix.indptr, device=device)


def read(op: str, obj: Any, dtype: Any, copy: bool | None, rank: int | None, device: Device | None) -> Ragged | None:
    """`obj` as a `Ragged`, or None if it is not one of the arrays known here."""
    if is_instance(obj, "scipy.sparse", "sparray", "spmatrix"):
        return _from_sparse(op, obj, dtype, copy, device)
    if is_instance(obj, "jax.experimental.sparse", "BCSR", "CSR"):
        return _from_jax_sparse(op, obj, dtype, copy, device)
    if is_instance(obj, "jax.experimental.sparse", "JAXSparse"):
        raise TypeError(f"jragged.{op}: a {type(obj).__name__} does not keep rows together. Convert it to a BCSR.")
    if is_instance(obj, "torch", "Tensor") and obj.is_nested:
        tree = torch.read(op, obj, copy, rank)
    elif is_instance(obj, "awkward", "Array"):
        tree = awkward.read(op, obj, copy)
    elif is_pandas(obj) and isinstance(obj.dtype, np.dtype):
        # Python objects are read as lists are. On the way through Arrow, NaN would become null.
        return None
    elif arrow.is_arrow(obj) or is_instance(obj, "datasets", "Dataset") or hugging_face.is_stored_column(obj):
        tree = arrow.read(op, obj, copy)
    else:
        return None
    if isinstance(tree, dict):
        raise TypeError(
            f"jragged.{op}: found the columns {list(tree)[:8]}, not rows. Choose one, or read a table with "
            "jragged.from_arrow."
        )
    if not isinstance(tree, Ragged):
        raise ValueError(
            f"jragged.{op}: found numbers, where rows should be. To cut them up, use jragged.from_lengths."
        )
    return transfer.place(op, tree, dtype, copy, device)
