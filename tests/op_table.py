"""One table of the ops, each with a NumPy oracle that shares no code with the library. A new op adds a line.

`op.fn(x)` can be traced for any lengths up to `MAX_LENGTH`, and `op.oracle(rows)` gives the same from a list of NumPy
rows. An op that works inside rows also takes the ragged axis, so `op.fn(stack, 2)` and `op.fn(nested, 2)` work.
"""

import dataclasses
import itertools
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np

import jragged as jrg

MAX_LENGTH = 6
LENGTHS = (3, 0, 6, 1, 4, 0)
CAPACITY = 20
ROOM = 160  # Enough for the tuples of rows that fit CAPACITY and MAX_LENGTH.


@dataclasses.dataclass(frozen=True)
class Op:
    """One call of the library.

    Attributes:
        name: Unique, and starts with the public name that it covers.
        call: `call(x, axis)` if the op works inside rows, and otherwise `call(x)`.
        reference: The result for one NumPy row if the op works inside rows, and otherwise for the list of all.
        inside_rows: Each row's result depends on that row alone, so stacks and nested rows are accepted.
        differentiable: Gradients flow from the result to float values.
        moves: Items are only moved, so they may be records or rows themselves.
        items: Item axes are accepted.
        kinds: The kinds of dtype accepted: bool, int, unsigned, float, complex.
        dense: A `jnp` function of one row whose result has the right dtype. None means the input's.
        min_rows: The fewest rows that the call makes sense for.
    """

    name: str
    call: Callable
    reference: Callable
    inside_rows: bool = True
    differentiable: bool = True
    moves: bool = False
    items: bool = True
    kinds: str = "biufc"
    dense: Callable | None = None
    min_rows: int = 0

    def fn(self, x, axis=1):
        return self.call(x, axis) if self.inside_rows else self.call(x)

    def oracle(self, rows, item=()):
        if self.inside_rows:
            return [self.reference(row) for row in rows]
        return self.reference(_Rows(rows, item))

    def __str__(self):
        return self.name


class _Rows(list):
    """Rows that know their item shape even when there are none."""

    def __init__(self, rows, item):
        super().__init__(rows)
        self.flat = np.concatenate(rows) if rows else np.zeros((0, *item))

    def column(self, i):
        return np.concatenate([self.flat[:0], *(row[i : i + 1] for row in self)])


def _bound(row, upper):
    if row.dtype.kind == "b":
        return upper
    if row.dtype.kind in "iu":
        return np.iinfo(row.dtype).max if upper else np.iinfo(row.dtype).min
    return np.inf if upper else -np.inf


def _or(fill, function, least=1):
    return lambda row: function(row) if len(row) >= least else np.full(row.shape[1:], fill)


def _max(row):
    return row.max(0, initial=_bound(row, False))


def _min(row):
    return row.min(0, initial=_bound(row, True))


def _logsumexp(row):
    return np.log(np.exp(row * np.float64(1)).sum(0)) if len(row) else np.full(row.shape[1:], -np.inf)


def _descending(row):
    """Stable: equal elements keep their order."""
    return len(row) - 1 - np.argsort(row[::-1], axis=0, kind="stable")[::-1]


def _padded(row, fill, left=False):
    padding = np.full((MAX_LENGTH - len(row), *row.shape[1:]), fill, row.dtype)
    return np.concatenate([padding, row] if left else [row, padding])


def _reduction(name, reference, *, label="", dense=None, kinds="biufc", differentiable=True, **options):
    namesake = dense or getattr(jnp, name)
    return Op(
        name + label,
        lambda x, axis: getattr(jrg, name)(x, axis, **options),
        reference,
        dense=namesake,
        kinds=kinds,
        differentiable=differentiable,
    )


def _across(name, call, reference, **flags):
    return Op(name, call, reference, inside_rows=False, **flags)


def _move(name, call, reference, **flags):
    return Op(name, call, reference, moves=True, **flags)


def _move_rows(name, call, reference, **flags):
    return Op(name, call, reference, moves=True, inside_rows=False, **flags)


def _at(axis, key):
    return (slice(None),) * axis + (key,)


