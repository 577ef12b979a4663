"""Aids for testing code that uses jragged."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import jax
import numpy as np
from jax.typing import DTypeLike

from jragged._array import Ragged, Values, is_ragged, stack_ndim
from jragged._array.validity import require_valid_to_leave
from jragged._core import dtypes, placement
from jragged._ops.building.from_values import from_offsets

if TYPE_CHECKING:
    from hypothesis.strategies import SearchStrategy

__all__ = ["assert_allclose", "ragged_arrays"]

_Namer = Callable[[int], str]
"""Gives the index expression that leads to a slot."""


def _require(holds: Any, message: str) -> None:
    if not holds:
        raise AssertionError(f"jragged.testing.assert_allclose: {message}.")


def _compare_arrays(a: np.ndarray, b: Any, name: _Namer, close: Callable[..., Any]) -> None:
    if isinstance(b, list):
        try:
            b = np.array(b) if b else a[:0]
        except ValueError:
            _require(False, f"{name(0)} has shape {a.shape[1:]}, but the expected items differ in shape")
    _require(isinstance(b, np.ndarray) and b.dtype != object, f"{name(0)} is an array, unlike what is expected")
    b = b[: len(a)]
    _require(a.shape == b.shape, f"{name(0)} has shape {a.shape[1:]}, but {b.shape[1:]} is expected")
    if dtypes.is_inexact(a.dtype) or dtypes.is_inexact(b.dtype):
        # NumPy cannot compare bfloat16, and would round the tolerance of float16.
        bad = ~close(*(x if x.dtype.kind == "c" else x.astype(np.float64) for x in (a, b)))
    else:
        bad = a != b
    if bad.any():
        first = tuple(np.argwhere(bad)[0])
        where = name(first[0]) + "".join(f"[{i}]" for i in first[1:])
        _require(False, f"{where} is {a[first]!s}, but {b[first]!s} is expected ({bad.sum()} of {bad.size} differ)")


def _compare(a: Values, b: Any, count: int, name: _Namer, close: Callable[..., Any]) -> None:
    """Compare the first `count` slots of host values. `b` may be a list of that many items."""
    if isinstance(a, dict):
        for record in b if isinstance(b, list) else [b]:
            fields = sorted(record) if isinstance(record, dict) else "none"
            _require(fields == list(a), f"{name(0)} has the fields {list(a)}, but {fields} are expected")
        for key, field in a.items():
            other = [record[key] for record in b] if isinstance(b, list) else b[key]
            _compare(field, other, count, lambda slot, key=key: f"{name(slot)}[{key!r}]", close)  # type: ignore[misc]
    elif isinstance(a, Ragged):
        are_rows = is_ragged(b) or (isinstance(b, list) and all(hasattr(row, "__len__") for row in b))
        _require(are_rows, f"{name(0)} is a row, unlike what is expected")
        offsets = a.offsets[: count + 1]
        lengths = np.diff(offsets)
        others = np.diff(b.offsets[: count + 1]) if is_ragged(b) else np.array([len(row) for row in b], int)
        for row in np.flatnonzero(lengths != others)[:1]:
            _require(False, f"{name(row)} has {lengths[row]} items, but {others[row]} are expected")

        def inner(slot: int) -> str:
            row = int(np.searchsorted(offsets, slot, "right")) - 1
            return f"{name(row)}[{slot - offsets[row]}]" if row < count else f"{name(0)}[:]"

        _compare(a.values, b.values if is_ragged(b) else list(itertools.chain(*b)), int(offsets[-1]), inner, close)
    else:
        _compare_arrays(a[:count], b, name, close)


def _compare_leaves(a: Any, b: Any, path: str, close: Callable[..., Any]) -> None:
    if not is_ragged(a):
        _require(not is_ragged(b), f"{path} is dense, but a Ragged is expected")
        return _compare_arrays(np.asarray(a)[None], np.asarray(b)[None], lambda _: path, close)
    if is_ragged(b):
        _require(a.shape == b.shape, f"{path} has shape {a.shape}, but {b.shape} is expected")
    else:
        _require(np.iterable(b), f"{path} is a Ragged, but {b!r} is expected")
        b = list(b)
        _require(len(a) == len(b), f"{path} has {len(a)} rows, but {len(b)} are expected")
    if not stack_ndim(a):
        return _compare(a, b, a.nrows, lambda row: f"{path}[{row}]", close)
    for i in range(len(a)):
        ours, theirs = (jax.tree.map(lambda leaf, i=i: leaf[i], x) if is_ragged(x) else x[i] for x in (a, b))
        _compare_leaves(ours, theirs, f"{path}[{i}]", close)


def assert_allclose(
    actual: Any, expected: Any, /, *, rtol: float = 1e-6, atol: float = 0.0, equal_nan: bool = True
) -> None:
    """Assert that two pytrees hold the same rows, whatever their capacities, spare slots and devices.

    It is `chex.assert_trees_all_close` for trees with `Ragged` in them. Shapes, fields and row lengths must be equal,
    and so must integers and booleans. Dtypes may differ. The error names the first element that differs.

    Args:
        actual: A `Ragged`, a dense array, or a pytree of these.
        expected: A tree of the same structure. A list of rows may stand for a `Ragged`.
        rtol: The tolerance relative to `expected`.
        atol: The absolute tolerance.
        equal_nan: Whether NaN agrees with NaN.

    Examples:
        >>> x = jrg.asarray([[1.0, 2.0], [], [3.0]], capacity=8)
        >>> jrg.testing.assert_allclose({"x": x}, {"x": [[1, 2], [], [3]]})
        >>> jrg.testing.assert_allclose(x, [[1, 2], [], [4]])
        Traceback (most recent call last):
        AssertionError: jragged.testing.assert_allclose: actual[2][0] is 3.0, but 4 is expected (1 of 3 differ).
    """
    if placement.is_traced((actual, expected)):
        raise TypeError("jragged.testing.assert_allclose: the arrays are being traced. Under jit use jragged.allclose.")
    op = "testing.assert_allclose"
    require_valid_to_leave(op, (actual, expected))
    actual, expected = jax.device_get(jax.tree.map(functools.partial(dtypes.as_operand, op), (actual, expected)))
    structure: Any
    leaves, structure = jax.tree.flatten_with_path(actual, is_leaf=is_ragged)
    try:
        others = structure.flatten_up_to(expected)
    except (TypeError, ValueError) as error:
        raise AssertionError(f"jragged.testing.assert_allclose: the trees differ in structure. {error}") from None

    def close(a: np.ndarray, b: np.ndarray) -> Any:
        return np.isclose(a, b, rtol, atol, equal_nan)

    for (path, leaf), other in zip(leaves, others, strict=True):
        _compare_leaves(leaf, other, f"actual{jax.tree_util.keystr(path)}", close)


def ragged_arrays(
    *,
    nrows: int = 4,
    capacity: int | Sequence[int] = 16,
    item_shape: Sequence[int] = (),
    dtype: DTypeLike = np.float32,
    elements: SearchStrategy[Any] | None = None,
    min_length: int = 0,
) -> SearchStrategy[Ragged]:
    """A Hypothesis strategy for `Ragged` arrays of one shape, so that a jitted function under test compiles once.

    Row lengths and elements vary. Spare slots hold NaN, or the largest value of other dtypes, to expose code that
    reads them. To vary the shape too, use `flatmap`.

    Args:
        nrows: The number of rows.
        capacity: The number of slots, or a tuple with one for each ragged axis, outermost first.
        item_shape: The dense axes of each item.
        dtype: The dtype of the elements.
        elements: A strategy for one element. By default integers are any of the dtype's, and floats lie between -100
            and 100 in steps of 1/64, which keeps out the subnormals that XLA flushes to zero.
        min_length: The least length of a row, on every ragged axis.

    Examples:
        >>> from hypothesis import given, settings
        >>> @settings(deadline=None, max_examples=10)  # The first call compiles.
        ... @given(jrg.testing.ragged_arrays(nrows=3, capacity=8))
        ... def test_flip(x):
        ...     jrg.testing.assert_allclose(jrg.flip(x, axis=1), [row[::-1] for row in x.tolist()])
        >>> test_flip()
    """
    op = "testing.ragged_arrays"
    try:
        from hypothesis import strategies as st
        from hypothesis.extra.numpy import arrays
    except ImportError as error:
        raise ImportError(f"jragged.{op} needs Hypothesis. Run: pip install hypothesis") from error
    given = capacity if isinstance(capacity, Sequence) else [capacity]
    sizes = [dtypes.static_int(op, "nrows", nrows), *(dtypes.static_int(op, "capacity", size) for size in given)]
    least = dtypes.static_int(op, "min_length", min_length)
    if len(sizes) < 2 or any(size < sizes[0] * least**depth for depth, size in enumerate(sizes)):
        raise ValueError(f"jragged.{op}: capacity={capacity} has no room for {nrows} rows of {least} or more items.")
    # The most slots that each level may use, if the levels inside it are to have room.
    limits = [min(n // least**i for i, n in enumerate(sizes[d:])) if least else sizes[d] for d in range(len(sizes))]
    target = dtypes.requested(dtype)
    dtypes.require_numeric(op, target)
    inexact = dtypes.is_inexact(target)
    if elements is None and inexact:
        real = st.integers(-6400, 6400).map(lambda n: n / 64)
        elements = st.builds(complex, real, real) if target.kind == "c" else real
    # Hypothesis knows no bfloat16, and refuses floats that a narrow dtype would round.
    drawn = np.dtype(np.complex128 if target.kind == "c" else np.float64) if inexact else target

    @st.composite
    def strategy(draw: Any) -> Ragged:
        live, chain = sizes[0], []
        for rows, limit in zip(sizes, limits[1:], strict=False):
            cuts = sorted(draw(st.lists(st.integers(0, limit - live * least), min_size=live, max_size=live)))
            offsets = np.array([0, *cuts]) + least * np.arange(live + 1)
            chain.append(np.pad(offsets, (0, rows - live), "edge"))
            live = int(offsets[-1])
        values: Any = np.full((sizes[-1], *item_shape), np.nan if inexact else dtypes.identity("min", target), target)
        values[:live] = draw(arrays(drawn, (live, *item_shape), elements=elements))
        for offsets in reversed(chain):
            values = from_offsets(values, offsets)
        return values

    return strategy()
