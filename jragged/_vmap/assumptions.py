"""Tests at first use that this JAX behaves as `jragged.vmap` assumes.

A private name that has moved makes the import fail. But one whose meaning has changed could give wrong answers, so a
few small functions are traced here, whose outcome rests on those meanings. Nothing is compiled.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax import Array, lax

from jragged._core import jax_internals
from jragged._core.jax_internals import dimensions
from jragged._core.jax_internals.dimensions import expression_of
from jragged._vmap.tracing.attempts import Leaf, Success, Tracing
from jragged._vmap.tracing.lengths import Undecided, depth
from jragged._vmap.tracing.regions import Region
from jragged._vmap.tracing.tracer import call_on_rows


def _attempt(f: Callable[[Array], Any]) -> Any:
    def function(*arrays: Array) -> Any:
        return call_on_rows(lambda row, number: (f(row), {}), arrays)

    tracing = Tracing(function, [Leaf(0, (), np.dtype(np.float32))], given=1, max_length=None, axis_env=())
    return tracing.attempt(Region(("n",), (0,), depth=depth()))


def _require(holds: bool, assumption: str) -> None:
    if not holds:
        raise RuntimeError(f"it is no longer true that {assumption}")


def self_test() -> None:
    """Raise unless the assumptions hold."""
    [n] = jax.export.symbolic_shape("n", constraints=["n <= 5"])
    _require(expression_of(2 * n**2 - 1) == ("Sub", ("Mult", 2, ("Pow", "n", 2)), 1), "a size prints as Python")
    _require(expression_of(dimensions.at_most_one(n)) == ("min", "n", 1), "a size can be left unsimplified")
    _require(dimensions.bounds(2 * n - 1) == (1, 9), "a size has known bounds")

    asking = _attempt(jax.jit(lambda row: lax.neg(row).shape[0] == 2))
    _require(isinstance(asking, Undecided), "a length keeps its class in every array that has it")

    indexing = _attempt(lambda row: lax.slice_in_dim(row, 0, None)[row.shape[0] - 1])
    _require(isinstance(indexing, Success), "JAX's machinery can be told from its array functions")
    names = [equation.primitive.name for equation in indexing.closed.jaxpr.eqns]
    _require(names[-1] == "gather", "a tracer sees the key that it is indexed with")

    scan = jax.make_jaxpr(lambda a: lax.scan(lambda carry, _: (lax.add(carry, a), None), a, length=2))(np.float32(0))
    _require(jax_internals.scan_counts(scan.eqns[-1].params) == (1, 1), "a scan lists its constants and its carry")
