"""The kernels, with the operands and parameters of their definitions. Each says what to read, combine and write."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable

import jax.numpy as jnp
import numpy as np
from jax import Array

from jragged._core import dtypes, kernel_sets
from jragged._core.kernel_sets import Spec
from jragged._kernels.along.segments import per_row
from jragged._kernels.tuned.ptx import general
from jragged._kernels.tuned.ptx.general import Buffers, Item, Job, Row
from jragged._kernels.tuned.ptx.program import State, Value
from jragged._kernels.tuned.ptx.tiles import Monoid, Path

_COMBINE: dict[str, Callable[[Value, Value], Value]] = {
    "sum": operator.add,
    "prod": operator.mul,
    "max": Value.max,
    "min": Value.min,
}
_NO_STATE = Monoid([], lambda earlier, later: [])


def _type(array: Array) -> Spec:
    return Spec(array.shape, array.dtype)


def _path(values: Array | Spec, offsets: Array, *, reverse: bool = False) -> Path:
    return Path(len(offsets) - 1, values.shape[0], math.prod(values.shape[1:]), reverse)


def _identity(op: str, dtype: np.dtype) -> np.generic:
    return dtypes.accumulator(dtype).type(dtypes.identity(op, dtype).item())


def _plain(op: str, dtype: np.dtype) -> Monoid:
    return Monoid([_identity(op, dtype)], lambda earlier, later: [_COMBINE[op](earlier[0], later[0])])


def _first_extreme(op: str, dtype: np.dtype) -> Monoid:
    """The state is the first NaN, or else the first `"max"` or `"min"`, and its slot."""

    def combine(earlier: State, later: State) -> State:
        best, slot = earlier
        is_better = later[0] > best if op == "max" else later[0] < best
        is_first_nan = later[0].differs(later[0]) & best.equals(best)
        return (is_better | is_first_nan | (slot < 0)).choose_all(later, earlier)

    return Monoid([_identity(op, dtype), np.int32(-1)], combine)


def _restarting(dtype: np.dtype) -> Monoid:
    """The state is a sum, and whether it starts afresh."""

    def combine(earlier: State, later: State) -> State:
        return later[1].equals(0).choose_all([earlier[0] + later[0], earlier[1]], later)

    return Monoid([_identity("sum", dtype), np.int32(0)], combine)


def _read_item(buffers: Buffers, slot: Value, column: Value) -> State:
    return [buffers[1].load(slot, column)]


def _total(buffers: Buffers, row: Row) -> State:
    return row.total


def _so_far(buffers: Buffers, item: Item) -> Value:
    return item.state[0]


def reduce(values: Array, offsets: Array, *, op: str, dtype: np.dtype) -> list[Array]:
    def read(buffers: Buffers, slot: Value, column: Value) -> State:
        item = buffers[1].load(slot, column)
        if op == "count":
            item = item.differs(0).cast("zext", "i32")
        return [item.cast("sitofp", "float") if dtypes.is_inexact(dtype) else item]

    job = Job(_path(values, offsets), [offsets, values], read, _plain("sum" if op == "count" else op, dtype))
    return general.fold(job, _total, [per_row(_type(values), _type(offsets), dtype)])


def mean(values: Array, fill: Array, offsets: Array, *, dtype: np.dtype) -> list[Array]:
    def read(buffers: Buffers, slot: Value, column: Value) -> State:
        return [buffers[1].load(slot, column).cast("sitofp", "float")]

    def divide(buffers: Buffers, row: Row) -> State:
        filled = row.length.program.only_if(row.length.equals(0), lambda: [buffers[2].load(0)], row.total)
        return [filled[0] / row.length.max(1).cast("sitofp", "float")]

    job = Job(_path(values, offsets), [offsets, values, fill[None]], read, _plain("sum", dtype))
    return general.fold(job, divide, [per_row(_type(values), _type(offsets), dtype)])


def argreduce(values: Array, offsets: Array, *, op: str) -> list[Array]:
    def read(buffers: Buffers, slot: Value, column: Value) -> State:
        return [buffers[1].load(slot, column), slot]

    def position(buffers: Buffers, row: Row) -> State:
        return [(row.total[1] - row.start).max(-1)]

    job = Job(_path(values, offsets), [offsets, values], read, _first_extreme(op, values.dtype))
    return general.fold(job, position, [per_row(_type(values), _type(offsets), np.int32)])


def bag(table: Array, weights: Array, ids: Array, offsets: Array, *, op: str, is_weighted: bool = True) -> list[Array]:
    def read(buffers: Buffers, slot: Value, column: Value) -> State:
        _, rows, index, *factors = buffers
        item = rows.load(index.load(slot).clip(0, len(table) - 1), column)
        return [item * factors[0].load(slot, column // table.shape[2]) if factors else item, slot]

    path = Path(len(offsets) - 1, len(ids), math.prod(table.shape[1:]))
    results = [per_row(_type(table), _type(offsets), table.dtype)]
    monoid = _plain(op, table.dtype)
    if op == "max":
        results.append(Spec(results[0].shape, np.int32))
        monoid = _first_extreme(op, table.dtype)
    operands = [offsets, table, ids, weights] if is_weighted else [offsets, table, ids]
    return general.fold(Job(path, operands, read, monoid), _total, results)


def scan(values: Array, offsets: Array, *, op: str, reverse: bool = False) -> Array:
    job = Job(_path(values, offsets, reverse=reverse), [offsets, values], _read_item, _plain(op, values.dtype))
    return general.scan(job, _so_far, _type(values))


def hold(values: Array, flags: Array, offsets: Array) -> Array:
    """A running sum that starts afresh at each flagged item, and to which the others add nothing."""

    def read(buffers: Buffers, slot: Value, column: Value) -> State:
        flag = buffers[2].load(slot, column)
        return [flag.differs(0).choose(buffers[1].load(slot, column), 0), flag]

    job = Job(_path(values, offsets), [offsets, values, flags], read, _restarting(values.dtype))
    return general.scan(job, _so_far, _type(values))


def hold_back(values: Array, flags: Array, offsets: Array) -> Array:
    """A running sum from each row's end, which each flagged item takes for itself."""

    def read(buffers: Buffers, slot: Value, column: Value) -> State:
        was_taken = buffers[2].load((slot + 1).min(len(values) - 1), column)
        return [buffers[1].load(slot, column), was_taken, buffers[2].load(slot, column)]

    job = Job(_path(values, offsets, reverse=True), [offsets, values, flags], read, _restarting(values.dtype))
    return general.scan(job, lambda _, item: item.loaded[2].differs(0).choose(item.state[0], 0), _type(values))


