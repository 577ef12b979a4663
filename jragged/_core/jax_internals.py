"""Everything that jragged assumes about JAX beyond its public API, each with its reason.

`tests/test_jax_internals.py` has a test for each assumption, so a JAX that differs fails there first. No other module
may import `jax._src`.
"""

from __future__ import annotations

import ast
import functools
import os
from collections.abc import Mapping
from typing import Any, TypeAlias

import jax
from jax.extend.core import JaxprEqn

# ---------------------------------------------------------------------------------------------------------------------
# Symbolic dimensions
# ---------------------------------------------------------------------------------------------------------------------

Expression: TypeAlias = "int | str | tuple[Any, ...]"
"""A number, the name of a symbol, or a tuple of an operation's name and its operands."""


def expression_of(dimension: Any) -> Expression:
    """A symbolic dimension as a tree, whose operations are `Add Sub Mult Pow USub min max floordiv mod`.

    JAX has no public way to take a dimension apart. But it prints one as Python, save that `^` is the power.
    """
    return _parse(str(dimension))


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


# ---------------------------------------------------------------------------------------------------------------------
# The parameters of primitives, which JAX does not document
# ---------------------------------------------------------------------------------------------------------------------


def open_jaxpr(jaxpr: Any) -> Any:
    """The equations and variables of a jaxpr. Some primitives, in some versions, wrap them with their constants."""
    return getattr(jaxpr, "jaxpr", jaxpr)


def body_of_call(params: Mapping[str, Any]) -> Any:
    """The function that `jit`, `checkpoint`, `custom_jvp` or `custom_vjp` calls. They name it in two ways."""
    return params["jaxpr"] if "jaxpr" in params else params["call_jaxpr"]


def scan_counts(params: Mapping[str, Any]) -> tuple[int, int]:
    """How many of a scan's operands are constants, and how many are carried. Newer JAX keeps a tree, not counts."""
    if "num_consts" in params:
        return params["num_consts"], params["num_carry"]
    constants, carry, _ = params["ft_in"].unpack()
    return len(constants), len(carry)


def platforms_of_branches(params: Mapping[str, Any]) -> list[tuple[str, ...]] | None:
    """For a `cond` that `lax.platform_dependent` made, the keywords that name each branch. Otherwise None."""
    platforms = params.get("branches_platforms")
    return None if platforms is None else [names or ("default",) for names in platforms]


def applies_a_function(params: Mapping[str, Any]) -> bool:
    """Whether a `scatter` is `x.at[...].apply(f)`. It is the primitive of `set` too, which computes nothing."""
    return params["update_jaxpr"] is not None and bool(params["update_jaxpr"].eqns)


def without_shardings(params: Mapping[str, Any]) -> dict[str, Any]:
    """`params` for operands of another rank. A sharding has an entry for each axis, and None lets JAX work it out."""
    return {name: None if name in ("sharding", "out_sharding") else value for name, value in params.items()}


# ---------------------------------------------------------------------------------------------------------------------
# Recognising JAX's own functions in a jaxpr, by the names and files that `debug_info` keeps for error messages
# ---------------------------------------------------------------------------------------------------------------------

_JAX_FOLDER = os.path.dirname(jax.__file__) + os.sep


def is_jax_code(function: Any) -> bool:
    """Whether a jaxpr, or a derivative rule in an equation, was written in JAX's own source."""
    return _JAX_FOLDER in (open_jaxpr(function).debug_info.func_src_info or "")


def _name(function: Any) -> str:
    return open_jaxpr(function).debug_info.func_name


def is_quantile(body: Any) -> bool:
    """Whether this is `jnp.quantile` or `jnp.nanquantile`, which the medians and percentiles call too."""
    return is_jax_code(body) and _name(body).endswith("quantile")


def is_softmax(body: Any) -> bool:
    """Whether this is the `custom_jvp` that `jax.nn.softmax` calls under `jax_softmax_custom_jvp`."""
    return is_jax_code(body) and _name(body) == "_softmax"


def has_users_derivative(equation: JaxprEqn) -> bool:
    """Whether `equation` has a derivative rule that may come from outside JAX, and so may change between calls."""
    if equation.primitive.name != "custom_jvp_call":
        return equation.primitive.name == "custom_vjp_call"
    body, rule = equation.params["call_jaxpr"], equation.params["jvp_jaxpr_fun"]
    # `defjvps` hides the rules that it is given inside a function of JAX's named `jvp`. JAX's `relu` is built that way.
    if _name(rule) == "jvp" and not _name(body).startswith("relu"):
        return True
    return not (is_jax_code(body) and is_jax_code(rule))
