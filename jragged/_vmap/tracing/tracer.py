"""The tracer that a row function gets for its arrays.

JAX refuses `row[mask]` and `row[n - 1]` before they make any equation, and makes `row[i]` into the same equation as a
slice that is clamped. Only the array itself sees what was written. So `f` runs under a `RowTrace`, which wraps each
tracer of the jaxpr that is being built in a `Row`, and hands every operation on unchanged.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax import Array
from jax.extend.core import set_current_trace

from jragged._core.jax_internals import tracing as jax_tracing
from jragged._vmap.tracing import indexing
from jragged._vmap.tracing.lengths import current_notes


class _At:
    """`array.at`, for keys that hold lengths."""

    def __init__(self, at: Any) -> None:
        self._at = at

    def __getitem__(self, key: Any) -> Any:
        return self._at[indexing.with_arrays(key)]


class Indexable(jax.core.Tracer):
    """A tracer whose keys mean what `indexing` says."""

    __slots__ = ()

    def __getitem__(self, key: Any) -> Any:
        if not isinstance(self.aval, jax.core.ShapedArray):
            return super().__getitem__(key)
        return indexing.get_item(self, key)  # type: ignore[arg-type]

    @property
    def at(self) -> Any:
        return _At(super().at)


class Row(Indexable):
    """Stands for a tracer of the row function's jaxpr."""

    __slots__ = ("inner",)

    def __init__(self, trace: RowTrace, inner: jax.core.Tracer) -> None:
        super().__init__(trace, inner.aval)
        self.inner = inner

    def get_referent(self) -> Any:
        return self.inner.get_referent()


class RowTrace(jax_tracing.Interposer):
    """Stands over the trace that builds the jaxpr."""

    def __init__(self) -> None:
        super().__init__()
        self._notes = current_notes()

    def wrap(self, value: Any) -> Any:
        return Row(self, value) if isinstance(value, jax.core.Tracer) else value

    def unwrap(self, value: Any) -> Any:
        return value.inner if jax_tracing.belongs_to(value, self) else value

    def route(self, bind: Callable[..., Any], operands: Sequence[Any], *, can_repeat: bool) -> Any:
        with set_current_trace(self.parent_trace):
            if can_repeat:
                results = bind(*map(self.unwrap, operands))
            else:
                # In a jaxpr of its own, any `Row` that the function closes over is a constant, and can be unwrapped.
                traced, shapes = jax.make_jaxpr(lambda: bind(*operands), return_shape=True)()
                found = jax.core.eval_jaxpr(traced.jaxpr, [*map(self.unwrap, traced.consts)])
                results = jax.tree.unflatten(jax.tree.structure(shapes), found)
        self._notes.unproven = None
        return jax.tree.map(self.wrap, results)


def call_on_rows(function: Callable[..., Any], arrays: Sequence[Array]) -> Any:
    """`function(*arrays)` under a `RowTrace`. The arrays are tracers of the current trace."""
    trace = RowTrace()
    try:
        with set_current_trace(trace):
            return jax.tree.map(trace.unwrap, function(*map(trace.wrap, arrays)))
    finally:
        trace.invalidate()
