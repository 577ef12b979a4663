"""`jragged.vmap`: its arguments, and the choice of how to run."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jragged._core import checks, dtypes, placement
from jragged._ragged import Ragged, is_ragged, stack_ndim, wrap
from jragged._ragged.dispatch import compiled
from jragged._ragged.structure import has_ragged, require_ragged
from jragged._vmap import program, sizes, tracing
from jragged._vmap.program import Plan

_OP = "vmap"


def _is_none(value: Any) -> bool:
    return value is None


def _mapped_flags(in_axes: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[bool]:
    """For each leaf of the arguments, with a `Ragged` as one leaf, whether it is mapped."""
    flags: list[bool] = []

    def add(axis: Any, tree: Any) -> None:
        flags.extend([axis is not None] * len(jax.tree.leaves(tree, is_leaf=is_ragged)))

    try:
        jax.tree.map(add, (in_axes, 0), (args, kwargs), is_leaf=_is_none)
    except ValueError:
        raise ValueError(
            f"jragged.vmap: in_axes is {in_axes!r}, which does not match the {len(args)} positional arguments. "
            "Give 0, or a tuple with an entry for each."
        ) from None
    return flags


class _Arguments:
    """The arguments of one call, with the mapped arrays grouped by their offsets."""

    def __init__(self, in_axes: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self._all, self._tree = jax.tree.flatten((args, kwargs), is_leaf=is_ragged)
        self._flags = _mapped_flags(in_axes, args, kwargs)
        mapped = [x for x, flag in zip(self._all, self._flags, strict=True) if flag]
        ragged = [require_ragged(_OP, x) for x in mapped if is_ragged(x)]
        if not ragged:
            raise TypeError("jragged.vmap: no mapped argument is a Ragged. Use jragged.asarray, or jax.vmap.")
        self.rows = (*max(ragged, key=stack_ndim).offsets.shape[:-1], ragged[0].nrows)
        self.leaves: list[tracing.Leaf] = []
        self.dense: list[Any] = []
        self._groups: list[tuple[Ragged, list[Array]]] = []
        for x in mapped:
            (self._add_ragged if is_ragged(x) else self._add_dense)(x)

    def _add_ragged(self, x: Ragged) -> None:
        if has_ragged(x.values):
            raise TypeError(
                f"jragged.vmap: rows must be arrays, but those of shape {x.shape} are ragged themselves. To map over "
                "the innermost rows, use x.with_values(jragged.vmap(f)(x.values)); or flatten an axis first."
            )
        if x.nrows != self.rows[-1]:
            raise ValueError(
                f"jragged.vmap: one argument has {self.rows[-1]} rows and another {x.nrows}. They must agree."
            )
        # Arrays with the very same offsets are known to have equal rows, so they need one length and no check.
        shares = [first.offsets is x.offsets and first.capacity == x.capacity for first, _ in self._groups]
        if not any(shares):
            self._groups.append((x, []))
        source, arrays = [*shares, True].index(True), jax.tree.leaves(x.values)
        self._groups[source][1].extend(arrays)
        self.leaves += [tracing.Leaf(source, array.shape[stack_ndim(x) + 1 :], array.dtype) for array in arrays]

    def _add_dense(self, x: Any) -> None:
        if not isinstance(x, (Array, np.ndarray)) or x.shape[: len(self.rows)] != self.rows:
            found = f"has shape {x.shape}" if hasattr(x, "shape") else f"is a {type(x).__name__}"
            raise ValueError(
                f"jragged.vmap: a mapped argument {found}, but needs an entry for each row: an array whose shape "
                f"begins with {self.rows}. To share it among the rows, give it None in in_axes."
            )
        self.dense.append(x)
        dtype = x.dtype if isinstance(x, Array) else dtypes.canonical(x.dtype)
        self.leaves.append(tracing.Leaf(None, x.shape[len(self.rows) :], dtype))

    @property
    def ragged(self) -> list[Ragged]:
        """For each source of offsets, a record of its arrays."""
        # A record's fields are sorted by name, so the names are padded to keep the order.
        return [wrap({f"{i:06}": a for i, a in enumerate(arrays)}, first.offsets) for first, arrays in self._groups]

    def call(self, f: Callable[..., Any], *arrays: Array) -> Any:
        """`f` on one row, whose mapped arrays are `arrays`."""
        supply = iter(arrays)
        leaves = [
            jax.tree.map(lambda _: next(supply), x.values if is_ragged(x) else x) if flag else x
            for x, flag in zip(self._all, self._flags, strict=True)
        ]
        args, kwargs = jax.tree.unflatten(self._tree, leaves)
        return f(*args, **kwargs)


def _fills(row: tracing.RowFunction, fill_value: Any) -> list[Any]:
    """For each result, what a skipped row gets, or None if that is not needed."""
    types = [out.aval for out in row.trace.jaxpr.outvars]
    if fill_value is None:
        return [None] * len(types)
    try:
        fills = jax.tree.leaves(jax.tree.broadcast(fill_value, row.results.unflatten(range(len(types)))))
    except ValueError:
        raise ValueError(
            f"jragged.vmap: fill_value must be one value, or have the structure of the result, {row.results}."
        ) from None
    return [
        None if sizes.length_axes(out.shape) else dtypes.as_fill(_OP, fill, out.dtype)
        for fill, out in zip(fills, types, strict=True)
    ]


@compiled
def _pair_count(offsets: dict[str, Array], *, axis_sizes: tuple[Any, ...]) -> Array:
    lengths = {name: jnp.diff(own) for name, own in offsets.items()}
    a, b = (jnp.maximum(sizes.evaluate(size, lengths), 0) for size in axis_sizes)
    a, b = jnp.broadcast_arrays(a, b)
    overflows = (a.astype(jnp.float32) * b.astype(jnp.float32)).sum(-1) > 0.99 * dtypes.MAX_SLOTS
    return jnp.where(overflows, dtypes.MAX_SLOTS, (a * b).sum(-1)).max(initial=0)


def _pair_counts(plan: Plan, ragged: Sequence[Ragged]) -> tuple[int | None, ...]:
    offsets = {name: x.offsets for name, x in zip(plan.row.symbols, ragged, strict=True)}

    def count(shape: sizes.Shape) -> int | None:
        lengths = tuple(filter(sizes.is_length, shape))
        if len(lengths) != 2 or plan.max_length is not None:
            return None
        if placement.is_traced(offsets):
            raise checks.TracedSizeError(
                f"jragged.vmap: f gives a result of shape {shape}, with two length axes, so its size depends on data "
                "that is being traced. Pass max_length=, a Python int, or reduce one of the axes inside f."
            )
        return int(jax.device_get(_pair_count(offsets, axis_sizes=lengths)))

    return tuple(count(out.aval.shape) for out in plan.row.trace.jaxpr.outvars)


def _with_given_offsets(plan: Plan, ragged: Sequence[Ragged], results: list[Any]) -> list[Any]:
    """`results`, with the arguments' own offsets where those are unchanged: they then need no check to meet again."""
    if plan.min_length > plan.skips or plan.max_length is not None or (plan.skips and len(ragged) > 1):
        return results
    names = plan.row.symbols
    given = {name: x.offsets for name, x in zip(names, ragged, strict=True) if names.count(name) == 1}
    for i, out in enumerate(plan.row.trace.jaxpr.outvars):
        if sizes.length_axes(out.aval.shape)[:1] == [0] and (own := given.get(str(out.aval.shape[0]))) is not None:
            results[i] = wrap(results[i].values, own) if own.shape == results[i].offsets.shape else results[i]
    return results


