"""An equation of a row function's jaxpr, as the rules see it."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax
from jax import Array
from jax.extend import core

from jragged._core import jaxprs, lowering
from jragged._core.jax_internals import tracing as jax_tracing
from jragged._vmap.errors import NoRuleError
from jragged._vmap.sizes import Size, is_length, length_axes

ELEMENTWISE = """
    abs acos acosh add add_any and asin asinh atan atan2 atanh bessel_i0e bessel_i1e cbrt ceil clamp clz complex conj
    convert_element_type copy cos cosh digamma div eq eq_to erf erf_inv erfc exp exp2 expm1 floor ge gt igamma
    igamma_grad_a igammac imag integer_pow is_finite le le_to lgamma log log1p log2 logistic lt lt_to max min mul mulhi
    name ne neg nextafter not one_minus_square or polygamma population_count pow random_clone random_fold_in
    random_gamma_grad real reduce_precision regularized_incomplete_beta rem round rsqrt select_n shift_left
    shift_right_arithmetic shift_right_logical sign sin sinh sqrt square stop_gradient sub tan tanh threefry2x32 xor
    zeta acospi asinpi atan2pi atanpi cospi exp2m1 fma fmuladd log2p1 polynomial sinpi tanpi
""".split()  # noqa: SIM905


class Equation(NamedTuple):
    """One equation, or a few that have been recognised as one operation. The `original` has their results."""

    name: str
    params: dict[str, Any]
    inputs: Sequence[jaxprs.Variable]
    original: jaxprs.Equation

    @property
    def results(self) -> list[Any]:
        """The shape and dtype of each result."""
        return [out.aval for out in self.original.outvars]

    @property
    def shape(self) -> tuple[Any, ...]:
        """The shape of the first result."""
        return self.results[0].shape

    @property
    def dtype(self) -> Any:
        """The dtype of the first result."""
        return self.results[0].dtype

    def with_params(self, **params: Any) -> Equation:
        """This equation with other parameters."""
        return self._replace(params={**self.params, **params})

    def bind(self, *arrays: Any) -> list[Array]:
        """The primitive's results on plain arrays."""
        if lengths_in(self.params):
            raise NoRuleError("one of its parameters depends on the length")
        primitive = self.original.primitive
        # Shardings were worked out for one row's shapes, not for the buffers.
        params = jax_tracing.without_shardings(self.params)
        results = primitive.bind(*lowering.vary_together(*arrays), **primitive.get_bind_params(params))
        return list(results) if primitive.multiple_results else [results]


def lengths_in(params: Mapping[str, Any]) -> list[Size]:
    """The symbolic sizes among the parameters of a primitive, such as the start of a slice."""
    tuples = [value for value in params.values() if isinstance(value, tuple)]
    return [*filter(is_length, [*params.values(), *jax.tree.leaves(tuples)])]


def uses_length(equation: core.JaxprEqn) -> bool:
    """Whether a row's length appears anywhere in `equation`."""
    return (
        any(length_axes(getattr(x.aval, "shape", ())) for x in [*equation.invars, *equation.outvars])
        or bool(lengths_in(equation.params))
        or any(uses_length(inner) for jaxpr in core.jaxprs_in_params(equation.params) for inner in jaxpr.eqns)
    )