def softmax(values: Array, offsets: Array, *, log: bool) -> Array:
    """The state is a peak, and the sum of the exponentials below it."""

    def read(buffers: Buffers, slot: Value, column: Value) -> State:
        item = buffers[1].load(slot, column)
        return [item, item.like(1)]

    def combine(earlier: State, later: State) -> State:
        is_rising = later[0] > earlier[0]
        high = is_rising.choose_all(later, earlier)
        low = is_rising.choose_all(earlier, later)
        # Two equal peaks are not subtracted, since both may be infinite.
        factor = low[0].differs(high[0]).choose((low[0] - high[0]).exp(), 1)
        return [high[0], high[1] + low[1] * factor]

    def finish(buffers: Buffers, item: Item) -> Value:
        peak, total = item.state
        total = (peak < math.inf).choose(total, math.nan)
        gap = item.loaded[0] - peak
        return gap - total.log() if log else gap.exp() / total

    job = Job(_path(values, offsets), [offsets, values], read, Monoid([np.float32(-np.inf), np.float32(0)], combine))
    return general.scan(job, finish, _type(values), whole_rows=True)


def softmax_jvp(tangent: Array, weights: Array, offsets: Array) -> Array:
    def read(buffers: Buffers, slot: Value, column: Value) -> State:
        change = buffers[1].load(slot, column)
        weight = buffers[2].load(slot, column)
        return [weight * change, weight, change]

    def finish(buffers: Buffers, item: Item) -> Value:
        _, weight, change = item.loaded
        return weight * (change - item.state[0])

    job = Job(_path(tangent, offsets), [offsets, tangent, weights], read, _plain("sum", tangent.dtype))
    return general.scan(job, finish, _type(tangent), whole_rows=True)


def expand(rows: Array, offsets: Array, *, capacity: int, for_elementwise: bool) -> Array:
    result = Spec((capacity, *rows.shape[1:]), rows.dtype)
    if for_elementwise and result.size > capacity:
        # The definition writes only the row ids, and XLA fuses its gather into the work that follows.
        return kernel_sets.definition("expand")(rows, offsets, capacity=capacity, for_elementwise=True)
    job = Job(_path(result, offsets), [offsets, rows], lambda *_: [], _NO_STATE)
    return general.scan(job, lambda buffers, item: buffers[1].load(item.row, item.column), result, whole_rows=True)


def row_ids(offsets: Array, *, capacity: int) -> Array:
    result = Spec((capacity,), jnp.int32)
    job = Job(_path(result, offsets), [offsets], lambda *_: [], _NO_STATE)
    return general.scan(job, lambda _, item: item.row, result, whole_rows=True, spare=len(offsets) - 1)


BY_NAME: dict[str, Callable[..., Array | list[Array]]] = {
    "reduce": reduce,
    "mean": mean,
    "argreduce": argreduce,
    "bag_sum": functools.partial(bag, op="sum"),
    "bag_max": functools.partial(bag, op="max"),
    "scan": scan,
    "scan_back": functools.partial(scan, reverse=True),
    "hold": hold,
    "hold_back": hold_back,
    "softmax": softmax,
    "softmax_jvp": softmax_jvp,
    "expand": expand,
    "row_ids": row_ids,
}
