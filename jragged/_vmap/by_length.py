"""Runs the cases of a row function that has been traced once for each length.

There may be hundreds, so they cannot each take a pass over the batch. Rows of one length are dealt into bundles. A loop
takes a bundle at a time, and branches to the trace for its length, so each row costs only its own work.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jragged import _kernels as K
from jragged._array import Ragged
from jragged._core.keys import moved
from jragged._core.lowering import varying
from jragged._dispatch.broadcast import nest
from jragged._vmap.expressions import symbol
from jragged._vmap.interpreter.batch import Batch
from jragged._vmap.interpreter.bundles import in_bundles
from jragged._vmap.interpreter.evaluation import interpret
from jragged._vmap.interpreter.values import Value, stored
from jragged._vmap.results import Piece, converted
from jragged._vmap.tracing.cases import Form, RowFunction
from jragged._vmap.tracing.regions import Lengths

_BUNDLE = 32


class Operands(NamedTuple):
    """Those of all the cases.

    Attributes:
        arrays: The buffer of each mapped array.
        sources: For each of those, the source of its offsets, or None if it is dense.
        constants: For each case, what it closes over.
    """

    arrays: Sequence[Array]
    sources: Sequence[int | None]
    constants: Sequence[Sequence[Value]]


def matches(batch: Batch, table: Sequence[Lengths]) -> Array:
    """For each row, the place of its lengths in `table`, or -1."""
    sizes = np.max(table, axis=0) + 2  # The last entry on each axis stands for all longer rows.
    index = [jnp.minimum(batch.lengths[symbol(source)], size - 1) for source, size in enumerate(sizes.tolist())]
    if len(sizes) > 1:
        is_equal = (jnp.stack(index, axis=1)[:, None] == np.array(table, np.int32)[None]).all(2)
        return jnp.where(is_equal.any(1), is_equal.argmax(1).astype(jnp.int32), -1)
    places = np.full(sizes, -1, np.int32)
    places[np.ravel(table)] = range(len(table))
    return K.gather(jnp.asarray(places), index[0])


def _as_rows(padded: Array, sizes: Array, capacity: int, *, axes: int) -> Ragged:
    """`padded`, with its first `axes` after the rows cut to each row's own `sizes`."""
    rows = places = K.iota(len(padded))
    is_live = jnp.ones(len(padded), bool)
    levels = []
    for axis in range(axes):
        levels.append(K.prefix(K.keep(is_live, K.gather(sizes[:, axis], rows))))
        count = len(rows) * padded.shape[1 + axis]
        count = count if axis else min(count, capacity)
        rows, places = (K.expand(array, levels[-1], count) for array in (rows, places))
        places = places * padded.shape[1 + axis] + K.positions(levels[-1], count)
        is_live = K.iota(count) < levels[-1][-1]
    return nest(levels, K.gather(lax.collapse(padded, 0, 1 + axes), K.keep(is_live, places, -1), unique=True))


def _shapes(row: RowFunction, cases: Sequence[int], result: int) -> np.ndarray:
    """The shape of a result in each of these cases. It is empty in one that gives it nothing."""
    form = row.forms[result]
    empty = [size or 0 for size in form.shape]
    shapes = [row.cases[i].types[result].shape if i in form.givers else empty for i in cases]
    return np.array(shapes, np.int32).reshape(len(cases), len(empty))


def run(row: RowFunction, cases: Sequence[int], whole: Batch, operands: Operands) -> list[Piece]:
    """Each result of the rows that belong to these `cases` of `row`."""
    table: list[Any] = [row.cases[i].region.lengths for i in cases]
    shapes = [_shapes(row, cases, result) for result in range(len(row.forms))]
    branch = matches(whole, table)
    branch = branch if whole.kept is None else K.keep(whole.kept, branch, -1)
    per_row = [x.data for i in cases for x in operands.constants[i] if x.mapped]

    def load(rows: Array) -> tuple[list[Array], dict[int, Array]]:
        index: dict[int | None, Array] = {None: rows}
        for source, width in enumerate(np.max(table, axis=0).tolist()):
            index[source] = K.gather(whole.offsets[symbol(source)], rows)[..., None] + K.iota(width)[None, None]
        pairs = zip(operands.arrays, operands.sources, strict=True)
        arrays = [moved(functools.partial(K.gather, index=index[source]), array) for array, source in pairs]
        return arrays, {id(array): moved(functools.partial(K.gather, index=rows), array) for array in per_row}

    def padded(batch: Batch, x: Value, form: Form, shape: np.ndarray, *, is_giver: bool) -> Array:
        if not is_giver:
            return jnp.zeros((batch.nrows, *shape), form.dtype)
        data = converted(batch, stored(batch, x).data, form.dtype)
        widths = [(0, 0), *((0, most - size) for most, size in zip(shape, x.shape, strict=True))]
        return jnp.pad(data, widths) if form.axes else data

    def of_case(number: int, is_real: Array, loaded: tuple[list[Array], dict[int, Array]]) -> list[Array]:
        case = row.cases[number]
        batch = Batch({}, {}, is_real, nrows=len(is_real), axis=whole.axis)
        values = [Value(loaded[1][id(x.data)], x.shape, True) if x.mapped else x for x in operands.constants[number]]
        for array, source in zip(loaded[0], operands.sources, strict=True):
            array = array if source is None else array[:, : case.region.lengths[source]]
            values.append(Value(batch.slots().gated(array), array.shape[1:], True))
        found = zip(interpret(batch, case.jaxpr.jaxpr, values), row.forms, shapes, strict=True)
        results = [padded(batch, x, form, own.max(0), is_giver=number in form.givers) for x, form, own in found]
        return varying(results, is_real)

    pieces = []
    results = in_bundles([functools.partial(of_case, number) for number in cases], branch, load, _BUNDLE)
    for data, form, own in zip(results, row.forms, shapes, strict=True):
        if form.axes:
            fitting = [
                size for i, (_, size) in enumerate(whole.capacities) if (own[:, 0] <= np.array(table)[:, i]).all()
            ]
            sizes = K.gather(jnp.asarray(own), branch)
            rows = _as_rows(data, sizes, min(fitting, default=data.size), axes=form.axes[-1] + 1)
            pieces.append(Piece(branch >= 0, rows))
        else:
            pieces.append(Piece(branch >= 0, data))
    return pieces
