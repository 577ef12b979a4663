"""Version 1 of the file format, as docs/files.md specifies it: from a tree to a manifest, and back."""

from __future__ import annotations

import dataclasses
import json
import math
import os
from collections.abc import Callable, Iterator
from typing import IO, Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np

from jragged._array import Ragged, is_ragged, stack_ndim, wrap
from jragged._core import optional, placement
from jragged._ops import host

VERSION = 1

Node: TypeAlias = dict[str, Any]
"""A node of the manifest."""

_KEY = "jragged"
_SEAL = ',"checksum":'
_MAX_HEADER = 100_000_000  # safetensors' own limit.
_CODES = {
    "bool": "BOOL", "int8": "I8", "int16": "I16", "int32": "I32", "int64": "I64", "uint8": "U8", "uint16": "U16",
    "uint32": "U32", "uint64": "U64", "bfloat16": "BF16", "float16": "F16", "float32": "F32", "float64": "F64",
}  # fmt: skip
_PAIRS = {"complex64": "float32", "complex128": "float64"}
_BYTES = (
    "float4_e2m1fn", "float6_e2m3fn", "float6_e3m2fn", "float8_e3m4", "float8_e4m3", "float8_e4m3b11fnuz",
    "float8_e4m3fn", "float8_e4m3fnuz", "float8_e5m2", "float8_e5m2fnuz", "float8_e8m0fnu", "int1", "int2", "int4",
    "uint1", "uint2", "uint4",
)  # fmt: skip


def hasher(op: str, data: Any = b"") -> Any:
    """A running checksum. XXH3 keeps up with a read from the page cache, which CRC-32 and SHA-256 do not."""
    return optional.require(op, "xxhash", "files").xxh3_64(data)


def as_bytes(array: np.ndarray) -> np.ndarray:
    """A view of a contiguous array's bytes."""
    return array.reshape(-1).view(np.uint8)


def _stored(dtype: str, shape: list[int]) -> tuple[str, list[int]]:
    """The dtype and shape in the safetensors header, which keeps to the dtypes that every reader knows."""
    if dtype in _PAIRS:
        return _PAIRS[dtype], [*shape, 2]
    return "uint8" if dtype in _BYTES else dtype, shape


def _is_storable(stack: tuple[int, ...], nrows: int) -> bool:
    """Whether `nrows` rows make such a stack. Members without rows take no bytes, so their number needs a limit."""
    return 0 < math.prod(stack) <= max(nrows, 1024) and nrows % math.prod(stack) == 0


def require_storable(op: str, tree: Any, where: str = "the tree") -> None:
    """Refuse anything but arrays, `Ragged` and dicts of them."""
    if type(tree) is dict:
        for key, item in tree.items():
            if not isinstance(key, str):
                raise TypeError(f"jragged.{op}: keys must be str, but {where} has the key {key!r}.")
            require_storable(op, item, repr(key))
    elif not isinstance(tree, (Ragged, jax.Array, np.ndarray, np.generic, *placement.SCALARS)):
        raise TypeError(
            f"jragged.{op}: a file holds arrays, Ragged and dicts of them, but {where} is a {type(tree).__name__}. "
            "Use a plain dict, or jragged.asarray for lists of rows."
        )


def _merged(op: str, stack: Any) -> Any:
    """The rows of all members of a stack, in turn."""
    lead = stack.offsets.shape[:-1]
    if not _is_storable(lead, math.prod(lead) * stack.nrows):
        raise ValueError(f"jragged.{op}: the stack of shape {stack.shape} has no rows. Leave it out.")
    return host.join([host.trimmed(host.member(stack, index)) for index in np.ndindex(lead)])


def _tensor_node(op: str, tensors: dict[str, np.ndarray], array: np.ndarray, path: tuple[str, ...]) -> Node:
    dtype, shape = array.dtype.name, list(array.shape)
    stored, stored_shape = _stored(dtype, shape)
    if stored not in _CODES:
        raise TypeError(f"jragged.{op}: JAX has no dtype {dtype}. Convert the array with astype.")
    name = ".".join(path) or "array"
    while name in tensors or name == "__metadata__":
        name += "_"
    data = as_bytes(np.ascontiguousarray(array))
    tensors[name] = data.view(jnp.dtype(stored)).reshape(stored_shape)
    return {"type": "array", "name": name, "dtype": dtype, "shape": shape}


def _node(
    op: str, tensors: dict[str, np.ndarray], part: Any, path: tuple[str, ...], longest: Iterator[int] | None = None
) -> Node:
    """It adds to `tensors`. A closure that called itself would keep them alive until the garbage collector runs."""
    if isinstance(part, dict):
        items = {key: _node(op, tensors, part[key], (*path, key), longest) for key in sorted(part)}
        return {"type": "dict", "items": items}
    if not is_ragged(part):
        return _tensor_node(op, tensors, part.astype(part.dtype.newbyteorder("="), copy=False), path)
    if stack_ndim(part):
        return {"type": "stack", "shape": part.offsets.shape[:-1], "rows": _node(op, tensors, _merged(op, part), path)}
    if longest is None:
        part = host.trimmed(part)
        longest = host.longest(part)
    return {
        "type": "ragged",
        "longest": next(longest),
        "offsets": _tensor_node(op, tensors, part.offsets.astype(np.int64), (*path, "offsets")),
        "values": _node(op, tensors, part.values, (*path, "values"), longest),
    }


