"""Follows what is known about values through the steps of attention, so that its last product can use the kernel.

A hint only ever adds a faster way. When a step is not understood the hint is dropped, and the general way remains.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

from jragged._vmap.interpreter.equations import Equation
from jragged._vmap.interpreter.values import TIDY, Constant, Value
from jragged._vmap.sizes import is_length

Labels = tuple[Any, ...]
"""A name for each axis of a value, or None where it is constant along that axis."""

# A logit this low has no weight beside any that a model computes.
_MASKED = -1e30


class Ordering(NamedTuple):
    """The position on the axis labelled "later", or whether that is at least the position on the one "earlier"."""

    labels: Labels


class Scores(NamedTuple):
    """The dot products of the items of two values with the axes `operand_labels`.

    Attributes:
        precision: That of the product.
        factors: Shared scalars, each with whether it divides the scores rather than multiplies them.
        causal: The label of the queries, if each sees only the keys up to its own position.
        softmax: The label of the keys, once the scores are normalised over them.
    """

    labels: Labels
    operands: tuple[Value, Value]
    operand_labels: tuple[Labels, Labels]
    precision: Any
    factors: tuple[tuple[Value, bool], ...] = ()
    causal: Any = None
    softmax: Any = None


def _is(x: Value, number: Any) -> bool:
    return isinstance(x.hint, Constant) and bool(x.hint.number == number)


def _rearranged(eqn: Equation, x: Value) -> Any:
    if not isinstance(x.hint, (Ordering, Scores)):
        return x.hint
    labels: dict[int, Any]
    if eqn.name == "transpose":
        labels = dict(enumerate(x.hint.labels[axis] for axis in eqn.params["permutation"]))
    elif eqn.name == "broadcast_in_dim":
        labels = dict(zip(eqn.params["broadcast_dimensions"], x.hint.labels, strict=True))
    else:
        old, new = ([(axis, size) for axis, size in enumerate(shape) if size != 1] for shape in (x.shape, eqn.shape))
        only_moves_ones = [size for _, size in old] == [size for _, size in new]
        also_transposes = eqn.name == "reshape" and eqn.params["dimensions"]
        if also_transposes or not only_moves_ones:
            return None
        labels = {to: x.hint.labels[axis] for (axis, _), (to, _) in zip(old, new, strict=True)}
    if isinstance(x.hint, Scores) and math.prod(x.shape) != math.prod(eqn.shape):
        return None
    return x.hint._replace(labels=tuple(labels.get(axis) for axis in range(len(eqn.shape))))


def _masked(mask: Value, hidden: Value, shown: Value) -> Any:
    if not isinstance(mask.hint, Ordering):
        return shown.hint if _is(mask, True) and shown.hint is not TIDY else None
    if _is(hidden, False) and _is(shown, True) and shown.dtype == np.bool_:
        return mask.hint
    scores = shown.hint
    if isinstance(scores, Scores) and scores.causal is None and scores.softmax is None:
        if isinstance(hidden.hint, Constant) and float(hidden.hint.number.real) <= _MASKED:
            if {mask.hint.labels.index("later"), mask.hint.labels.index("earlier")} == set(shown.axes):
                return scores._replace(causal=scores.labels[mask.hint.labels.index("later")])
    return None


def _combined(eqn: Equation, a: Value, b: Value) -> Any:
    if eqn.name in ("ge", "le") and all(isinstance(x.hint, Ordering) and x.dtype == np.int32 for x in (a, b)):
        later, earlier = (x.hint.labels.index("later") for x in ((a, b) if eqn.name == "ge" else (b, a)))
        names = {later: "later", earlier: "earlier"}
        return Ordering(tuple(map(names.get, range(len(eqn.shape))))) if later != earlier else None
    for x, other in ((a, b), (b, a))[: 1 if eqn.name == "div" else 2]:
        if isinstance(x.hint, Ordering) and (
            (eqn.name == "add" and _is(other, 0)) or (eqn.name == "and" and x.dtype == np.bool_ and _is(other, True))
        ):
            return x.hint
        if isinstance(x.hint, Scores) and eqn.name in ("mul", "div") and x.hint.causal is x.hint.softmax is None:
            if not other.mapped and other.data.size == 1:
                return x.hint._replace(factors=(*x.hint.factors, (other, eqn.name == "div")))
    return None


def _hint(eqn: Equation, operands: Sequence[Value], result: Value) -> Any:
    match eqn.name, operands:
        case "iota", _ if is_length(eqn.shape[axis := eqn.params["dimension"]]) and eqn.dtype == np.int32:
            return Ordering(tuple("later" if i == axis else None for i in range(len(eqn.shape))))
        case "transpose" | "broadcast_in_dim" | "reshape" | "squeeze", [x] if len(x.axes) == len(result.axes):
            return _rearranged(eqn, x) if x.mapped == result.mapped else None
        case "convert_element_type", [x] if x.dtype == eqn.dtype:
            return x.hint
        case "convert_element_type", [x] if isinstance(x.hint, Constant) and jnp.can_cast(x.dtype, eqn.dtype):
            return Constant(x.hint.number.astype(eqn.dtype))
        case "select_n", [mask, hidden, shown] if mask.dtype == np.bool_:
            return _masked(mask, hidden, shown)
        case "add" | "and" | "mul" | "div" | "ge" | "le", [a, b]:
            return _combined(eqn, a, b)
    return None


def follow(eqn: Equation, operands: Sequence[Value], result: Value) -> Value:
    """`result`, with what the hints of the `operands` say about it."""
    if result.hint is not None or (operands and not any(x.hint for x in operands)):
        return result
    hint = _hint(eqn, operands, result)
    return result if hint is None else result.hinted(hint)