def _slice(start, stop, step=None):
    key = slice(start, stop, step)
    return _move(f"getitem[{start}:{stop}:{step}]", lambda x, axis: x[_at(axis, key)], lambda row: row[key])


def _tuples(tuples, member):
    return lambda row: row[[indices[member] for indices in tuples(range(len(row)))]]


def _updated(row, key, function):
    row = row.copy()
    row[key] = function(row[key])
    return row


def _decay(a, b):
    return a[0] * b[0], a[1] * b[0] + b[1]


def _decayed(row):
    return list(itertools.accumulate(row, lambda h, b: h * np.cos(b) + b))


def _fixed(dtype):
    return lambda row: jnp.zeros((), dtype)


def _columns(function):
    return lambda rows: [function(rows.column(i)) for i in range(MAX_LENGTH)]


def _row_of_column_max(rows):
    def one(i):
        owners = np.array([n for n, row in enumerate(rows) if len(row) > i])
        return owners[rows.column(i).argmax(0)] if len(owners) else np.full(rows.flat.shape[1:], -1)

    return [one(i) for i in range(MAX_LENGTH)]


@jax.jit
def _last(offsets):
    return offsets[1:] - 1


def _trues(x):
    return jrg.ones_like(jrg.positions(x, 1), dtype=bool)


DISCRETE = {"differentiable": False}

ELEMENTWISE = [
    Op("exp", lambda x, _: jrg.exp(x), lambda r: np.exp(r * 1.0), dense=jnp.exp),
    Op("multiply", lambda x, _: x * x, lambda r: r * r),
    Op("pow", lambda x, _: x**3, lambda r: r**3, kinds="iufc"),
    Op("subtract_row_mean", lambda x, a: x - x.mean(a, keepdims=True), lambda r: r - r.sum(0) / max(len(r), 1),
       kinds="fc"),
    Op("greater", lambda x, _: x > 1, lambda r: r > 1, kinds="iuf", dense=_fixed(bool), **DISCRETE),
    Op("where", lambda x, _: jrg.where(x > 1, x, 2 * x), lambda r: np.where(r > 1, r, 2 * r), kinds="iuf"),
    Op("clip", lambda x, _: jrg.clip(x, 0, 1), lambda r: np.clip(r, 0, 1), kinds="iuf"),
    Op("astype", lambda x, _: x.astype(np.int16), lambda r: r.astype(np.int16), kinds="biuf", dense=_fixed(np.int16),
       **DISCRETE),
    Op("map_elements", lambda x, _: jrg.map_elements(lambda a, b: jnp.sin(a) * b, x, x), lambda r: np.sin(r) * r,
       kinds="fc"),
    Op("full_like", lambda x, _: jrg.full_like(x, 1), np.ones_like, **DISCRETE),
]  # fmt: skip