def describe(op: str, tree: Any) -> tuple[dict[str, np.ndarray], Node]:
    """The tensors of the file that holds a host tree, and the manifest's tree, which still lacks their checksums."""
    tensors: dict[str, np.ndarray] = {}
    return tensors, _node(op, tensors, tree, ())


def nodes(node: Node, kind: str) -> Iterator[Node]:
    """Each node of this type in a manifest's tree, before those inside it."""
    if node["type"] == kind:
        yield node
    members = [node[member] for member in ("offsets", "values", "rows") if member in node]
    for inner in (*members, *node.get("items", {}).values()):
        yield from nodes(inner, kind)


def _metadata(op: str, tree: Node) -> dict[str, str]:
    # One entry, because safetensors writes several in no fixed order and equal trees should give equal bytes.
    text = json.dumps({"version": VERSION, "tree": tree}, separators=(",", ":"))[:-1]
    return {_KEY: f'{text}{_SEAL}"{hasher(op, text.encode()).hexdigest()}"}}'}


def encode(op: str, tree: Any) -> tuple[dict[str, np.ndarray], dict[str, str]]:
    """The tensors and the metadata of the file that holds a host tree."""
    tensors, manifest = describe(op, tree)
    for array in nodes(manifest, "array"):
        array["xxh3"] = hasher(op, as_bytes(tensors[array["name"]])).hexdigest()
    return tensors, _metadata(op, manifest)


def header(op: str, manifest: Node, extents: dict[str, tuple[int, int]]) -> bytes:
    """The JSON of a safetensors header, for tensors that lie at these `extents` of the bytes after it."""
    entries: dict[str, Any] = {"__metadata__": _metadata(op, manifest)}
    for array in nodes(manifest, "array"):
        dtype, shape = _stored(array["dtype"], array["shape"])
        entries[array["name"]] = {"dtype": _CODES[dtype], "shape": shape, "data_offsets": extents[array["name"]]}
    return json.dumps(entries, separators=(",", ":")).encode()


@dataclasses.dataclass(frozen=True)
class Tensor:
    """An array in a file, whose bytes run from `start` to `stop`."""

    name: str
    dtype: np.dtype
    shape: tuple[int, ...]
    start: int
    stop: int
    checksum: str


@dataclasses.dataclass(frozen=True)
class Rows:
    """A `Ragged` in a file, or the rows of all members of a stack whose stack axes are `stack`."""

    offsets: Tensor
    values: Any
    longest: int
    stack: tuple[int, ...] = ()

    @property
    def shape(self) -> tuple[int]:
        return (self.offsets.shape[0] - 1,)


def leaves(layout: Any) -> Iterator[Any]:
    """The outermost `Tensor` and `Rows` of a layout, in the order of a pytree's leaves."""
    if isinstance(layout, dict):
        for key in sorted(layout):
            yield from leaves(layout[key])
    else:
        yield layout


def slots(layout: Any) -> int:
    """The number of items in the values of a `Rows`, on which the fields of a record must agree."""
    [count] = {leaf.shape[0] for leaf in leaves(layout)}
    return count


def damaged(op: str, path: str, fault: str) -> ValueError:
    """The error for a file that is not as it was written."""
    return ValueError(f"jragged.{op}: {path!r} is damaged: {fault}. Restore it, or save the data again.")


def require_checksum(op: str, path: str, tensor: Tensor, found: Any) -> None:
    """Refuse a tensor whose bytes, which the `hasher` `found` has been given, are not those that were written."""
    if found.hexdigest() != tensor.checksum:
        raise damaged(op, path, f"the checksum of {tensor.name!r} does not match")


def _require(condition: bool, fault: str) -> None:
    if not condition:
        raise ValueError(fault)


def _counts(numbers: Any) -> tuple[int, ...]:
    _require(all(type(n) is int and 0 <= n < 2**63 for n in numbers), f"{numbers} are not sizes")
    return tuple(numbers)


