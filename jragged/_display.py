"""How a `Ragged` prints, as text and as HTML. Both read only the values that they show, and neither raises."""

from __future__ import annotations

import dataclasses
import math
import re
import reprlib
from collections.abc import Sequence
from html import escape
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jragged._array.ragged import Ragged, Values, implement, levels, stack_ndim
from jragged._array.validity import require_valid_to_leave
from jragged._checks import checks
from jragged._core import placement

_ROWS, _MEMBERS, _ITEMS, _FIELDS = 3, 1, 5, 4  # The most that are shown at each end.
_WIDTH, _DEPTH, _BARS = 100, 5, 60
_GAP = "..."

Member = tuple[int, ...]


class _ElsewhereError(LookupError):
    """The elements lie on devices of another process."""


def _is_on_host(shard: Any) -> bool:
    return shard.device.platform == "cpu"


def _read(leaf: Any, *indices: Sequence[int]) -> np.ndarray:
    """`leaf[np.ix_(*indices)]`, read shard by shard so that no other process need take part."""
    wanted = [np.asarray(index, np.int64) for index in indices]
    if isinstance(leaf, np.ndarray):
        return leaf[np.ix_(*wanted)]
    found = np.empty([len(index) for index in wanted], leaf.dtype)
    missing = np.ones(found.shape, bool)
    for shard in leaf.addressable_shards:
        spans = [part.indices(size) for part, size in zip(shard.index, leaf.shape, strict=True)]
        inside = [(index >= span[0]) & (index < span[1]) for index, span in zip(wanted, spans, strict=True)]
        if missing[np.ix_(*inside)].any():
            local = np.ix_(*(index[mask] - span[0] for index, mask, span in zip(wanted, inside, spans, strict=True)))
            # NumPy views a CPU buffer in place, which saves compiling a gather.
            found[np.ix_(*inside)] = (np.asarray(shard.data) if _is_on_host(shard) else shard.data)[local]
            missing[np.ix_(*inside)] = False
    if missing.any():
        raise _ElsewhereError
    return found


def _read_member(leaf: Any, member: Member, *indices: Sequence[int]) -> np.ndarray:
    return _read(leaf, *([i] for i in member), *indices)[(0,) * len(member)]


def _bounds(x: Ragged, member: Member, rows: Sequence[int]) -> list[list[int]]:
    """The start and stop of each of `rows`."""
    return _read_member(x.offsets, member, [i + end for i in rows for end in (0, 1)]).reshape(-1, 2).tolist()


def _ends(count: int, edge: int) -> list[int]:
    return list(range(count)) if count <= 2 * edge else [*range(edge), *range(count - edge, count)]


