"""Nodes as other kinds and dtypes, with the results that XLA gives for values out of range."""

from __future__ import annotations

import jax.numpy as jnp
import numpy as np

from jragged._fuse.graph import (
    BOOL,
    DOUBLE,
    DTYPES,
    HELD_WIDER,
    KINDS,
    LONG,
    Node,
    bits_of,
    cast,
    constant,
    from_bits,
    intrinsic,
    where,
)


def converted(x: Node, kind: str) -> Node:
    """`x` as another kind. Floats saturate, integers wrap, and NaN becomes the integer 0."""
    if x.kind == kind:
        return x
    if kind == BOOL:
        return x.differs(0)
    if x.kind == BOOL:
        return where(x, constant(1, kind), 0)
    gives_float = DTYPES[kind].kind == "f"
    if x.is_float and not gives_float:
        bounds = np.iinfo(DTYPES[kind])
        outside = where(x > 0, bounds.max, where(x < 0, constant(bounds.min, kind), 0))
        return where(intrinsic("fabs", x) < -float(bounds.min), cast("fptosi", x, kind), outside)
    if x.op == "constant":
        with np.errstate(all="ignore"):
            return constant(x.number, kind)
    if x.is_float:
        return cast("fpext" if kind == DOUBLE else "fptrunc", x, kind)
    if gives_float:
        return cast("sitofp", x, kind)
    return cast("sext" if kind == LONG else "trunc", x, kind)


def _rounded_to_bfloat16(x: Node) -> Node:
    """It is the upper half of a float. A tie goes to the even one."""
    bits = bits_of(x)
    return where(x.differs(x), x, from_bits((bits + 0x7FFF + ((bits >> 16) & 1)) & -0x10000))


def _rounded_to_float16(x: Node) -> Node:
    """Adding a number 2 ** 13 times as large pushes out the 13 bits that it lacks. Only some processors can convert."""
    size = intrinsic("fabs", x)
    normal = where(size < 2.0**-14, 2.0**-14, where(size > 2.0**16, 2.0**16, size))
    addend = from_bits(bits_of(normal) & 0x7F800000) * 2**13
    rounded = (size + addend) - addend
    return intrinsic("copysign", where(rounded > 65504, np.inf, rounded), x)


def narrowed(x: Node, dtype: np.dtype) -> Node:
    """`x` as a value of `dtype`. If that is held in a wider kind, it is rounded or wrapped as the dtype would be."""
    x = converted(x, KINDS[dtype])
    if dtype not in HELD_WIDER:
        return x
    if x.op == "constant":
        with np.errstate(all="ignore"):
            return constant(np.asarray(x.number).astype(dtype), x.kind)
    if x.is_float:
        return _rounded_to_bfloat16(x) if dtype == jnp.bfloat16 else _rounded_to_float16(x)
    if dtype.kind == "u":
        return x & np.iinfo(dtype).max
    spare_bits = 32 - 8 * dtype.itemsize
    return (x << spare_bits) >> spare_bits


def saturated(x: Node, dtype: np.dtype) -> Node:
    """As `narrowed`, but an integer out of range becomes the nearest in range."""
    if dtype not in HELD_WIDER or dtype.kind not in "iu":
        return narrowed(x, dtype)
    x = converted(x, KINDS[dtype])
    bounds = np.iinfo(dtype)
    return where(x < bounds.min, bounds.min, where(x > bounds.max, bounds.max, x))


def as_dtype(x: Node, dtype: np.dtype) -> Node:
    """`lax.convert_element_type`."""
    return saturated(x, dtype) if x.is_float else narrowed(x, dtype)