def _parse(manifest: Any, entries: dict[str, Any], base: int) -> Any:
    """The layout that `manifest` describes. It removes each tensor from `entries`, so none is read twice."""

    def tensor(node: Any) -> Tensor:
        name, shape = node["name"], _counts(node["shape"])
        _require(name in entries, f"the tensor {name!r} is missing")
        entry, (stored, stored_shape) = entries.pop(name), _stored(node["dtype"], list(shape))
        is_same = (entry["dtype"], entry["shape"]) == (_CODES[stored], stored_shape)
        _require(is_same, f"the tensor {name!r} has another dtype or shape than the manifest says")
        dtype, (start, stop) = jnp.dtype(node["dtype"]), _counts(entry["data_offsets"])
        _require(stop - start == math.prod(shape) * dtype.itemsize, f"{name!r} does not have the bytes of its shape")
        _require(math.prod(n or 1 for n in shape) < 2**56 and len(shape) <= 32, f"{name!r} has an impossible shape")
        return Tensor(name, dtype, shape, base + start, base + stop, node["xxh3"])

    def walk(node: Any) -> Any:
        if node["type"] == "array":
            return tensor(node)
        if node["type"] == "dict":
            return {key: walk(item) for key, item in node["items"].items()}
        if node["type"] == "stack":
            rows, shape = walk(node["rows"]), _counts(node["shape"])
            _require(_is_storable(shape, rows.shape[0]), "a stack's shape does not fit its rows")
            _require(not rows.stack, "a stack is inside another")
            return dataclasses.replace(rows, stack=shape)
        _require(node["type"] == "ragged", f"there is a node of type {node['type']!r}")
        offsets, values = tensor(node["offsets"]), walk(node["values"])
        _require(offsets.dtype == np.int64 and len(offsets.shape) == 1 and offsets.shape[0] > 0, "bad offsets")
        _require(not any(getattr(leaf, "stack", ()) for leaf in leaves(values)), "a stack is inside a row")
        [longest] = _counts([node["longest"]])
        _require(longest <= slots(values), "the longest row has more items than there are")
        return Rows(offsets, values, longest)

    return walk(manifest)


def _read_header(op: str, path: str, file: IO[bytes], size: int) -> tuple[dict[str, Any], int]:
    lead = file.read(9)
    length = int.from_bytes(lead[:8], "little")
    if lead[8:] != b"{":
        raise ValueError(
            f"jragged.{op}: {path!r} is not a safetensors file, or its start is damaged. Write it with jragged.save."
        )
    if not 0 < length <= min(size - 8, _MAX_HEADER):
        raise damaged(op, path, f"it is truncated, or its header's length is wrong: {length} bytes of {size}")
    try:
        return json.loads((b"{" + file.read(length - 1)).decode()), 8 + length
    except (ValueError, RecursionError):
        raise damaged(op, path, "its header is not JSON") from None


def read_layout(op: str, path: str, file: IO[bytes]) -> tuple[Any, str]:
    """The checked tree of `Tensor`, `Rows` and dicts in an open file, and a checksum that identifies its contents.

    The header is parsed here, not by safetensors, which opens by name and so could meet a file saved meanwhile.
    """
    size = os.fstat(file.fileno()).st_size
    entries, base = _read_header(op, path, file, size)
    metadata = entries.pop("__metadata__", None)
    if not isinstance(metadata, dict) or _KEY not in metadata:
        raise ValueError(
            f"jragged.{op}: {path!r} is a safetensors file, but has no jragged manifest. "
            "Read it with safetensors, and build rows with jragged.from_offsets."
        )
    try:
        manifest = json.loads(metadata[_KEY])
        [version] = _counts([manifest["version"]])
        if version <= VERSION:
            checksum = hasher(op, metadata[_KEY].rpartition(_SEAL)[0].encode()).hexdigest()
            _require(version > 0 and checksum == manifest["checksum"], "the manifest's checksum does not match")
            end = 0
            for start, stop in sorted(_counts(entry["data_offsets"]) for entry in entries.values()):
                _require(start == end and stop >= start, "its tensors overlap or leave gaps")
                end = stop
            kind = "it is truncated" if base + end > size else "it has trailing bytes"
            _require(base + end == size, f"{kind}: its header claims {base + end} bytes, but it holds {size}")
            layout = _parse(manifest["tree"], entries, base)
            _require(not entries, "it has tensors that the manifest does not name")
            return layout, checksum
    except ValueError as error:
        raise damaged(op, path, str(error)) from None
    except (AttributeError, LookupError, RecursionError, TypeError) as error:
        raise damaged(op, path, f"its header is malformed ({type(error).__name__}: {error})") from None
    raise ValueError(
        f"jragged.{op}: {path!r} has format version {version}, but this jragged reads up to {VERSION}. Upgrade jragged."
    )


def build(op: str, path: str, layout: Any, read: Callable[[Tensor], np.ndarray]) -> Any:
    """The host tree of `layout`, with stacks as plain rows. Of the offsets it checks only the two ends."""
    if isinstance(layout, dict):
        return {key: build(op, path, layout[key], read) for key in sorted(layout)}
    if isinstance(layout, Tensor):
        return read(layout)
    offsets, count = read(layout.offsets), slots(layout.values)
    if offsets[0] != 0 or offsets[-1] != count:
        raise damaged(op, path, f"the offsets {layout.offsets.name!r} do not run from 0 to {count}")
    return wrap(build(op, path, layout.values, read), offsets)