def _with_gap(parts: list[Any], count: int, gap: Any = _GAP) -> list[Any]:
    """`parts`, which are the ends of `count` things, with a mark where the rest were left out."""
    return parts if len(parts) == count else [*parts[: len(parts) // 2], gap, *parts[len(parts) // 2 :]]


def _list(parts: list[str], count: int) -> str:
    return f"[{_GAP}]" if set(parts) == {_GAP} else f"[{', '.join(_with_gap(parts, count))}]"


def _float(number: Any) -> str:
    """As NumPy prints it alone, by its print options, but spelled as in Python."""
    if number.dtype.kind not in "fc":  # Four digits tell any two of bfloat16 and its kin apart.
        number = np.float32(number if abs(float(number)) >= 1000 else f"{float(number):.4g}")
    text = np.array2string(np.asarray(number)).strip()
    return f"{text}0" if text.endswith(".") else re.sub(r"\.(?!\d)", "", text)


def _dense(block: Any, shape: tuple[int, ...], depth: int) -> str:
    """An item of this `shape`, of which `block` holds the ends."""
    if depth < 0:
        return _GAP
    if shape:
        return _list([_dense(part, shape[1:], depth - 1) for part in block], shape[0])
    return _float(block) if jnp.issubdtype(block.dtype, jnp.inexact) else str(block.item())


def _record(fields: dict[str, str], count: int) -> str:
    return "{" + ", ".join(_with_gap([f"{name!r}: {part}" for name, part in fields.items()], count)) + "}"


def _shown_fields(record: dict[str, Any]) -> list[str]:
    names = list(record)
    return [names[i] for i in _ends(len(names), _FIELDS)]


def _items(values: Values, member: Member, slots: list[int], edge: int, depth: int) -> list[str]:
    """The text of each of `slots`, with `edge` entries at each end of every list, `depth` levels down."""
    if depth < 0 or not slots:
        return [_GAP] * len(slots)
    if isinstance(values, dict):
        columns = {name: _items(values[name], member, slots, edge, depth - 1) for name in _shown_fields(values)}
        return [_record({name: texts[i] for name, texts in columns.items()}, len(values)) for i in range(len(slots))]
    if isinstance(values, Ragged):
        return [
            _list(_items(values.values, member, [a + i for i in _ends(b - a, edge)], edge, depth - 1), max(b - a, 0))
            for a, b in _bounds(values, member, slots)
        ]
    shape = values.shape[len(member) + 1 :]
    blocks = _read_member(values, member, slots, *(_ends(n, edge) for n in shape))
    return [_dense(block, shape, depth) for block in blocks]


def _row(x: Ragged, member: Member, row: int) -> str:
    """As much of a row as fits a line."""
    depth = _DEPTH
    while len(best := _items(x, member, [row], 1, depth)[0]) > 2 * _WIDTH and depth > 1:
        depth -= 1
    for edge in range(2, _ITEMS + 1):
        if _GAP not in best or len(wider := _items(x, member, [row], edge, depth)[0]) > _WIDTH:
            break
        best = wider
    return best


@dataclasses.dataclass(frozen=True)
class _Row:
    index: tuple[int, ...]
    length: int
    text: str


def _rows(x: Ragged, member: Member = ()) -> Any:
    """The `_Row`s at each end, in a list for each stack axis. A string stands for what is left out."""
    if len(member) < stack_ndim(x):
        size = x.offsets.shape[len(member)]
        return _with_gap([_rows(x, (*member, i)) for i in _ends(size, _MEMBERS if member else 2 * _MEMBERS)], size)
    shown = _ends(x.nrows, _ROWS - bool(member))
    try:
        bounds = zip(shown, _bounds(x, member, shown), strict=True)
        return _with_gap([_Row((*member, i), b - a, _row(x, member, i)) for i, (a, b) in bounds], x.nrows)
    except _ElsewhereError:
        return "<in another process>"


def _dtype(values: Values) -> str:
    if isinstance(values, dict):
        return _record({name: _dtype(values[name]) for name in _shown_fields(values)}, len(values))
    return f"[{_dtype(values.values)}]" if isinstance(values, Ragged) else str(values.dtype)


def _per_axis(parts: list[str]) -> str:
    return parts[0] if len(parts) == 1 else f"({', '.join(parts)})"


def _slots(x: Ragged) -> str:
    """Slots in use and in all, over a whole stack."""
    stack = x.offsets.shape[:-1]
    used = _read(x.offsets, *map(range, stack), [x.nrows]).sum(dtype=np.int64)
    return f"{used}/{x.capacity * math.prod(stack)}"


def _devices(leaf: Any) -> str:
    if not isinstance(leaf, jax.Array):
        return "host"
    devices: Any = leaf.sharding.device_set
    names = [f"{d.platform}:{d.id}" for d in sorted(devices, key=lambda d: d.id)]
    return _per_axis(_with_gap([names[i] for i in _ends(len(names), 2)], len(names)))


def _why_unreadable(x: Ragged) -> str | None:
    leaves = jax.tree.leaves(x)
    if placement.is_traced(leaves):
        return "<traced>"
    if not all(isinstance(leaf, (jax.Array, np.ndarray)) for leaf in leaves):
        return "<abstract>"
    return "<deleted>" if any(isinstance(leaf, jax.Array) and leaf.is_deleted() for leaf in leaves) else None


def _summary(x: Ragged) -> tuple[Any, dict[str, str]]:
    """The rows to show, or a string that says why there are none, and the facts to print beside them."""
    facts = {"shape": str(x.shape), "dtype": _dtype(x.flat_values)}
    capacity = {"capacity": _per_axis([str(level.capacity) for level in levels(x)])}
    if reason := _why_unreadable(x):
        return reason, facts | capacity
    device = {"device": _devices(x.offsets)}
    try:
        require_valid_to_leave("repr", x, trusts_marks=True)
        rows = _rows(x)
        return rows, facts | {"slots": _per_axis([*map(_slots, levels(x))])} | device
    except _ElsewhereError:
        return rows, facts | capacity | device
    except Exception as error:
        # The offsets may be damaged, or the computation that was to give these buffers may have failed a check.
        cause = str(checks.original_error(error) or error).partition("\n")[0].removeprefix("jragged.repr: ")
        return f"<unreadable: {cause}>", facts | capacity | device


def _children(x: Ragged) -> str:
    """For leaves that make no array at all: `jax.tree.map` can put anything there."""
    short = reprlib.Repr()
    short.maxother = _WIDTH
    try:
        leaves = jax.tree.leaves(x, is_leaf=lambda leaf: leaf is None)
        if all(isinstance(leaf, (jax.Array, np.ndarray, np.generic)) for leaf in leaves) and not placement.is_traced(x):
            return f"Ragged(<the offsets are damaged: the leaves have shapes {[leaf.shape for leaf in leaves]}>)"
        return f"Ragged(offsets={short.repr(x._offsets)}, values={short.repr(x._values)})"
    except Exception:
        return "Ragged(...)"


def _nested(rows: Any, indent: int) -> str:
    if not isinstance(rows, list):
        return getattr(rows, "text", rows)
    return "[" + f",\n{' ' * (indent + 1)}".join(_nested(row, indent + 1) for row in rows) + "]"


def text(x: Ragged) -> str:
    """The `repr`."""
    try:
        with placement.outside_traces(), jax.transfer_guard("allow"):
            rows, facts = _summary(x)
    except Exception:
        return _children(x)
    body = _nested(rows, len("Ragged("))
    space = "\n" + " " * len("Ragged(") if "\n" in body else " "
    return f"Ragged({body},{space}{', '.join(f'{name}={value}' for name, value in facts.items())})"


# No colour is set but the bars', so the page's own theme shows through.
_FAINT = "opacity:.65"
_CELL = "padding:1px 14px 1px 0;border:0;background:none;vertical-align:top"


def _table_rows(rows: Any) -> str:
    if isinstance(rows, list):
        return "".join(map(_table_rows, rows))
    index, length, row = ("", "", rows) if isinstance(rows, str) else (str(list(rows.index)), rows.length, rows.text)
    return _table_row(index[1:-1], str(length), row)


def _table_row(index: str, length: str, row: str, style: str = "") -> str:
    numbers = "".join(f'<td style="{_CELL};text-align:right;{_FAINT}">{cell}</td>' for cell in (index, length))
    return f'<tr style="background:none">{numbers}<td style="{_CELL};text-align:left;{style}">{escape(row)}</td></tr>'


def _picture(x: Ragged) -> str:
    """A bar for the length of each row, or of evenly spaced rows if there are many."""
    shape = x.shape[: stack_ndim(x) + 1]
    total = math.prod(shape)  # type: ignore[arg-type]
    picked = np.linspace(0, total - 1, min(total, _BARS)).round().astype(np.int64)
    by_member: dict[Member, list[int]] = {}
    for *member, row in np.transpose(np.unravel_index(picked, shape)).tolist():  # type: ignore[arg-type]
        by_member.setdefault(tuple(member), []).append(row)
    try:
        lengths = [b - a for member, rows in by_member.items() for a, b in _bounds(x, member, rows)]
    except _ElsewhereError:
        return ""
    heights = [max(1, round(32 * n / max(*lengths, 1))) for n in lengths]
    bars = "".join(
        f'<span title="{n}" style="display:inline-block;width:4px;margin-right:1px;height:{height}px;'
        f'background:{"#4c8fd6" if n else "#8886"}"></span>'
        for n, height in zip(lengths, heights, strict=True)
    )
    which = "row lengths" if total == len(lengths) else f"lengths of {len(lengths)} evenly spaced rows"
    caption = f'<span style="margin-left:8px;{_FAINT}">{which}: {min(lengths)} to {max(lengths)}</span>'
    return f'<div style="margin:6px 0">{bars}{caption}</div>'


def html(x: Ragged) -> str:
    """What a notebook shows."""
    try:
        with placement.outside_traces(), jax.transfer_guard("allow"):
            rows, facts = _summary(x)
            picture = _picture(x) if isinstance(rows, list) and 0 not in x.shape[: stack_ndim(x) + 1] else ""
    except Exception:
        return f"<pre>{escape(_children(x))}</pre>"
    head = "".join(f' &nbsp;<span style="{_FAINT}">{name}</span>&nbsp;{escape(value)}' for name, value in facts.items())
    body = f"<div>{escape(rows)}</div>" if isinstance(rows, str) else ""
    if isinstance(rows, list) and rows:
        cells = _table_row("row", "length", "items", _FAINT) + _table_rows(rows)
        body = f'<table style="border-collapse:collapse;border:0;margin:0;font:inherit;color:inherit">{cells}</table>'
    return f'<div style="font:13px/1.4 monospace"><div><b>Ragged</b>{head}</div>{picture}{body}</div>'


implement("__repr__", text)
implement("_repr_html_", html)
