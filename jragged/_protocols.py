"""How NumPy, Arrow and libraries of the array API reach our functions."""

from __future__ import annotations

import difflib
import functools
import inspect
from collections.abc import Callable, Mapping
from types import ModuleType
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jragged._array.ragged import Ragged, implement
from jragged._core import optional
from jragged._interop import array_api
from jragged._interop.arrow import to_arrow
from jragged._interop.columns import is_pandas
from jragged._ops.elements.applying import apply
from jragged._ops.elements.matmul import matmul

# Ours take other arguments or give other results than NumPy's.
_FALSE_FRIENDS = frozenset(["arange", "asarray", "frombuffer", "full", "histogram", "load", "save", "split"])
_ALIASES = {"amax": "max", "amin": "min", "around": "round"}
_RENAMED = {"a_min": "min", "a_max": "max", "correction": "ddof"}

# NumPy's own code is right for these, since it only reads attributes or calls ufuncs.
_LEFT_TO_NUMPY = frozenset(
    ["can_cast", "fix", "iscomplexobj", "isneginf", "isposinf", "isrealobj", "ndim", "result_type", "shape", "size"]
)

# What to use for a function that we lack, where its spelling is no guide.
_NEAREST = {
    "array_equiv": "array_equal", "array_split": "chunk", "bincount": "histogram", "compress": "filter",
    "convolve": "windows", "copy": "asarray", "cumulative_prod": "cumprod", "cumulative_sum": "cumsum",
    "delete": "filter", "digitize": "searchsorted", "dot": "sum",
    "ediff1d": "diff", "extract": "filter", "gradient": "diff", "hstack": "concatenate", "insert": "concatenate",
    "lexsort": "argsort", "nancumprod": "cumprod", "nancumsum": "cumsum", "nanpercentile": "nanquantile",
    "nanprod": "prod", "nonzero": "positions", "outer": "cartesian", "pad": "to_padded", "partition": "top_k",
    "ptp": "max", "tile": "concatenate", "transpose": "to_padded", "vstack": "concatenate",
}  # fmt: skip


def _lacking(ours: Mapping[str, Any], module: str, name: str) -> TypeError:
    names = [own for own, value in ours.items() if not own.startswith("_") and callable(value)]
    [nearest] = [_NEAREST[name]] if name in _NEAREST else difflib.get_close_matches(name, names, 1, 0.6) or ["vmap"]
    return TypeError(
        f"jragged: {module}.{name} is not implemented for a Ragged. The nearest function is jragged.{nearest}. To call "
        "a JAX function on each row, use jragged.vmap."
    )


def _is_known(value: Any) -> bool:
    """Whether `value` is only numbers to us. A type with ufuncs of its own, such as one with units, may mean more."""
    own = getattr(type(value), "__array_ufunc__", np.ndarray.__array_ufunc__)
    if own is np.ndarray.__array_ufunc__ or isinstance(value, (Ragged, jax.Array)):
        return True
    return is_pandas(value) or optional.is_instance(value, "polars", "Series")


def _ufunc(ours: Mapping[str, Any], ufunc: np.ufunc, method: str, *inputs: Any, **options: Any) -> Any:
    name = ufunc.__name__
    if not all(map(_is_known, inputs)):
        return NotImplemented
    if method != "__call__" or options:
        what = f"{name}.{method}" if method != "__call__" else f"{name} with {', '.join(options)}="
        raise TypeError(
            f"jragged: {what} does not take a Ragged. Results are new arrays, so write a = a + x for a += x, and use "
            "jragged.sum and the like to reduce."
        )
    if getattr(np, name, None) is not ufunc:
        raise TypeError(f"jragged: {name} is not NumPy's own. Pass its JAX form to jragged.map_elements.")
    if name == "divmod":
        return ours["floor_divide"](*inputs), ours["remainder"](*inputs)
    if name in ours:
        return ours[name](*inputs)
    if name == "matmul" and isinstance(inputs[0], Ragged):
        return matmul(*inputs)
    if ufunc.nout == 1 and ufunc.signature is None and hasattr(jnp, name):
        return apply(name, getattr(jnp, name), *inputs)
    raise _lacking(ours, "numpy", name)


