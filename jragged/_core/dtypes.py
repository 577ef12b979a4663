"""Dtype rules, and the one door through which host numbers enter."""

from __future__ import annotations

import contextlib
import functools
import inspect
import operator
import warnings
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from jragged._core import narrowing, sources
from jragged._core.optional import is_instance

MAX_SLOTS = 2**31 - 1
"""Totals saturate at this value, so reaching it means that int32 offsets overflowed."""

_ALIGNMENT = 64


def canonical(dtype: DTypeLike) -> np.dtype:
    """`dtype` as JAX stores it: 64-bit types narrow unless x64 is on."""
    return np.dtype(jax.dtypes.canonicalize_dtype(dtype))


def _warn_caller(message: str) -> None:
    """Warn at the line that called into jragged."""
    frame, level = inspect.currentframe(), 1
    while frame and frame.f_globals.get("__name__", "").partition(".")[0] == "jragged":
        frame, level = frame.f_back, level + 1
    warnings.warn(message, UserWarning, stacklevel=level)


def requested(dtype: DTypeLike) -> np.dtype:
    """A `dtype=` argument in canonical, hashable form. As in `jnp`, a 64-bit one that must be narrowed warns."""
    asked = np.dtype(dtype)
    if not asked.isnative:
        asked = asked.newbyteorder("=")
    stored = canonical(asked)
    if stored != asked and not any(dtype is kind for kind in (int, float, complex)):
        _warn_caller(
            f"jragged: the requested dtype {asked} is not available, and will be truncated to {stored}. "
            f"Ask for {stored}, or call jax.config.update('jax_enable_x64', True) first."
        )
    return stored


def optional(dtype: DTypeLike | None) -> np.dtype | None:
    """`requested`, for an argument that may be None."""
    return None if dtype is None else requested(dtype)


def is_inexact(dtype: DTypeLike) -> bool:
    """Whether arrays of `dtype` carry gradients."""
    return jnp.issubdtype(dtype, jnp.inexact)


def inexact(dtype: DTypeLike) -> np.dtype:
    """The dtype of `jnp.mean` over `dtype`."""
    dtype = np.dtype(dtype)
    return dtype if is_inexact(dtype) else canonical(np.float64 if dtype.itemsize == 8 else np.float32)


def accumulator(dtype: DTypeLike) -> np.dtype:
    """The dtype, of at least 32 bits, in which sums of `dtype` are taken."""
    dtype = np.dtype(dtype)
    return dtype if dtype.itemsize >= 4 else np.dtype(np.float32 if is_inexact(dtype) else np.int32)


def identity(op: str, dtype: DTypeLike) -> np.ndarray:
    """The result of reducing nothing by `"sum"`, `"prod"`, `"max"` or `"min"`."""
    if op in ("sum", "prod"):
        return np.array(op == "prod", dtype)
    if is_inexact(dtype):
        return np.array(-np.inf if op == "max" else np.inf, dtype)
    if dtype == np.bool_:
        return np.array(op == "min")
    return np.array(jnp.iinfo(dtype).min if op == "max" else jnp.iinfo(dtype).max, dtype)


BOUNDED_SYMBOLS, SYMBOL_BOUND = 6, 2**23


@functools.cache
def bounded_sizes() -> jax.export.SymbolicScope:
    """The scope of the symbols `n0`, `n1` and so on, with which eager calls are traced. None can overflow."""
    return jax.export.SymbolicScope([f"n{i} <= {SYMBOL_BOUND}" for i in range(BOUNDED_SYMBOLS)])


def static_int(op: str, name: str, value: Any, minimum: int | None = 0) -> int:
    """`value` as a Python int, for an argument that fixes a shape."""
    try:
        is_symbol = jax.export.is_symbolic_dim(value) and value.scope is bounded_sizes()
        number = value if is_symbol else operator.index(value)
    except TypeError:
        hint = " Under jit, list it in static_argnames." if isinstance(value, jax.core.Tracer) else ""
        raise TypeError(f"jragged.{op}: {name} must be a Python int, but is {value!r}.{hint}") from None
    if minimum is not None and number < minimum:
        raise ValueError(f"jragged.{op}: {name} is {number}, but must be at least {minimum}.")
    if number >= MAX_SLOTS:
        raise OverflowError(f"jragged.{op}: {name} is {number}, but int32 offsets need fewer than {MAX_SLOTS}.")
    return number


