"""A jaxpr as a list of steps, with each softmax made one step and dead code left out."""

from __future__ import annotations

import os
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import Array
from jax.extend.core import Literal, jaxprs_in_params

from jragged._core import lowering
from jragged._vmap.sizes import is_length, length_axes

_JAX = os.path.dirname(jax.__file__) + os.sep


def is_jax_code(function: Any) -> bool:
    """Whether a jaxpr or a wrapped function comes from JAX's own source."""
    return _JAX in (getattr(getattr(function, "debug_info", None), "func_src_info", None) or "")


class Step(NamedTuple):
    """One equation, or a few that have been recognised as one operation."""

    name: str
    params: dict[str, Any]
    inputs: Sequence[Any]
    equation: Any

    @property
    def results(self) -> list[Any]:
        """The shape and dtype of each result."""
        return [out.aval for out in self.equation.outvars]

    @property
    def shape(self) -> tuple[Any, ...]:
        """The shape of the first result."""
        return self.results[0].shape

    @property
    def dtype(self) -> Any:
        """The dtype of the first result."""
        return self.results[0].dtype

    def with_params(self, **params: Any) -> Step:
        """This step with other parameters."""
        return self._replace(params={**self.params, **params})

    def bind(self, *arrays: Any) -> list[Array]:
        """The primitive's results on plain arrays."""
        primitive = self.equation.primitive
        # Shardings were worked out for one row's shapes, not for the buffers.
        params = {key: None if key in ("sharding", "out_sharding") else value for key, value in self.params.items()}
        results = primitive.bind(*lowering.vary_together(*arrays), **primitive.get_bind_params(params))
        return list(results) if primitive.multiple_results else [results]


def uses_length(equation: Any) -> bool:
    """Whether a row's length appears anywhere in `equation`."""
    return (
        any(length_axes(getattr(x.aval, "shape", ())) for x in [*equation.invars, *equation.outvars])
        or any(map(is_length, equation.params.values()))
        or any(uses_length(inner) for jaxpr in jaxprs_in_params(equation.params) for inner in jaxpr.eqns)
    )


class _Matcher:
    """Recognises `jax.nn.softmax` and `log_softmax` along a length axis, however they were spelt."""

    def __init__(self, jaxpr: Any) -> None:
        self._makers = {out: equation for equation in jaxpr.eqns for out in equation.outvars}

    def _inputs(self, variable: Any, name: str) -> Sequence[Any]:
        equation = None if isinstance(variable, Literal) else self._makers.get(variable)
        return equation.invars if equation is not None and equation.primitive.name == name else ()

    def _reduced(self, variable: Any, name: str) -> tuple[Any, int] | None:
        """The operand and axis of the reduction, with its axis kept, that `variable` is."""
        if name == "reduce_max":
            # Softmax does not depend on its shift, so neither does its gradient.
            [variable] = self._inputs(variable, "stop_gradient") or [variable]
        if self._inputs(variable, "broadcast_in_dim"):
            kept = self._makers[variable].params["broadcast_dimensions"]
            [inner] = self._inputs(variable, "broadcast_in_dim")
        else:
            kept, inner = (), variable
        first, *second = self._inputs(inner, "max") or [None]
        if name == "reduce_max" and isinstance(first, Literal) and np.all(first.val == -np.inf):
            [inner] = second
        for source in self._inputs(inner, name):
            axes, ndim = self._makers[inner].params["axes"], source.aval.ndim
            if len(axes) == 1 and tuple(kept) == tuple(axis for axis in range(ndim) if axis != axes[0]):
                return source, int(axes[0])
        return None

    def match(self, equation: Any) -> Step | None:
        """The step that stands for `equation` and what leads up to it, if that is a softmax."""
        if equation.primitive.name not in ("div", "sub"):
            return None
        log, (top, total) = equation.primitive.name == "sub", equation.invars
        found = self._reduced((self._inputs(total, "log") or [None])[0] if log else total, "reduce_sum")
        for shifted in self._inputs(found[0], "exp") if found else ():
            assert found is not None
            x, shift = self._inputs(shifted, "sub") or (None, None)
            if (
                x is not None
                and top is (shifted if log else found[0])
                and x.aval.shape == equation.outvars[0].aval.shape
            ):
                if self._reduced(shift, "reduce_max") == (x, found[1]) and is_length(x.aval.shape[found[1]]):
                    if jax.numpy.issubdtype(x.aval.dtype, np.floating):
                        return Step("softmax", {"axis": found[1], "log": log}, [x], equation)
        return None


def steps_of(jaxpr: Any) -> list[Step]:
    """The steps that the results and effects of `jaxpr` need, in order."""
    matcher, steps = _Matcher(jaxpr), []
    needed = {out for out in jaxpr.outvars if not isinstance(out, Literal)}
    for equation in reversed(jaxpr.eqns):
        if equation.effects or needed.intersection(equation.outvars):
            step = matcher.match(equation) or Step(equation.primitive.name, equation.params, equation.invars, equation)
            needed.update(x for x in step.inputs if not isinstance(x, Literal))
            steps.append(step)
    return steps[::-1]