def vmap(
    f: Callable[..., Any],
    /,
    in_axes: Any = 0,
    *,
    min_length: int | None = None,
    max_length: int | None = None,
    fill_value: Any = None,
) -> Callable[..., Any]:
    """Map plain JAX code for one row over all rows, with no padding: `[f(row) for row in x]`.

    `f` is traced with a symbolic length, so it must write `row.shape[0]` and not `len(row)`. Results that have a
    length axis come back as `Ragged`, and the rest as arrays with an entry for each row. Empty rows reduce as they do
    in `jragged.sum` and its kin, and indexing one raises. A primitive that has no rule raises `NotImplementedError`.

    Args:
        f: A function of one row of each mapped `Ragged`, and one entry of each mapped array. The row of a record is a
            dict. Arguments and results may be pytrees.
        in_axes: 0 to map an argument and None to share it, as in `jax.vmap`. Keyword arguments are mapped.
        min_length: The least length that `f` may assume. A shorter row raises, unless there is a `fill_value`.
        max_length: The greatest length of any row; a longer one raises. Under `jit`, a result with two length axes
            needs it.
        fill_value: Skip the rows shorter than `min_length`, by default the empty ones. They get this in dense results,
            are empty in ragged ones, and give no gradient. One value, or a pytree like the result.

    Examples:
        >>> x = jrg.asarray([[1.0, 2.0, 6.0], [], [4.0, 5.0]])
        >>> jrg.vmap(lambda row: row - row.mean())(x).tolist()
        [[-2.0, -1.0, 3.0], [], [-0.5, 0.5]]
        >>> jrg.vmap(lambda row: row[-1] - row[0], fill_value=0)(x).tolist()
        [5.0, 0.0, 1.0]
    """
    if not callable(f):
        raise TypeError(f"jragged.vmap: f must be a function, but is {type(f).__name__}. Write jragged.vmap(f)(x).")
    in_axes = tuple(in_axes) if isinstance(in_axes, list) else in_axes
    if not all(type(axis) is int and axis == 0 for axis in jax.tree.leaves(in_axes)):
        raise ValueError(f"jragged.vmap: in_axes may hold only 0 and None, but is {in_axes!r}. Rows lie on axis 0.")
    skips = fill_value is not None
    least = int(skips) if min_length is None else dtypes.static_int(_OP, "min_length", min_length)
    most = None if max_length is None else dtypes.static_int(_OP, "max_length", max_length, least)

    @functools.wraps(f, updated=())
    def mapped(*args: Any, **kwargs: Any) -> Any:
        arguments = _Arguments(in_axes, args, kwargs)
        ragged, leaves = arguments.ragged, tuple(arguments.leaves)
        row, constants = tracing.trace(functools.partial(arguments.call, f), leaves, least)
        plan = Plan(row, tuple(leaf.source for leaf in leaves), least, most, skips)
        plan = plan._replace(pair_counts=_pair_counts(plan, ragged))
        operands = ragged, arguments.dense, constants, _fills(row, fill_value)
        if not placement.is_traced(operands) or row.has_own_derivatives:
            return row.results.unflatten(program.run_eagerly(*operands, op=_OP, plan=plan))
        results = program.run_traced(*placement.place(_OP, operands), op=_OP, plan=plan)
        return row.results.unflatten(_with_given_offsets(plan, ragged, results))

    return mapped