def require_numeric(op: str, dtype: np.dtype) -> None:
    """Refuse strings, objects, dates and the like."""
    if dtype.kind not in "biufc" and not (dtype.kind == "V" and jnp.issubdtype(dtype, jnp.number)):
        kind = {"U": "strings", "S": "strings", "T": "strings", "O": "Python objects"}.get(dtype.kind, f"dtype {dtype}")
        raise TypeError(f"jragged.{op}: found {kind}, but only numbers and booleans can be stored. Encode them first.")


def require_fit(op: str, array: np.ndarray, dtype: np.dtype) -> None:
    """Refuse host integers that `dtype` would wrap."""
    if array.dtype.kind in "iuO" and dtype.kind in "iu" and array.size and not np.can_cast(array.dtype, dtype):
        limits = np.iinfo(dtype)
        if array.dtype.kind != "O" and 0 <= np.bitwise_or.reduce(array, axis=None) <= limits.max:
            return
        for extreme in (int(array.min()), int(array.max())):
            if not limits.min <= extreme <= limits.max:
                raise OverflowError(
                    f"jragged.{op}: the integer {extreme} does not fit in {dtype}. "
                    "Choose a wider dtype; 64-bit ones need jax.config.update('jax_enable_x64', True)."
                )


def aligned_empty(shape: tuple[int, ...], dtype: DTypeLike) -> np.ndarray:
    """A host buffer that a CPU device adopts without copying."""
    size = int(np.prod(shape, dtype=np.int64)) * np.dtype(dtype).itemsize
    raw = np.empty(size + _ALIGNMENT, np.uint8)
    start = -raw.ctypes.data % _ALIGNMENT
    return raw[start : start + size].view(dtype).reshape(shape)


def holds(dtype: DTypeLike, other: DTypeLike) -> bool:
    """Whether `dtype` has every integer of `other` exactly. It is true for an `other` that is not of integers."""
    dtype, other = np.dtype(dtype), np.dtype(other)
    if other.kind not in "iu":
        return True
    if is_inexact(dtype):
        return 8 * other.itemsize <= jnp.finfo(dtype).nmant + 1
    return np.can_cast(other, dtype)


def is_narrowed(own: np.dtype, target: np.dtype) -> bool:
    """Whether floats of `target` have fewer digits than the numbers of `own`."""
    return target.kind in "fc" and (own.itemsize > target.itemsize or not holds(target, own))


def private_copy(op: str, array: np.ndarray, dtype: DTypeLike | None = None, *, merged: int = 1) -> np.ndarray:
    """A checked, aligned copy of `array` that nobody else can write to.

    Without a `dtype`, floats are narrowed only if they survive it. The items then lie along the first `merged` axes.
    """
    if array.dtype == object and all(type(item) is int for item in array.flat):
        require_fit(op, array, canonical(int))
    require_numeric(op, array.dtype)
    target = canonical(array.dtype.newbyteorder("=") if dtype is None else dtype)
    require_fit(op, array, target)
    out = aligned_empty(array.shape, target)
    if dtype is not None or not is_narrowed(array.dtype, target):
        # NumPy takes any byte but 0 for True, and copies it as it is. XLA knows only 1.
        with narrowing.refusing_overflow(op, False) if target != array.dtype else contextlib.nullcontext():
            np.copyto(out, array.view(np.uint8) if array.dtype == target == np.bool_ else array, casting="unsafe")
        return out
    with narrowing.refusing_overflow(op):
        np.copyto(out, array, casting="unsafe")
    if out.ndim and out.size:
        merged = min(merged, out.ndim)

        def read(start: int, stop: int) -> np.ndarray:
            if merged == 1 or array.flags.c_contiguous:
                return array.reshape(-1, *array.shape[merged:])[start:stop]
            return array[np.unravel_index(np.arange(start, stop), array.shape[:merged])]

        narrowing.require_kept(op, read, out.reshape(-1, *out.shape[merged:]))
    return out


