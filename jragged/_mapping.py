"""The three mappers: of one element, of one row, and of all items at once.

Two of them need `_vmap`, which leans on JAX's internals. It is imported when it is first used, so that a JAX which has
moved a private name breaks nothing else.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable
from types import ModuleType
from typing import Any

import jax

from jragged._array import sharing
from jragged._core import dtypes
from jragged._dispatch.dataflow import Randomness, require_randomness
from jragged._interop import flax
from jragged._ops.elements import mapping


@functools.cache
def _interpreter() -> ModuleType:
    """The package `_vmap`, once it has been seen to work on this JAX."""
    try:
        from jragged import _vmap

        _vmap.self_test()
    except Exception as error:
        raise RuntimeError(
            f"jragged.vmap and jragged.map_flat do not work on jax {jax.__version__}: {type(error).__name__}: {error}. "
            "Upgrade jragged, or install an older JAX. The other functions of jragged are not affected."
        ) from error
    return _vmap


def _least(min_length: Any, default: int) -> int | tuple[int, ...]:
    if isinstance(min_length, (tuple, list)):
        return tuple(0 if own is None else dtypes.static_int("vmap", "min_length", own) for own in min_length)
    return default if min_length is None else dtypes.static_int("vmap", "min_length", min_length)


def vmap(
    f: Callable[..., Any],
    /,
    in_axes: Any = 0,
    *,
    min_length: int | tuple[int | None, ...] | None = None,
    max_length: int | None = None,
    fill_value: Any = None,
    randomness: Randomness = "error",
    axis_name: Hashable = None,
) -> Callable[..., Any]:
    """Map plain JAX code for one row over all rows, with no padding: `[f(row) for row in x]`.

    `f` is traced with a symbolic length, so it must write `row.shape[0]` and not `len(row)`. It may compare that
    length and branch on it: it is traced again for each answer. Results whose size depends on the row come back as
    `Ragged`, and the rest as arrays with an entry for each row. Empty rows reduce as they do in `jragged.sum` and its
    kin, and indexing one raises. What cannot be mapped is refused, with your line and a way out.

    Args:
        f: A function of one row of each mapped `Ragged`, and one entry of each mapped array. The row of a record is a
            dict. Arguments and results may be pytrees. A Flax module keeps its state if it is `f`, the owner of the
            method `f`, or an argument.
        in_axes: 0 to map an argument and None to share it, as in `jax.vmap`. Keyword arguments are mapped.
        min_length: The least length that `f` may assume, or a tuple with one for each positional argument. A shorter
            row raises, unless there is a `fill_value`.
        max_length: The greatest length of any row; a longer one raises. `f` may assume it, as `table[:n]` does.
            Under `jit`, a result with two length axes needs it. With it, a function that needs the length as a Python
            int is traced once for each length.
        fill_value: Skip the rows shorter than `min_length`, by default the empty ones. They get this in dense results,
            are empty in ragged ones, and give no gradient. One value, or a pytree like the result.
        randomness: What to do if `f` draws from a key that all rows share. `"error"` refuses it, `"different"` folds
            the row's number into the key, and `"same"` gives every row the same numbers, as `jax.vmap` does.
        axis_name: A name by which `psum`, `pmean`, `pmax`, `pmin` and `axis_index` work over the rows, as in
            `jax.vmap`. Skipped rows do not count.

    Examples:
        >>> x = jrg.asarray([[1.0, 2.0, 6.0], [], [4.0, 5.0]])
        >>> jrg.vmap(lambda row: row - row.mean())(x).tolist()
        [[-2.0, -1.0, 3.0], [], [-0.5, 0.5]]
        >>> jrg.vmap(lambda row: row[-1] - row[0], fill_value=0)(x).tolist()
        [5.0, 0.0, 1.0]
        >>> jrg.vmap(lambda row: row.sum() / jax.lax.psum(row.sum(), "rows"), axis_name="rows")(x).tolist()
        [0.5, 0.0, 0.5]
    """
    if not callable(f):
        raise TypeError(f"jragged.vmap: f must be a function, but is {type(f).__name__}. Write jragged.vmap(f)(x).")
    in_axes = tuple(in_axes) if isinstance(in_axes, list) else in_axes
    if not all(type(axis) is int and axis == 0 for axis in jax.tree.leaves(in_axes)):
        raise ValueError(f"jragged.vmap: in_axes may hold only 0 and None, but is {in_axes!r}. Rows lie on axis 0.")
    require_randomness("vmap", randomness)
    least = _least(min_length, default=int(fill_value is not None))
    most = None
    if max_length is not None:
        most = dtypes.static_int("vmap", "max_length", max_length, max(jax.tree.leaves(least), default=0))

    @functools.wraps(f, updated=())
    def mapped(*args: Any, **kwargs: Any) -> Any:
        interpreter = _interpreter()
        flags = functools.partial(interpreter.mapped_flags, in_axes, args, kwargs, flax.is_leaf)
        modules = flax.Modules("vmap", f, (args, kwargs), flags)
        call = interpreter.MappedCall.of(f, in_axes, *modules.arguments, layers=modules, least=least)
        options = interpreter.Options(most=most, fill_value=fill_value, randomness=randomness, axis_name=axis_name)
        # `f` is traced in any case, and under `disable_jit` a scan would be a Python loop, which needs an int.
        with jax.disable_jit(False):
            results, state = interpreter.vmap(call, options)
        modules.update(state)
        return sharing.apart(results, (args, kwargs))

    return mapped


def map_elements(f: Callable[..., Any], /, *xs: Any, randomness: Randomness = "error") -> Any:
    """Apply `f` to each element: `[[f(a, b) for a, b in zip(r, s)] for r, s in zip(x, y)]`.

    An element is what the innermost ragged axis holds: a scalar, an array of the item axes, or a record's dict.

    Args:
        f: Plain JAX code for one element of each of `xs`. It may close over parameters. A dict result becomes a
            record, and a tuple a tuple of `Ragged`. A Flax module keeps its state as it does in `jragged.vmap`.
        xs: Arrays with the same row lengths. A scalar, an array with an entry for each row, or a `Ragged` with fewer
            ragged axes is given to all the elements that it covers.
        randomness: What to do if `f` draws from a key that all elements share. `"error"` refuses it, `"different"`
            folds the element's number into the key, and `"same"` gives every element the same numbers.

    Examples:
        >>> x = jrg.asarray([[-1.0, 2.0], [3.0]])
        >>> jrg.map_elements(jax.nn.relu, x).tolist()
        [[0.0, 2.0], [3.0]]
    """
    require_randomness("map_elements", randomness)
    modules = flax.Modules("map_elements", f, xs)
    results, state = mapping.map_elements(f, modules.arguments, modules, randomness)
    modules.update(state)
    return results


def map_flat(f: Callable[..., Any], /, *xs: Any) -> Any:
    """Call `f` once, on the real items of all rows laid end to end, and put its results back in the rows.

    Spare slots take no part, so batch statistics are right and every item gets its own dropout mask. The items of all
    the members of a stack count as one batch.

    Args:
        f: Plain JAX code for an array `[total, ...]` from each of `xs`, or a dict of them from a record. Its length is
            symbolic, as in `jragged.vmap`, and `f` cannot branch on it. A result `[total, ...]` becomes a `Ragged`,
            and a dict of such results a record. A result with no axis of items comes back as it is. A Flax module
            keeps its state if it is `f`, the owner of the method `f`, or one of `xs`.
        xs: Arrays with the same row lengths.

    Examples:
        >>> x = jrg.asarray([[1.0, 2.0], [], [6.0]], capacity=8)
        >>> centred, mean = jrg.map_flat(lambda items: (items - items.mean(), items.mean()), x)
        >>> centred.tolist(), float(mean)
        ([[-2.0, -1.0], [], [3.0]], 3.0)
    """
    modules = flax.Modules("map_flat", f, xs)
    results, state = _interpreter().map_flat(f, modules.arguments, modules)
    modules.update(state)
    return sharing.apart(results, xs)
