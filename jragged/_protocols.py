"""How NumPy, Arrow and libraries of the array API reach our functions."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Mapping
from types import ModuleType
from typing import Any

import jax.numpy as jnp
import numpy as np

from jragged._array.ragged import Ragged, implement
from jragged._interop.arrow import to_arrow
from jragged._ops.elements.applying import apply
from jragged._ops.elements.matmul import matmul

# Ours take other arguments or give other results than NumPy's.
_FALSE_FRIENDS = frozenset(["arange", "asarray", "frombuffer", "full", "histogram", "load", "save", "split"])
_RENAMED = {"a_min": "min", "a_max": "max"}


def _ufunc(ours: Mapping[str, Any], ufunc: np.ufunc, method: str, *inputs: Any, **options: Any) -> Any:
    name = ufunc.__name__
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
    return NotImplemented


def _translated(theirs: Callable[..., Any], ours: Callable[..., Any], args: Any, options: Any) -> Any:
    """Call `ours` with what the arguments mean to `theirs`, whose order and default axis may differ."""
    try:
        signature = inspect.signature(theirs)
    except ValueError:  # Older NumPy has none for `where` and `concatenate`, which are like ours.
        return ours(*args, **options)
    own, given = inspect.signature(ours).parameters, signature.bind(*args, **options).arguments
    defaults = {name: parameter.default for name, parameter in signature.parameters.items()}
    is_where = theirs is np.where
    required = [given.pop(name) for name in list(given) if is_where or defaults[name] is inspect.Parameter.empty]
    named = {_RENAMED.get(name, name): value for name, value in given.items() if value is not defaults[name]}
    if "axis" in own and "axis" in defaults:
        named.setdefault("axis", defaults["axis"])
    if unknown := [name for name in named if name not in own]:
        raise TypeError(f"jragged.{theirs.__name__} has no argument {unknown[0]}=. Leave it out.")
    return ours(*required, **named)


def _function(ours: Mapping[str, Any], function: Callable[..., Any], types: Any, args: Any, options: Any) -> Any:
    name = {"amax": "max", "amin": "min", "around": "round"}.get(function.__name__, function.__name__)
    if function.__module__ == "numpy" and name in ours and name not in _FALSE_FRIENDS:
        return _translated(function, ours[name], args, options)
    if function in (np.histogram, np.histogram_bin_edges):  # These take all the elements, whatever the shape.
        flat = functools.partial(_flat, ours["ravel"])
        return function(*map(flat, args), **{key: flat(value) for key, value in options.items()})
    # NumPy's own code, which reads attributes such as `shape`, or else asks for a dense form and is refused.
    return np.empty(0).__array_function__(function, (np.ndarray,), args, options)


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
    implement("__array_namespace__", lambda _, *, api_version=None: package)
    implement("__arrow_c_array__", lambda x, requested_schema=None: to_arrow(x).__arrow_c_array__(requested_schema))
