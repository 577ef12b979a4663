"""Views other libraries' dense arrays as NumPy or JAX arrays, and refuses those whose meaning a view would lose."""

from __future__ import annotations

from typing import Any

import jax
import numpy as np

from jragged._core.optional import is_instance

_OWN = (np.generic, jax.Array, jax.core.Tracer)


def is_foreign(kind: type) -> bool:
    """Whether `kind` is a type of array that must go through `as_array`. A pytree, such as a `Ragged`, is none."""
    if kind is np.ndarray or not (hasattr(kind, "__array__") or hasattr(kind, "__dlpack__")):
        return False
    return not issubclass(kind, _OWN) and not jax.tree_util.is_tree_node(kind)


def _require_complete(op: str, source: Any) -> None:
    """Refuse missing items, which NumPy would read as NaN or as whatever lies beneath them."""
    if np.ma.isMaskedArray(source) and np.ma.is_masked(source):
        raise TypeError(
            f"jragged.{op}: a masked array's mask would be lost. Replace the masked items with array.filled(value), "
            "or drop them from rows with jragged.from_padded(array.data, mask=~array.mask) or row.compressed()."
        )
    if is_instance(source, "pyarrow", "Array", "ChunkedArray"):
        count, fix = source.null_count, "fill_null(value)"
    elif is_instance(source, "polars", "Series"):
        count, fix = source.null_count(), "fill_null(value)"
    elif is_instance(getattr(source, "dtype", None), "pandas.api.extensions", "ExtensionDtype"):
        count, fix = source.isna().sum(), "fillna(value)"
    else:
        return
    if count:
        raise ValueError(f"jragged.{op}: a {type(source).__name__} has {count} null items. Replace them with .{fix}.")


def _from_arrow(op: str, array: Any) -> np.ndarray:
    name = getattr(array.type, "extension_name", None)
    if name not in (None, "arrow.bool8"):
        raise TypeError(f"jragged.{op}: found the Arrow extension type {name}. Read it with jragged.from_arrow first.")
    return np.asarray(array) if name is None else np.asarray(array.cast(array.type.storage_type)) != 0


def _resolved(op: str, tensor: Any) -> Any:
    """A PyTorch tensor whose memory holds its values: DLPack ignores a pending conjugation or negation."""
    if is_instance(tensor, "torch.masked", "MaskedTensor"):
        raise TypeError(f"jragged.{op}: a masked tensor's mask would be lost. Pass tensor.to_tensor(value).")
    if tensor.is_nested:
        raise TypeError(f"jragged.{op}: a nested tensor is not dense. Read it with jragged.asarray first.")
    if str(tensor.layout) != "torch.strided" or tensor.is_quantized:
        fix = "dequantize" if tensor.is_quantized else "to_dense"
        raise TypeError(f"jragged.{op}: cannot read a sparse or quantized tensor. Pass tensor.{fix}().")
    return tensor.detach().resolve_conj().resolve_neg()


def as_array(op: str, source: Any) -> np.ndarray | jax.Array:
    """A NumPy, JAX, DLPack, buffer-protocol or `__array__` object as an array, with no copy where it offers a view."""
    if type(source) is np.ndarray or isinstance(source, jax.Array):
        return source
    _require_complete(op, source)
    if hasattr(type(source), "units") or hasattr(type(source), "unit"):
        raise TypeError(
            f"jragged.{op}: the unit of a {type(source).__name__} would be lost. Pass its plain numbers, in a unit "
            "that you choose."
        )
    if isinstance(source, (np.ndarray, np.generic)):
        return np.asarray(source)
    if is_instance(source, "pyarrow", "Array", "ChunkedArray"):
        return _from_arrow(op, source)
    if is_instance(source, "torch", "Tensor"):
        source = _resolved(op, source)
    if hasattr(source, "__dlpack__"):
        try:
            return np.from_dlpack(source)
        except (BufferError, RuntimeError, TypeError, ValueError):
            # It is on an accelerator, or of a dtype that NumPy lacks.
            array = jax.dlpack.from_dlpack(source.contiguous() if hasattr(source, "contiguous") else source)
            return np.asarray(array) if all(one.platform == "cpu" for one in array.devices()) else array
    try:
        return np.asarray(memoryview(source))
    except TypeError:
        if not hasattr(source, "__array__"):
            raise TypeError(
                f"jragged.{op}: cannot read a {type(source).__name__}. Pass lists, an array or a buffer."
            ) from None
    return as_array(op, np.asanyarray(source))
