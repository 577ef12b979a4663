"""Finds the equations of a softmax in a jaxpr, so that they can become one step."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax.extend.core import Literal

from jragged._vmap.interpreter.equations import Equation
from jragged._vmap.sizes import Shape, is_length


class _View(NamedTuple):
    """A variable, and for each axis of something made from it, the variable's axis that it follows, if any."""

    variable: Any
    axes: tuple[int | None, ...]

    def of(self, variable: Any, to: Mapping[int, int]) -> _View:
        return _View(variable, tuple(None if axis is None else to.get(axis) for axis in self.axes))


def _whole(variable: Any) -> _View:
    return _View(variable, tuple(range(variable.aval.ndim)))


class Matcher:
    """Recognises `jax.nn.softmax` and `log_softmax` along a length axis, also as `jax.vmap` has rearranged them."""

    def __init__(self, jaxpr: Any) -> None:
        self._makers = {out: equation for equation in jaxpr.eqns for out in equation.outvars}

    def _maker(self, variable: Any, *names: str) -> Any:
        equation = None if isinstance(variable, Literal) else self._makers.get(variable)
        return equation if equation is not None and equation.primitive.name in names else None

    def _before(self, view: _View, *names: str) -> _View:
        """`view` traced back through transposes and through any of these primitives."""
        while equation := self._maker(view.variable, "transpose", *names):
            name, first, source = equation.primitive.name, equation.invars[0], equation.invars[-1]
            if name == "max" and not (isinstance(first, Literal) and np.all(first.val == -np.inf)):
                break
            to = dict(enumerate(equation.params.get("permutation", range(source.aval.ndim))))
            if name == "broadcast_in_dim":
                to = {int(new): old for old, new in enumerate(equation.params["broadcast_dimensions"])}
            view = view.of(source, to)
        return view

    def _input(self, view: _View, name: str) -> _View | None:
        """The operand of the elementwise `name` that gave `view`."""
        equation = self._maker((view := self._before(view)).variable, name)
        return equation and self._before(_View(equation.invars[0], view.axes))

    def _reduction(self, view: _View, name: str, shape: Shape, *skipped: str) -> tuple[_View, int] | None:
        """If `view` is a reduction over one axis of an array of `shape`, broadcast back: its operand, and that axis."""
        view = self._before(view._replace(axes=view.axes or (None,) * len(shape)), "broadcast_in_dim", *skipped)
        equation = self._maker(view.variable, name)
        if equation is None or len(equation.params["axes"]) != 1 or view.axes.count(None) != 1:
            return None
        gone, axis = int(equation.params["axes"][0]), view.axes.index(None)
        axes = tuple(gone if own is None else own + (own >= gone) for own in view.axes)
        return self._before(_View(equation.invars[0], axes)), axis

    def match(self, equation: Any) -> Equation | None:
        """The step that stands for `equation` and what leads up to it, if that is a softmax."""
        if equation.primitive.name not in ("div", "sub"):
            return None
        # The shapes to find, with `shifted = x - max(x)`, are `exp(shifted) / sum(exp(shifted))` and
        # `shifted - log(sum(exp(shifted)))`.
        log, out = equation.primitive.name == "sub", equation.outvars[0].aval
        top, bottom = map(_whole, equation.invars)
        shifted, total = (top, self._input(bottom, "log")) if log else (self._input(top, "exp"), bottom)
        if not shifted or not total or not jnp.issubdtype(out.dtype, np.floating):
            return None
        if shifted != _whole(shifted.variable):
            return None
        summed, difference = self._reduction(total, "reduce_sum", out.shape), self._maker(shifted.variable, "sub")
        if not summed or not difference or self._input(summed[0], "exp") != shifted:
            return None
        (x, shift), axis = difference.invars, summed[1]
        # Softmax does not depend on its shift, so neither does its gradient.
        peak = self._reduction(_whole(shift), "reduce_max", out.shape, "stop_gradient", "max")
        if x.aval.shape == out.shape and is_length(out.shape[axis]) and peak == (self._before(_whole(x)), axis):
            return Equation("softmax", {"axis": axis, "log": log}, [x], equation)
        return None