REDUCTIONS = [
    _reduction("sum", lambda r: r.sum(0)),
    _reduction("sum", lambda r: r.sum(0, keepdims=True) + 2, label="_initial_keepdims", initial=2, keepdims=True),
    _reduction("prod", lambda r: r.prod(0)),
    _reduction("max", _max, kinds="biuf"),
    _reduction("min", _min, kinds="biuf"),
    _reduction("max", lambda r: r.max(0, initial=1), label="_initial", kinds="iuf", initial=1),
    _reduction("mean", _or(np.nan, lambda r: r.mean(0))),
    _reduction("mean", _or(7, lambda r: r.mean(0)), label="_fill", fill_value=7),
    _reduction("var", _or(np.nan, lambda r: r.var(0))),
    _reduction("std", _or(0, lambda r: r.std(0, ddof=1), 2), label="_ddof_fill", ddof=1, fill_value=0),
    _reduction("any", lambda r: r.any(0), **DISCRETE),
    _reduction("all", lambda r: r.all(0), **DISCRETE),
    _reduction("count_nonzero", lambda r: (r != 0).sum(0), **DISCRETE),
    _reduction("argmax", _or(-1, lambda r: r.argmax(0)), kinds="biuf", **DISCRETE),
    _reduction("argmin", _or(-1, lambda r: r.argmin(0)), kinds="biuf", **DISCRETE),
    _reduction("logsumexp", _logsumexp, dense=jax.nn.logsumexp),
    _reduction("median", _or(np.nan, lambda r: np.median(r * 1.0, 0)), kinds="biuf"),
    Op("quantile", lambda x, a: jrg.quantile(x, 0.3, a), _or(np.nan, lambda r: np.quantile(r * 1.0, 0.3, 0)),
       kinds="biuf", dense=jnp.median),
    _across("sum_all", jrg.sum, lambda rows: rows.flat.sum(), dense=jnp.sum),
    _across("var_all", jrg.var, lambda rows: _or(np.nan, np.var)(rows.flat.ravel()), dense=jnp.var),
    _across("argmax_all", jrg.argmax, lambda rows: _or(-1, np.argmax)(rows.flat.ravel()), kinds="biuf",
            dense=jnp.argmax, **DISCRETE),
    _across("max_rows_and_lengths", lambda x: x.max((0, 1)), lambda rows: _max(rows.flat), kinds="biuf"),
    _across("mean_columns", lambda x: x.mean(0, max_length=MAX_LENGTH), _columns(_or(np.nan, lambda c: c.mean(0))),
            dense=jnp.mean),
    _across("argmax_columns", lambda x: x.argmax(0, max_length=MAX_LENGTH), _row_of_column_max, kinds="biuf",
            dense=jnp.argmax, **DISCRETE),
]  # fmt: skip

INSIDE_ROWS = [
    Op("softmax", jrg.softmax, lambda r: np.exp(r - _logsumexp(r)), kinds="iuf", dense=jnp.exp),
    Op("log_softmax", jrg.log_softmax, lambda r: r - _logsumexp(r), kinds="iuf", dense=jnp.exp),
    Op("cumsum", jrg.cumsum, lambda r: r.cumsum(0), dense=jnp.cumsum),
    Op("cumsum_reverse", lambda x, a: jrg.cumsum(x, a, reverse=True), lambda r: r[::-1].cumsum(0)[::-1],
       dense=jnp.cumsum),
    Op("cumprod", jrg.cumprod, lambda r: r.cumprod(0), dense=jnp.cumprod),
    Op("cummax", jrg.cummax, np.maximum.accumulate, kinds="biuf"),
    Op("cummin", jrg.cummin, np.minimum.accumulate, kinds="biuf"),
    Op("associative_scan", lambda x, a: jrg.associative_scan(_decay, (jrg.cos(x), x), a)[1], _decayed, kinds="f"),
    Op("associative_scan_reverse", lambda x, a: jrg.associative_scan(_decay, (jrg.cos(x), x), a, reverse=True)[1],
       lambda r: _decayed(r[::-1])[::-1], kinds="f"),
    Op("diff", jrg.diff, lambda r: np.diff(r, axis=0)),
    Op("diff_twice", lambda x, a: jrg.diff(x, a, n=2), lambda r: np.diff(r, 2, axis=0)),
    Op("positions", jrg.positions, lambda r: np.arange(len(r)), dense=_fixed(np.int32), **DISCRETE),
    Op("sort", jrg.sort, lambda r: np.sort(r, axis=0)),
    Op("sort_descending", lambda x, a: jrg.sort(x, a, descending=True), lambda r: np.sort(r, axis=0)[::-1]),
    Op("argsort", jrg.argsort, lambda r: np.argsort(r, axis=0, kind="stable"), dense=jnp.argsort, **DISCRETE),
    Op("argsort_descending", lambda x, a: jrg.argsort(x, a, descending=True), _descending, dense=jnp.argsort,
       **DISCRETE),
    Op("top_k_values", lambda x, a: jrg.top_k(x, 2, a)[0], lambda r: np.sort(r, axis=0)[::-1][:2], kinds="biuf"),
    Op("top_k_positions", lambda x, a: jrg.top_k(x, 2, a)[1], lambda r: _descending(r)[:2], kinds="biuf",
       dense=_fixed(np.int32), **DISCRETE),
    Op("unique", jrg.unique, lambda r: np.unique(r, axis=0) if len(r) else r),
    Op("searchsorted", lambda x, a: jrg.searchsorted(jrg.sort(x, a), x, side="right"),
       lambda r: np.searchsorted(np.sort(r), r, side="right"), items=False, kinds="biuf", dense=_fixed(np.int32),
       **DISCRETE),
    Op("searchsorted_scalar", lambda x, a: jrg.searchsorted(jrg.sort(x, a), 1), lambda r: (r < 1).sum(), items=False,
       kinds="iuf", dense=_fixed(np.int32), **DISCRETE),
]  # fmt: skip

