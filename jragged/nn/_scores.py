"""Traces a user's `score_mod`, so that a kernel can hold it as a parameter and its arrays as operands."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.extend.core import subjaxprs

from jragged._core import jaxprs, lowering
from jragged._dispatch.closures import HashableJaxpr

ScoreMod = Callable[[Array, Array, Array, Array, Array], Any]


class TracedScoreMod(HashableJaxpr):
    """A `score_mod` whose first arguments are the arrays that it closed over."""

    def __call__(self, *arguments: Array) -> Array:
        [score] = jaxprs.eval_jaxpr(self.jaxpr, arguments, _bind_varying, inline=jaxprs.is_plain_call)
        return score


def _bind_varying(equation: jaxprs.Equation, operands: list[Any]) -> list[Any]:
    """The results for operands that may vary over other `shard_map` axes than they did in the trace.

    A kernel makes all its operands vary together, so the casts in the trace are dropped, and made again where needed.
    """
    operands = lowering.vary_together(*operands)
    return operands if equation.primitive.name == "pvary" else jaxprs.bind(equation, operands)


def _uses_ragged_ops(jaxpr: Any) -> bool:
    is_here = any(equation.primitive.name.startswith("jragged_") for equation in jaxpr.eqns)
    return is_here or any(map(_uses_ragged_ops, subjaxprs(jaxpr)))


def trace(op: str, score_mod: ScoreMod, dtype: Any) -> tuple[TracedScoreMod, list[Any]]:
    """`score_mod` for scores of `dtype`, and the arrays that it closes over."""
    if not callable(score_mod):
        raise TypeError(
            f"jragged.{op}: score_mod must be a function of (score, row, head, query_position, key_position), "
            f"but is {type(score_mod).__name__}. To add a bias, index it inside such a function."
        )

    def modified(*scalars: Array) -> Array:
        score = score_mod(*scalars)
        if score is None or jnp.ndim(score) or not jnp.issubdtype(jnp.result_type(score), jnp.floating):
            raise TypeError(
                f"jragged.{op}: score_mod must return one float, but gave {score!r}. "
                "To mask, return jnp.where(is_visible, score, -jnp.inf)."
            )
        return jnp.asarray(score, dtype)

    traced = jax.make_jaxpr(modified)(jax.ShapeDtypeStruct((), dtype), *[jax.ShapeDtypeStruct((), jnp.int32)] * 4)
    if _uses_ragged_ops(traced.jaxpr):
        raise TypeError(
            f"jragged.{op}: score_mod runs for every pair of tokens, and cannot call jragged there. Do that work "
            "before the call. To read an item of a Ragged x, write x.values[x.offsets[row] + position]."
        )
    return TracedScoreMod(traced.jaxpr), list(traced.consts)
