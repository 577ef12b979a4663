"""Says why a row function cannot be traced, at which of the user's lines, and what to write instead."""

from __future__ import annotations

import linecache
import os
import re
import traceback
from types import CodeType

import jax
import numpy as np
from jax.extend.core import InconclusiveDimensionOperation

from jragged._core.jax_internals import dimensions, tracing as jax_tracing
from jragged._vmap import source_info
from jragged._vmap.errors import WAY_OUT, NeedsIntError, instead_of
from jragged._vmap.overrides import registry

_AS_ARRAY = "compare jnp.asarray(row.shape[0]) instead, and choose with jnp.where or lax.cond"
_ITERATION = "iter"

# What to write for a Python number, by how the expression that failed is written.
_FOR_NUMBERS = {
    r"len\(": "row.shape[0] instead of len(row)",
    r"range\(": "jnp.arange or lax.fori_loop instead of range",
    r"(math|np|numpy)\.": "the function of jnp instead of that of math or NumPy",
    r"(float|int)\(": "jnp.asarray(n, float) instead of float(n), and n itself instead of int(n)",
    r"\[|\w+\[": "an array instead of a list that the length indexes or repeats",
}


def _stack(error: BaseException) -> list[tuple[CodeType, int]]:
    """The frames that `error` passed through, the innermost first."""
    return [(frame.f_code, number) for frame, number in traceback.walk_tb(error.__traceback__)][::-1]


def place(error: BaseException) -> str:
    """The user's line. If `f` is itself a library's function, that is the line which calls `jragged.vmap`."""
    callers = [(frame.f_code, number) for frame, number in traceback.walk_stack(None)]
    return f"at {source_info.users_line([*_stack(error), *callers])}"


def _callee(error: BaseException) -> str | None:
    """The name of the function of JAX or of a library that the user's line called, if the error came from inside."""
    name = None
    for code, _ in _stack(error):
        origin = source_info.origin(code.co_filename)
        if origin == "user":
            break
        if origin == "library" or (origin == "jax" and jax_tracing.is_array_function(code)):
            name = code.co_qualname.removesuffix(".__call__")
        if origin == "jax" and code.co_name == "__iter__":
            name = _ITERATION
    return name


def _expression(error: BaseException) -> str:
    """The text of the user's expression that failed, as far as it is on its first line, or "" if it is not known."""
    for frame in reversed(traceback.extract_tb(error.__traceback__)):
        if source_info.origin(frame.filename) == "user":
            end = frame.end_colno if frame.end_lineno == frame.lineno else None
            return linecache.getline(frame.filename, frame.lineno or 0)[frame.colno : end]
    return ""


def _is_in_numpy(error: BaseException) -> bool:
    return _stack(error)[0][0].co_filename.startswith(os.path.dirname(np.__file__) + os.sep)


def summary(error: BaseException) -> str:
    """The error's class, the first line of its text, and the user's line."""
    text = str(error).strip().partition("\n")[0].rstrip(".")
    return f"{type(error).__name__}{': ' if text else ''}{text}, {place(error)}"


def hashed(line: str) -> TypeError:
    """For a length that is looked up in a set or a dict."""
    return NeedsIntError(
        f"jragged.vmap: f looks a row's length up in a set or a dict at {line}, which needs it as a Python int. "
        f"Compare it with == instead, or write a tuple, as in `n in (1, 2)`. {WAY_OUT}"
    )


class ForeignSizeError(TypeError):
    """A row function uses a symbolic size that is not one of its own lengths."""


def foreign_size(line: str | None) -> ForeignSizeError:
    """For a size that belongs to a row function around this one, or to `jax.export`."""
    return ForeignSizeError(
        f"jragged.vmap: at {line}, f uses a symbolic size that comes from outside it, such as the length of the row "
        "of an outer jragged.vmap. Reduce that row, or make its length an array with jnp.asarray, outside f."
    )


def too_many_questions(last: BaseException) -> TypeError:
    """For a function whose comparisons of lengths split the rows into too many regions."""
    return NeedsIntError(
        f"jragged.vmap: f compares a row's length too many times, the last of them {place(last)}. It is traced again "
        f"for each answer. To loop, use lax.scan, lax.fori_loop or lax.while_loop. To branch, {_AS_ARRAY}."
    )


def is_about_a_symbol(error: Exception) -> bool:
    """Whether `error` itself says that a length stood where only a number can."""
    names_the_class = isinstance(error, TypeError) and re.search(r"\bLength\b", str(error)) is not None
    return names_the_class or isinstance(error, InconclusiveDimensionOperation) or _callee(error) == _ITERATION