def _exact_integers(value: Any, array: np.ndarray) -> np.ndarray:
    """`array`, unless NumPy made its floats from the integers `value`, as it does if no one type suits them all."""
    numbers = np.array(value, object)
    if not all(isinstance(number, (int, np.integer)) for number in numbers.flat):
        return array
    numbers = np.array([int(number) for number in numbers.flat], object).reshape(array.shape)
    for dtype in (np.int64, np.uint64):
        if np.iinfo(dtype).min <= numbers.min() and numbers.max() <= np.iinfo(dtype).max:
            return numbers.astype(dtype)
    return numbers


def as_operand(op: str, value: Any) -> Any:
    """`value` as one pytree leaf: a list or another library's array becomes a NumPy or JAX one, and all else stays."""
    if value is None or type(value) in (int, float):
        return value
    if sources.is_foreign(type(value)):
        return sources.as_array(op, value)
    if is_instance(value, "datasets", "Column"):
        return as_operand(op, value[:])
    if not isinstance(value, (list, tuple, range)):
        return value
    kinds = set(map(type, jax.tree.leaves(value)))
    if any(map(sources.is_foreign, kinds)):
        value = jax.tree.map(functools.partial(as_operand, op), value)
    if any(issubclass(kind, jax.core.Tracer) for kind in kinds):
        return jnp.asarray(value)
    try:
        array = np.asarray(value)
    except ValueError:
        raise ValueError(f"jragged.{op}: got a list whose rows differ in length. Pass it to jragged.asarray.") from None
    if array.dtype.kind == "f" and array.size and all(issubclass(kind, (int, np.integer)) for kind in kinds):
        return _exact_integers(value, array)
    return array


def as_integers(op: str, name: str, value: Any) -> Any:
    """`value` as a host or JAX array of integers."""
    value = as_operand(op, value)
    array = value if isinstance(value, jax.Array) else np.asarray(value)
    if not isinstance(array, jax.Array) and array.size == 0:
        return array.astype(np.int32)
    if array.dtype == object and all(isinstance(number, int) for number in np.ravel(array)):
        require_fit(op, np.asarray(array), np.dtype(np.int32))
    if not jnp.issubdtype(array.dtype, jnp.integer):
        raise TypeError(f"jragged.{op}: {name} must hold integers, but has dtype {array.dtype}.")
    return array


def to_int32(array: jax.Array) -> jax.Array:
    """Integers as int32. Those that do not fit saturate, so that a range check still sees them."""
    if not np.can_cast(array.dtype, np.int32):
        array = jnp.clip(array, max(jnp.iinfo(array.dtype).min, -MAX_SLOTS), MAX_SLOTS)
    return array.astype(jnp.int32)


def _require_holds(op: str, value: np.ndarray, target: np.dtype) -> None:
    """Refuse host numbers that a cast to `target` would turn into others. Rounding to a float is no change."""
    if value.dtype == target:
        return
    if value.dtype.kind == "c" and target.kind != "c":
        is_kept = value.imag == 0
        value = value.real
    else:
        is_kept = np.ones(value.shape, bool)
    if target.kind in "iu":
        require_fit(op, value, target)
    with np.errstate(all="ignore"):
        if value.dtype == object:
            value = value.astype(float)
        cast = value.astype(target)
        is_kept = is_kept & (np.isfinite(cast) == np.isfinite(value) if is_inexact(target) else cast == value)
    if not is_kept.all():
        raise ValueError(
            f"jragged.{op}: {target} cannot hold the fill value {value[~is_kept].flat[0]}. Choose one that it can, or "
            "use another dtype, as with x.astype(float) or dtype=float. Records take a dict, by field."
        )


def require_same_kind(op: str, own: DTypeLike, dtype: Any) -> None:
    """Refuse numbers of the dtype `own`, unseen, that `dtype`, or one of a dict, would cut to integers or to reals."""
    kinds = jnp.bool_, jnp.integer, jnp.floating, jnp.complexfloating

    def level(dtype: DTypeLike) -> int:
        return next((i for i, kind in enumerate(kinds) if jnp.issubdtype(dtype, kind)), len(kinds))

    for target in jax.tree.leaves(dtype):
        if level(own) > max(level(target), 1):
            raise TypeError(
                f"jragged.{op}: the value has dtype {np.dtype(own)}, which {target} cannot hold. Convert the value or "
                "the rows with astype."
            )