def _translated(theirs: Callable[..., Any], ours: Callable[..., Any], args: Any, options: Any) -> Any:
    """Call `ours` with what the arguments mean to `theirs`, whose order and default axis may differ."""
    try:
        signature = inspect.signature(theirs)
    except ValueError:  # Older NumPy has none for `where` and `concatenate`, which are like ours.
        return ours(*args, **options)
    own = inspect.signature(ours).parameters
    given = signature.bind(*args, **options).arguments
    defaults = {name: parameter.default for name, parameter in signature.parameters.items()}
    if theirs is np.where and len(given) == 1:
        raise TypeError("jragged: numpy.where needs three operands. For positions, use jragged.positions(x)[mask].")
    # The axis goes by name, because some versions of NumPy require it where others have a default.
    positional = [name for name in given if name != "axis" and defaults[name] is inspect.Parameter.empty]
    required = [given.pop(name) for name in (list(given) if theirs is np.where else positional)]
    if given.get("ddof") and "correction" in given:
        raise ValueError(f"jragged.{theirs.__name__}: pass one of ddof= and correction=.")
    named = {_RENAMED.get(name, name): value for name, value in given.items() if value is not defaults[name]}
    if "axis" in own and "axis" in defaults:
        named.setdefault("axis", defaults["axis"])
    if unknown := [name for name in named if name not in own]:
        raise TypeError(f"jragged.{theirs.__name__} has no argument {unknown[0]}=. Leave it out.")
    return ours(*required, **named)


def _as_numpy_means_them(ours: Mapping[str, Any]) -> dict[str, Callable[..., Any]]:
    """Functions for the names under which ours read an argument in another way than NumPy's."""

    def isin(element: Any, test: Any, /, invert: bool = False) -> Any:
        test = _flat(ours["ravel"], test)
        if isinstance(element, Ragged):
            return ours["isin"](element, test, invert=invert)
        return np.isin(element, test, invert=invert)

    def append(x: Any, values: Any, /, axis: int | None = None) -> Any:
        if axis is None:
            return np.append(_flat(ours["ravel"], x), _flat(ours["ravel"], values))
        if np.ndim(values) == np.ndim(x):
            return ours["concatenate"]([x, values], axis)
        return ours["append"](x, values, axis)

    return {"append": append, "isin": isin, **array_api.with_numpy_meaning(ours)}


def _function(ours: Mapping[str, Any], function: Callable[..., Any], types: Any, args: Any, options: Any) -> Any:
    if not all(issubclass(kind, (Ragged, jax.Array)) or _has_numpy_functions(kind) for kind in types):
        return NotImplemented
    module, name = function.__module__, _ALIASES.get(function.__name__, function.__name__)
    if function is np.unique:
        raise TypeError(
            "jragged: numpy.unique flattens, or compares whole slices along an axis. For the distinct items of each "
            "row use jragged.unique(x, axis=1), and for those of all rows, np.unique(jragged.ravel(x))."
        )
    if module == "numpy" and name in ours and name not in _FALSE_FRIENDS:
        return _translated(function, _as_numpy_means_them(ours).get(name, ours[name]), args, options)
    if module == "numpy.linalg" and name in ours["linalg"].__all__:
        return _translated(function, getattr(ours["linalg"], name), args, options)
    if function in (np.histogram, np.histogram_bin_edges):  # These take all the elements, whatever the shape.
        flat = functools.partial(_flat, ours["ravel"])
        return function(*map(flat, args), **{key: flat(value) for key, value in options.items()})
    if module == "numpy" and name in _LEFT_TO_NUMPY:
        return np.empty(0).__array_function__(function, (np.ndarray,), args, options)
    raise _lacking(ours, module, name)


def _has_numpy_functions(kind: type) -> bool:
    return kind.__array_function__ is np.ndarray.__array_function__  # type: ignore[attr-defined]


def _flat(ravel: Callable[[Ragged], Any], value: Any) -> Any:
    return np.asarray(ravel(value)) if isinstance(value, Ragged) else value


class _OnTheClassAlone:
    """A method that instances show as None. Ufuncs look on the class, but the operators of masked arrays look on the
    instance, and defer to ours only if they find None there.
    """

    def __init__(self, method: Callable[..., Any]) -> None:
        self._method = method

    def __get__(self, instance: Any, owner: type) -> Any:
        return self._method if instance is None else None


def install(package: ModuleType) -> None:
    """Give `Ragged` the protocols, which lead to the public names of `package`."""
    ours = vars(package)
    implement("__array_ufunc__", lambda _, *args, **options: _ufunc(ours, *args, **options))
    Ragged.__array_ufunc__ = _OnTheClassAlone(Ragged.__array_ufunc__)  # type: ignore[assignment, method-assign]
    implement("__array_function__", lambda _, *args: _function(ours, *args))
    standard = functools.cache(lambda: array_api.namespace(ours))

    def namespace(_: Ragged, *, api_version: str | None = None) -> ModuleType:
        if api_version not in (None, *array_api.VERSIONS):
            raise ValueError(f"jragged: api_version must be one of {array_api.VERSIONS}, but is {api_version!r}.")
        return standard()

    implement("__array_namespace__", namespace)
    implement("__arrow_c_array__", lambda x, requested_schema=None: to_arrow(x).__arrow_c_array__(requested_schema))