def saved_reference(name: str, error: Exception) -> TypeError:
    """For a function of JAX's that has an override, but was not looked up in JAX's module."""
    return NeedsIntError(
        f"jragged.vmap: f calls {name} {place(error)}, by a name that was bound before the call, as `from jax.numpy "
        f"import {name}` binds one. On a row it works only if f looks it up in JAX's module, as in jnp.{name}(...)."
    )


def needs_an_int(error: Exception, *, is_about_shapes: bool) -> TypeError:
    """For a function that fails only because the length is a symbol."""
    callee, where = _callee(error), place(error)
    if callee == _ITERATION:
        return NeedsIntError(
            f"jragged.vmap: f loops over a row in Python {where}, but the number of items differs from row to row. "
            "Use lax.scan, jax.vmap or a reduction such as jnp.sum, and take single items by index."
        )
    if dimensions.is_uneven_reshape(error):
        return NeedsIntError(
            f"jragged.vmap: f reshapes a row {where} into groups that do not divide every length. For groups of k, "
            "write row[: n // k * k].reshape(-1, k), or pad the row with -n % k items first."
        )
    if is_about_shapes and not isinstance(error, InconclusiveDimensionOperation):
        return NeedsIntError(
            f"jragged.vmap: f needs sizes to agree that cannot be shown to, for a row of n items: {summary(error)}. "
            f"Cut both arrays by the same expression in the length. {WAY_OUT}"
        )
    if callee is not None and callee == registry.failed_in(error) and not registry.was_overridden(error):
        return saved_reference(callee, error)
    if callee is not None and not _is_in_numpy(error):
        return NeedsIntError(
            f"jragged.vmap: {callee}, which f calls {where}, works only on arrays whose length is a Python int, "
            f"but a row's differs from row to row. {instead_of(callee) or WAY_OUT}"
        )
    advice = [text for pattern, text in _FOR_NUMBERS.items() if re.match(pattern, _expression(error))]
    if not advice and isinstance(error, jax.errors.TracerBoolConversionError):
        return NeedsIntError(
            f"jragged.vmap: f branches in Python {where} on an array that it has made from a row's length, as `/` "
            "does. Compare integers, as in 2 * n > m, or choose with jnp.where or lax.cond."
        )
    return NeedsIntError(
        f"jragged.vmap: f needs a row's length as a Python number {where}, but it differs from row to row. "
        f"Write {'; '.join(advice or _FOR_NUMBERS.values())}."
    )


def needs_values(error: Exception) -> bool:
    """Whether `error` says that a shape or a branch depends on an array's values, which no trace allows."""
    return isinstance(error, (jax.errors.JAXTypeError, jax.errors.JAXIndexError))


def explained(error: Exception) -> Exception:
    """The error for a function that fails on plain arrays too. One that the user's own code raises is left as it is."""
    if dimensions.mixes_scopes(error):
        return foreign_size(place(error).removeprefix("at "))
    if "InnerRows" in str(error):
        return TypeError(
            f"jragged.vmap: f uses a row of rows {place(error)}, in a way that needs an array. It has arithmetic, "
            "reductions inside its rows, lengths, fields and slices such as [:, 1:]. For all else, "
            "call jragged.vmap on it."
        )
    if isinstance(error, jax.errors.NonConcreteBooleanIndexError):
        return TypeError(
            f"jragged.vmap: f updates by a mask {place(error)}, or indexes by one that a jit, a loop or another "
            "transformation inside f has made. Move it out of that, or keep the size with jnp.where or where=."
        )
    if isinstance(error, jax.errors.TracerBoolConversionError):
        return TypeError(
            f"jragged.vmap: f branches in Python on an array {place(error)}, but f is traced once for many rows. Use "
            "jnp.where or lax.cond."
        )
    if (name := registry.failed_in(error)) and _callee(error) == name and not registry.was_overridden(error):
        return saved_reference(name, error)
    if needs_values(error):
        advice = instead_of(_callee(error)) or "Use jnp functions rather than NumPy's, and sizes that are fixed."
        return TypeError(
            f"jragged.vmap: f needs the values of an array {place(error)}, but it is traced, as under jit. {advice}"
        )
    stack = _stack(error)
    if source_info.origin(stack[0][0].co_filename) != "jax" or type(error) not in (TypeError, ValueError, IndexError):
        return error
    return type(error)(f"jragged.vmap: JAX cannot trace f, whatever the row's length n: {summary(error)}.")