SELECTIONS = [
    _slice(1, None),
    _slice(None, -1),
    _slice(-2, 0, -2),
    _move("flip", jrg.flip, lambda r: r[::-1]),
    _move("roll", lambda x, a: jrg.roll(x, -4, a), lambda r: np.roll(r, -4, axis=0)),
    _move("filter", lambda x, a: x[jrg.positions(x, a) % 3 != 1], lambda r: r[np.arange(len(r)) % 3 != 1]),
    _move("take_along_axis", lambda x, a: jrg.take_along_axis(x, -1 - jrg.positions(x, a), a), lambda r: r[::-1]),
    Op("take_fill", lambda x, a: jrg.take(x, 1, a, fill_value=1), _or(1, lambda r: r[1], 2)),
    Op("take_vector_fill", lambda x, a: jrg.take(x, np.array([-1, 0, 0]), a, fill_value=0),
       lambda r: r[[-1, 0, 0]] if len(r) else np.zeros((3, *r.shape[1:]))),
    Op("take_table", lambda x, a: jrg.take(np.arange(MAX_LENGTH, dtype=np.int32) * 10, jrg.positions(x, a), 0),
       lambda r: np.arange(len(r)) * 10, dense=_fixed(np.int32), **DISCRETE),
    Op("at_set", lambda x, a: x.at[_at(a, slice(1, None, 2))].set(1),
       lambda r: _updated(r, slice(1, None, 2), np.ones_like)),
    Op("at_add", lambda x, a: x.at[_at(a, slice(1, None))].add(x[_at(a, slice(None, -1))]),
       lambda r: _updated(r, slice(1, None), lambda part: part + r[:-1])),
    Op("at_max", lambda x, a: x.at[jrg.positions(x, a) > 0].max(1),
       lambda r: _updated(r, slice(1, None), lambda part: np.maximum(part, 1)), kinds="iuf"),
    _move_rows("getitem_rows", lambda x: x[1::2], lambda rows: rows[1::2]),
    _move_rows("take_rows", lambda x: jrg.take(x, np.array([2, -2, 0]), 0), lambda rows: [rows[2], rows[-2], rows[0]],
               min_rows=5),
    _move_rows("flip_rows", lambda x: jrg.flip(x, 0), lambda rows: rows[::-1]),
    _move_rows("roll_rows", lambda x: jrg.roll(x, 1, 0), lambda rows: rows[-1:] + rows[:-1]),
]  # fmt: skip

RESHAPES = [
    _move("concatenate", lambda x, a: jrg.concatenate([x, jrg.flip(x, a)], a), lambda r: np.concatenate([r, r[::-1]])),
    _move_rows("concatenate_rows", lambda x: jrg.concatenate([x, x[:, 1:]]), lambda rows: rows + [r[1:] for r in rows]),
    Op("append", lambda x, a: jrg.append(x, x.max(a), a, capacity=ROOM), lambda r: np.concatenate([r, _max(r)[None]]),
       kinds="biuf"),
    _move("windows", lambda x, a: jrg.windows(x, 2, a), lambda r: [r[i : i + 2] for i in range(len(r) - 1)]),
    *(
        _move(f"combinations_{k}_{i}", lambda x, a, k=k, i=i: jrg.combinations(x, k, a, capacity=ROOM)[i],
              _tuples(lambda n, k=k: itertools.combinations(n, k), i))
        for k, i in [(2, 0), (2, 1), (3, 1)]
    ),
    *(
        _move(f"cartesian_{i}", lambda x, a, i=i: jrg.cartesian(x, x, a, capacity=ROOM)[i],
              _tuples(lambda n: itertools.product(n, n), i))
        for i in (0, 1)
    ),
    _move("cartesian_nested", lambda x, a: jrg.cartesian(x, x, a, nested=True, capacity=ROOM)[1],
          lambda r: [r for _ in r]),
    _move_rows("unflatten_flatten", lambda x: jrg.flatten(jrg.unflatten(x, np.array([2, 0, x.nrows - 2])), 2),
               lambda rows: [np.concatenate(rows[:2]), [], np.concatenate(rows[2:])], min_rows=3),
    _move_rows("stack_unstack", lambda x: jrg.unstack(jrg.stack([x[:, 1:], x]))[1], list),
]  # fmt: skip