def as_fill(op: str, value: Any, dtype: Any) -> Any:
    """`value` as an operand, refused if a cast to `dtype`, or to one of a dict, would make it another number."""
    value = as_operand(op, value)
    targets = {canonical(target) for target in jax.tree.leaves(dtype) if jnp.issubdtype(target, np.generic)}
    if isinstance(value, jax.core.Tracer) or (isinstance(value, jax.Array) and not value.is_fully_addressable):
        require_same_kind(op, value.dtype, list(targets))
    elif isinstance(value, jax.Array):
        for target in targets:
            if is_inexact(target) and value.size > 1:  # Only rounding is at stake, which is not worth a transfer.
                require_same_kind(op, value.dtype, target)
            elif jnp.issubdtype(value.dtype, jnp.number) and not np.can_cast(value.dtype, target):
                _require_holds(op, jax.device_get(value), target)
    elif isinstance(value, (int, float, complex, np.ndarray, np.generic)):
        numbers = np.asarray(value)
        if type(value) is not int:
            require_numeric(op, numbers.dtype)
        for target in targets:
            _require_holds(op, numbers, target)
        if targets and all(target.kind in "iu" for target in targets):
            # On their way to the device, these would pass through int32 or float32.
            if isinstance(value, int) and abs(value) <= MAX_SLOTS:
                return value
            return numbers.real.astype(min(targets, key=operator.attrgetter("itemsize")))
    return value


def beside_integers(op: str, value: Any, dtype: DTypeLike) -> Any:
    """A host operand in the integer `dtype` if that holds it, so that it does not pass through float32 or int32."""
    if np.dtype(dtype).kind not in "iu" or not isinstance(value, (int, float, np.ndarray, np.generic)):
        return value
    limits = jnp.iinfo(dtype)
    if type(value) is int and not limits.min <= value <= limits.max and abs(value) > MAX_SLOTS:
        return float(value)
    numbers = np.asarray(value)
    if numbers.dtype.kind not in "iuf":
        return value
    fits = (numbers >= limits.min) & (numbers < limits.max + 1)
    if fits.all() and (numbers.astype(dtype) == numbers).all():
        return numbers.astype(dtype)
    if numbers.dtype.kind == "f":
        require_unmoved(op, numbers[fits])
    return value


def require_unmoved(op: str, numbers: np.ndarray) -> None:
    """Refuse large host floats that meet integers, if narrowing would move them to or past another integer."""
    numbers = numbers[abs(numbers) > 2**20]
    stored = numbers.astype(canonical(numbers.dtype))
    moved = (np.floor(stored) != np.floor(numbers)) | (np.ceil(stored) != np.ceil(numbers))
    if moved.any():
        raise narrowing.refusal(op, f"{numbers[moved][0]} would become {stored[moved][0]:.1f}, unlike a Python int")


def as_indices(op: str, value: Any) -> Any:
    """`value` as an array of integers. Host ones beyond int32 saturate, so that they are reported as out of range."""
    if type(value) is int:
        value = max(-MAX_SLOTS, min(value, MAX_SLOTS))
    array = as_integers(op, "the index", value)
    if isinstance(array, jax.Array) or np.can_cast(array.dtype, np.int32):
        return array
    return np.asarray(np.clip(array, -MAX_SLOTS if array.dtype.kind == "i" else 0, MAX_SLOTS)).astype(np.int32)


def namesake_dtype(function: Any, values: jax.Array, **options: Any) -> np.dtype:
    """The dtype that a `jnp` function gives for such values, or its error if it refuses them."""
    return jax.eval_shape(functools.partial(function, **options), jax.ShapeDtypeStruct((1,), values.dtype)).dtype


def require_real(op: str, *arrays: Any) -> None:
    """Refuse complex operands."""
    if any(jnp.iscomplexobj(array) for array in arrays):
        raise TypeError(f"jragged.{op}: the operands must be real, but have {[a.dtype.name for a in arrays]}.")
