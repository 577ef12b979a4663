"""What `jragged.vmap` assumes about JAX's symbolic dimensions."""

from __future__ import annotations

import ast
import functools
import math
import re
from typing import Any, TypeAlias

from jax._src import core, dtypes
from jax._src.export import shape_poly
from jax._src.numpy import einsum

Dimension: TypeAlias = shape_poly._DimExpr
"""The class of a symbolic dimension. Only a subclass can see the comparisons that code makes with a size."""


Expression: TypeAlias = "int | str | tuple[Any, ...]"
"""A number, the name of a symbol, or a tuple of an operation's name and its operands."""


def expression_of(dimension: Any) -> Expression:
    """A dimension as a tree, whose operations are `Add Sub Mult Pow USub min max floordiv mod power`.

    JAX has no public way to take a dimension apart. But it prints one as Python, save that `^` is the power.
    """
    return _parse(str(dimension)) if isinstance(dimension, Dimension) else int(dimension)


@functools.lru_cache(maxsize=1024)
def _parse(text: str) -> Expression:
    def convert(node: Any) -> Expression:
        match node:
            case ast.BinOp():
                return type(node.op).__name__, convert(node.left), convert(node.right)
            case ast.UnaryOp():
                return type(node.op).__name__, convert(node.operand)
            case ast.Call():
                return convert(node.func), *map(convert, node.args)
            case ast.Name():
                return node.id
        return node.value

    return convert(ast.parse(text.replace("^", "**"), mode="eval").body)


def recast(dimension: Any, kind: type) -> Any:
    """`dimension` as a `kind`, which is `Dimension` or a subclass. JAX's arithmetic always gives the base class."""
    return kind(dimension._sorted_terms, dimension.scope)


def bounds(dimension: Any) -> tuple[float, float]:
    """The least and the greatest value that JAX can prove for `dimension`. It is public only in newer JAX."""
    return shape_poly._bounds_decision(dimension, shape_poly.BoundsPrecision.BEST)


def common_factor(dimension: Any, number: int) -> int:
    """The greatest divisor of `number` and of all the coefficients of `dimension`. JAX does not cancel it."""
    return math.gcd(number, *(coefficient for _, coefficient in dimension._sorted_terms))


def power(base: Any, exponent: Any) -> Any:
    """`base ** exponent`. For a symbolic exponent JAX would give an int32 array, in which `2 ** n` wraps.

    Its algebra treats an operation that it does not know as one more symbol, and prints it as a call.
    """
    if not isinstance(exponent, Dimension):
        return base ** max(exponent, 0)
    return Dimension._from_operation("power", base, exponent, scope=exponent.scope)


def at_most_one(symbol: Any) -> Any:
    """`min(symbol, 1)`, left as it is. `jax.core.min_dim` would make it 1, which is wrong for an empty row."""
    return Dimension._from_operation("min", symbol, 1, scope=symbol.scope)


def is_uneven_reshape(error: Exception) -> bool:
    """Whether `error` says that the size for a -1 in a shape cannot be shown to be whole. Only its text tells."""
    return "Cannot divide evenly" in str(error)


_UNEQUAL = re.compile(
    r"^(?:scan got values with different leading axis sizes: |All input arrays must have the same shape\. Got )"
    r"([\w ,()+*^-]+)\.$",
    re.MULTILINE,
)


def unequal_sizes(error: Exception) -> list[Expression]:
    """The sizes that `lax.scan` or `lax.stack` has refused in `error`. Both use a set, and so never compare them."""
    found = _UNEQUAL.search(str(error))
    if not found:
        return []
    # They are parted by commas, like the operands of a call. Those of `stack` are whole shapes.
    listed = ast.parse(f"[{found[1]}]", mode="eval").body.elts  # type: ignore[attr-defined]
    axes = zip(*(getattr(own, "elts", [own]) for own in listed), strict=False)
    distinct = (list(dict.fromkeys(_parse(ast.unparse(size)) for size in axis)) for axis in axes)
    return next((sizes for sizes in distinct if len(sizes) > 1), [])


def mixes_scopes(error: Exception) -> bool:
    """Whether `error` says that dimensions of two scopes have met. Only its text tells."""
    return "Invalid mixing of symbolic scopes" in str(error)


@functools.cache
def admit_dimension_type(kind: type[Dimension]) -> None:
    """Let a subclass of `Dimension` go wherever an int can. Nothing changes for values of any other class.

    JAX looks the class of a scalar up in tables, by identity.
    """
    core.pytype_aval_mappings[kind] = core.pytype_aval_mappings[Dimension]
    dtypes.register_weak_scalar_type(kind)
    dtypes.python_scalar_types.add(kind)
    dtypes.python_scalar_types_to_dtypes[kind] = dtypes.python_scalar_types_to_dtypes[Dimension]
    dtypes.register_canonicalize_value_handler(kind, None)
    einsum._poly_einsum_handlers[kind] = einsum._poly_einsum_handlers[Dimension]