def _holed(x):
    """NaN for each negative element."""
    return jrg.where(x < 0, jnp.nan, x)


def _by_column(function):
    return lambda row: (
        np.apply_along_axis(function, 0, row) if len(row) else np.full(row.shape[1:], function(np.zeros(0)))
    )


def _of_positives(function):
    return _by_column(lambda column: function(column[column > 0]) if (column > 0).any() else np.nan)


def _rolled(function, size, least):
    return lambda row: [
        function(row[max(i + 1 - size, 0) : i + 1], 0) if i + 1 >= least else row[i] * np.nan for i in range(len(row))
    ]


def _unique(member):
    flags = {"return_index": True, "return_inverse": True, "return_counts": True}
    return Op(
        f"unique_{member}",
        lambda x, a: jrg.unique(jrg.round(x), a, **flags)[member],
        lambda r: np.unique(np.round(r) + 0, axis=0, **flags)[member].ravel() if len(r) else [],
        kinds="iuf",
        dense=_fixed(int),
        **DISCRETE,
    )


EDGES = np.float32([-1, 0, 0.25, 1])

VERBS = [
    _move("repeat", lambda x, a: jrg.repeat(x, jrg.positions(x, a) % 3, a, capacity=ROOM),
          lambda r: np.repeat(r, np.arange(len(r)) % 3, 0)),
    _move_rows("repeat_rows", lambda x: jrg.repeat(x, 2, 0), lambda rows: [r for r in rows for _ in "ab"]),
    _move("chunk", lambda x, a: jrg.chunk(x, 3, a, step=2), lambda r: [r[i : i + 3] for i in range(0, len(r), 2)]),
    _move("split", lambda x, a: jrg.split(x, jrg.positions(x, a) % 3 == 1),
          lambda r: np.split(r, range(1, len(r), 3)) if len(r) else []),
    _move("unflatten_ragged", lambda x, a: jrg.unflatten(x, jrg.run_lengths(jrg.positions(x, a) // 4)),
          lambda r: [r[i : i + 4] for i in range(0, len(r), 4)]),
    Op("shift", lambda x, a: jrg.shift(x, 2, a, fill_value=1), lambda r: np.concatenate([np.ones_like(r[:2]), r[:-2]])),
    Op("rolling_mean", lambda x, _: jrg.rolling(x, 3, "mean", min_items=1), _rolled(np.mean, 3, 1), kinds="biuf",
       dense=jnp.mean),
    Op("rolling_max", lambda x, _: jrg.rolling(x, 2, "max", min_items=1), _rolled(np.max, 2, 1), kinds="biuf",
       dense=jnp.mean),
    Op("rolling_std", lambda x, _: jrg.nan_to_num(jrg.rolling(x, 3, "std", min_items=2)),
       lambda r: np.nan_to_num(_rolled(np.std, 3, 2)(r)), kinds="biuf", dense=jnp.mean),
    Op("interp", lambda x, a: jrg.interp(x * 2, jrg.positions(x, a).astype(x.dtype), x),
       lambda r: np.interp(r * 2, np.arange(len(r)), r) if len(r) else r, items=False, kinds="f"),
    *map(_unique, (1, 2, 3)),
    Op("isin", lambda x, a: jrg.isin(x, x[_at(a, slice(1, 3))]), lambda r: np.isin(r, r[1:3]), dense=_fixed(bool),
       **DISCRETE),
    Op("histogram", lambda x, a: jrg.histogram(x, EDGES, axis=a, weights=x), kinds="f", items=False,
       reference=lambda r: np.histogram(r, EDGES, weights=r)[0], dense=lambda r: r[0] * EDGES),
    Op("run_lengths", lambda x, a: jrg.run_lengths(x > 0), items=False, differentiable=False, kinds="iuf",
       reference=lambda r: [len([*run]) for _, run in itertools.groupby(r > 0)], dense=jnp.count_nonzero),
    Op("sum_where", lambda x, a: x.sum(a, where=x > 0), lambda r: r.sum(0, where=r > 0), kinds="iuf", dense=jnp.sum),
    Op("nanmax", lambda x, a: jrg.nanmax(_holed(x), a), _of_positives(np.max), kinds="f"),
    Op("nanmin", lambda x, a: jrg.nanmin(_holed(x), a), _of_positives(np.min), kinds="f"),
    Op("nanmean", lambda x, a: jrg.nanmean(_holed(x), a), _of_positives(np.mean), kinds="f"),
    Op("nanvar", lambda x, a: jrg.nanvar(_holed(x), a), _of_positives(np.var), kinds="f"),
    Op("nansum", lambda x, a: jrg.nansum(_holed(x), a), lambda r: r.sum(0, where=r > 0), kinds="f"),
    Op("nanstd", lambda x, a: jrg.nanstd(_holed(x), a), _of_positives(np.std), kinds="f"),
    Op("nanmedian", lambda x, a: jrg.nanmedian(_holed(x), a), _of_positives(np.median), kinds="f"),
    Op("sum_outer", lambda x, a: jrg.chunk(x, 2, a).sum(a), lambda r: [r[i::2].sum(0) for i in range(min(len(r), 2))],
       dense=jnp.sum),
    Op("pick", lambda x, a: jrg.pick(x, x.argmax(a), fill_value=1), _or(1, _max), kinds="biuf"),
    _move("getitem_nested_index", lambda x, a: jrg.take_along_axis(x, jrg.chunk(-1 - jrg.positions(x, a), 2, a), a),
          lambda r: [r[::-1][i : i + 2] for i in range(0, len(r), 2)]),
    _move("getitem_bound_a_row", lambda x, a: x[_at(a, slice((jrg.positions(x, a) % 2).sum(a), None))],
          lambda r: r[len(r) // 2 :]),
    Op("top_k_a_row", lambda x, a: jrg.top_k(x, (jrg.positions(x, a) % 2).sum(a), a)[0],
       lambda r: np.sort(r, axis=0)[::-1][: len(r) // 2], kinds="biuf"),
    Op("argcombinations", lambda x, a: jrg.argcombinations(x, 2, a, capacity=ROOM)[1],
       lambda r: np.triu_indices(len(r), 1)[1], dense=_fixed(np.int32), **DISCRETE),
    Op("at_multiply", lambda x, a: x.at[_at(a, slice(1, None))].multiply(x[_at(a, slice(None, -1))]),
       lambda r: _updated(r, slice(1, None), lambda part: part * r[:-1])),
    _across("where_records", lambda x: jrg.where(jrg.positions(x) > 0, jrg.zip({"a": x, "b": 1}), 1)["a"],
            lambda rows: [_updated(r, slice(1), np.ones_like) for r in rows]),
]  # fmt: skip


def _times(x, axis):
    """Whole times with ties and gaps."""
    return jrg.positions(x, axis) ** 2 // 3


def _in_time(function, span):
    def reference(row):
        t = np.arange(len(row)) ** 2 // 3
        return [function(row[(t > now - span) & (t <= now)], 0) for now in t]

    return reference


def _ranks(row):
    return np.array([(row < item).sum(0) + ((row == item).sum(0) + 1) / 2 for item in row])


def _position_of_positive(function):
    return _by_column(lambda c: function(np.where(c > 0, c, np.nan)) if (c > 0).any() else -1)


def _weights(x, axis):
    return (1 + jrg.positions(x, axis)).astype(x.dtype)


SERIES = [
    *(
        Op(f"rolling_{name}_by", lambda x, a, name=name: jrg.rolling(x, 3, name, by=_times(x, a)),
           _in_time(getattr(np, name), 3), kinds="biuf", dense=jnp.mean)
        for name in ("mean", "std")
    ),
    Op("pick_as_of", lambda x, a: jrg.pick(x, jrg.positions(x, a) - 1, fill_value=1),
       lambda r: np.concatenate([np.ones_like(r[:1]), r[:-1]])),
    Op("rank", jrg.rank, _ranks, kinds="biuf", dense=_fixed(float), **DISCRETE),
    Op("average", lambda x, a: jrg.average(x, a, weights=_weights(x, a), fill_value=0),
       _or(0, lambda r: np.average(r, 0, 1 + np.arange(len(r)))), kinds="iuf", dense=jnp.mean),
    Op("percentile", lambda x, a: jrg.percentile(x, 30, a), _or(np.nan, lambda r: np.percentile(r * 1.0, 30, 0)),
       kinds="biuf", dense=jnp.median),
    Op("nanquantile", lambda x, a: jrg.nanquantile(_holed(x), 0.3, a), _of_positives(lambda c: np.quantile(c, 0.3)),
       kinds="f"),
    Op("nanargmax", lambda x, a: jrg.nanargmax(_holed(x), a), _position_of_positive(np.nanargmax), kinds="f",
       dense=jnp.argmax, **DISCRETE),
    Op("nanargmin", lambda x, a: jrg.nanargmin(_holed(x), a), _position_of_positive(np.nanargmin), kinds="f",
       dense=jnp.argmax, **DISCRETE),
    Op("trapezoid", lambda x, a: jrg.trapezoid(x, _times(x, a).astype(x.dtype), axis=a),
       lambda r: np.trapezoid(r, np.arange(len(r)) ** 2 // 3, axis=0), kinds="iuf", dense=jnp.mean),
    Op("isclose", lambda x, _: jrg.isclose(x, 1, atol=0.5), lambda r: np.isclose(r, 1, atol=0.5), kinds="iufc",
       dense=_fixed(bool), **DISCRETE),
    Op("linalg.norm", lambda x, a: jrg.linalg.norm(x, axis=a), lambda r: np.linalg.norm(r, axis=0), kinds="iufc",
       dense=jnp.linalg.norm),
    Op("nn.relu", lambda x, _: jrg.nn.relu(x), lambda r: np.maximum(r, 0), kinds="f"),
    Op("nn.gelu", lambda x, _: jrg.nn.gelu(x),
       lambda r: r / 2 * (1 + np.tanh((2 / np.pi) ** 0.5 * (r + 0.044715 * r**3))), kinds="f"),
    Op("nn.silu", lambda x, _: jrg.nn.silu(x), lambda r: r / (1 + np.exp(-r)), kinds="f"),
    Op("nn.sigmoid", lambda x, _: jrg.nn.sigmoid(x), lambda r: 1 / (1 + np.exp(-r)), kinds="f"),
    Op("nn.softplus", lambda x, _: jrg.nn.softplus(x), lambda r: np.log1p(np.exp(r)), kinds="f"),
    Op("nn.one_hot", lambda x, a: jrg.nn.one_hot(jrg.positions(x, a), 3), lambda r: np.eye(len(r), 3),
       dense=_fixed(float), **DISCRETE),
]  # fmt: skip

BUILDERS = [
    _move_rows("from_lengths", lambda x: jrg.from_lengths(x.values, x.lengths), list),
    _move_rows("from_offsets", lambda x: jrg.from_offsets(x.values, x.offsets), list),
    _move_rows("from_segment_ids", lambda x: jrg.from_segment_ids(x.values, jrg.segment_ids(x), x.nrows), list),
    _move_rows("with_capacity", lambda x: x.with_capacity(ROOM), list),
    _across("from_padded", lambda x: jrg.from_padded(jrg.to_padded(x, max_length=MAX_LENGTH), lengths=x.lengths,
                                                     capacity=CAPACITY), list),
    _across("from_padded_mask", lambda x: jrg.from_padded(
        jrg.to_padded(x, max_length=MAX_LENGTH, side="left"),
        mask=jrg.padding_mask(x, max_length=MAX_LENGTH, side="left"), capacity=CAPACITY), list),
    _across("frombuffer", lambda x: jrg.frombuffer(x.values, x.lengths, starts=_last(x.offsets), strides=-1,
                                                   capacity=CAPACITY), lambda rows: [r[::-1] for r in rows]),
    _across("zip", lambda x: jrg.zip({"a": _trues(x), "b": x})["b"], list),
    _across("arange", lambda x: jrg.arange(x.lengths, capacity=CAPACITY),
            lambda rows: [np.arange(len(r)) for r in rows], dense=_fixed(int), **DISCRETE),
    _across("to_padded", lambda x: jrg.to_padded(x, max_length=MAX_LENGTH, fill_value=1, side="left"),
            lambda rows: [_padded(r, 1, left=True) for r in rows]),
    _across("padding_mask", lambda x: jrg.padding_mask(x, max_length=MAX_LENGTH),
            lambda rows: [np.arange(MAX_LENGTH) < len(r) for r in rows], dense=_fixed(bool), **DISCRETE),
]  # fmt: skip

OPS = [*ELEMENTWISE, *REDUCTIONS, *INSIDE_ROWS, *SELECTIONS, *RESHAPES, *VERBS, *SERIES, *BUILDERS]
BY_NAME = {op.name: op for op in OPS}


def kind(dtype):
    """NumPy's letter for `dtype`, with bfloat16 as a float."""
    return "f" if jnp.issubdtype(dtype, jnp.floating) else np.dtype(dtype).kind


def random_rows(lengths=LENGTHS, item=(), dtype=np.float32, seed=0):
    """NumPy rows for an oracle. Floats are distinct, exact in `dtype` and held in 64 bits; other kinds have ties."""
    rng = np.random.default_rng(seed)
    shape = (sum(lengths), *item)
    size = int(np.prod(shape))
    if kind(dtype) in "fc":
        # Odd multiples of 1/32 keep clear of the kinks at 0 and 1.
        grid = (2 * np.arange(-max(size, 32), max(size, 32)) + 1) / 32
        flat = rng.choice(grid, shape, replace=False)
        flat = flat + 1j * rng.choice(grid, shape) if kind(dtype) == "c" else flat
    else:
        flat = rng.integers(-2 if kind(dtype) == "i" else 0, 2 if kind(dtype) == "b" else 3, shape).astype(dtype)
    return [flat[start - n : start] for start, n in zip(np.cumsum(lengths, dtype=int), lengths, strict=True)]


def ragged(rows, capacity=CAPACITY, dtype=np.float32, item=()):
    """`rows` as a `Ragged` whose spare slots hold NaN, or else the dtype's largest value."""
    item = rows[0].shape[1:] if rows else item
    junk = np.nan if kind(dtype) in "fc" else True if kind(dtype) == "b" else np.iinfo(dtype).max
    values = np.full((capacity, *item), junk, dtype)
    offsets = np.cumsum([0, *map(len, rows)])
    for row, start in zip(rows, offsets, strict=False):
        values[start : start + len(row)] = row
    return jrg.from_offsets(values, offsets)


def as_lists(value):
    """A result of the library or of an oracle as nested lists and dicts of Python numbers."""
    if hasattr(value, "tolist"):
        value = value.tolist()
    if isinstance(value, dict):
        return {name: as_lists(field) for name, field in value.items()}
    return [as_lists(entry) for entry in value] if isinstance(value, (list, tuple)) else value


def assert_same(actual, expected, name="", tolerance=1e-5):
    """The same nesting and lengths, and numbers that are close or both NaN."""
    found, structure = jax.tree.flatten(as_lists(actual))
    wanted, wanted_structure = jax.tree.flatten(as_lists(expected))
    assert structure == wanted_structure, f"{name}: {as_lists(actual)} is not shaped like {as_lists(expected)}"
    np.testing.assert_allclose([n + 0.0 for n in found], [n + 0.0 for n in wanted], tolerance, tolerance, err_msg=name)
