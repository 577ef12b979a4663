"""Decides when `jax.export` must be refused, because a failure would leave no mark that can be told from a result.

Ops hand on, while they are traced, whether a check comes before them. That knowledge is lost where JAX rebuilds a
`Ragged`: after `jax.vmap`, an inner `jit`, a loop or a branch. So lowering notes the checks that lie in such places,
and any later `Ragged` of unknown origin is taken to come from there.
"""

from __future__ import annotations

from typing import Literal, TypeAlias

from jax.core import ShapedArray
from jax.extend.mlir import ir

from jragged._core import dtypes
from jragged._core.identities import IdentityMap

AfterCheck: TypeAlias = Literal["yes", "no", "unknown"]
"""Whether an array is computed from something that a check of its own program can poison."""

_has_inner_check = IdentityMap[bool]()
"""By MLIR context, of which each lowering makes its own."""


def note_check(*, is_mapped: bool) -> None:
    """Note a check that is being lowered for export."""
    place = ir.InsertionPoint.current.block.owner.operation
    if is_mapped or place.name != "func.func" or ir.StringAttr(place.attributes["sym_name"]).value != "main":
        _has_inner_check.set(ir.Context.current, True)


def require_mark(result: ShapedArray, after_check: AfterCheck) -> None:
    """Refuse to export a dense result that a check can poison, unless it has NaN to show that."""
    if after_check == "no" or dtypes.is_inexact(result.dtype):
        return
    if after_check == "yes" or _has_inner_check.get(ir.Context.current):
        raise ValueError(
            f"jragged: jax.export cannot take this function, because it computes {result.dtype}{list(result.shape)} "
            "after a run-time check. Exported code cannot raise, and integers and booleans have no NaN to show a "
            "failure. Export jragged.checked(f), which returns the failure, or export under "
            "jragged.options(checks=False)."
        )
