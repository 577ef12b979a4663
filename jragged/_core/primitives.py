"""What jragged knows of JAX's primitives, for the paths that compute them without XLA.

The eager path and the fuser find their rules by a primitive's name, and read only some of its parameters. A parameter
that a later JAX adds, or another library's primitive of the same name, would be computed wrongly and in silence. So
both ask `is_understood` first, and leave the rest to XLA.
"""

from __future__ import annotations

import jax.numpy as jnp
from jax import lax
from jax.extend.core import Primitive, primitives

from jragged._core.jaxprs import Equation

_OF_JAX = {own.name: own for module in (primitives, lax) for own in vars(module).values() if isinstance(own, Primitive)}

_SCATTER = "dimension_numbers mode update_jaxpr update_consts indices_are_sorted unique_indices"
_BY_PRIMITIVES = {
    "argmax argmin": "axes index_dtype",
    "bitcast_convert_type": "new_dtype",
    "broadcast_in_dim": "shape broadcast_dimensions",
    "concatenate": "dimension",
    "convert_element_type": "new_dtype weak_type",
    "cumsum cumprod cummax cummin": "axis reverse",
    "dim_as_value": "dim",
    "dot_general": "dimension_numbers preferred_element_type",
    "dynamic_slice": "slice_sizes",
    "gather": "dimension_numbers slice_sizes mode fill_value indices_are_sorted unique_indices",
    "integer_pow": "y",
    "iota": "dtype shape dimension",
    "name": "name",
    "pad": "padding_config",
    "reduce_sum reduce_prod reduce_max reduce_min reduce_or reduce_and": "axes",
    "reshape": "new_sizes dimensions",
    "rev squeeze": "dimensions",
    "round": "rounding_method",
    "scatter scatter-add scatter-max scatter-min": _SCATTER,
    "slice": "start_indices limit_indices strides",
    "sort": "dimension is_stable num_keys",
    "split": "sizes axis",
    "stack unstack": "axis",
    "transpose": "permutation",
}
_FOLLOWED = {name: frozenset(params.split()) for names, params in _BY_PRIMITIVES.items() for name in names.split()}
"""The parameters that the rules follow, whatever their values."""

_PLACEMENT = ("sharding", "out_sharding")
"""These change no value, and neither path takes an array that lies on a mesh."""

_ONLY_UNSET = ("accuracy", "out_dtype")
"""The rules know these only at their default of None."""


def _is_plain_precision(precision: object) -> bool:
    """A CPU multiplies in full at every `Precision`. An algorithm, by contrast, may round its operands."""
    parts = precision if isinstance(precision, tuple) else (precision,)
    return all(part is None or isinstance(part, lax.Precision) for part in parts)


def unknown_parameters(equation: Equation) -> list[str]:
    """Those parameters of `equation` whose meaning the rules would miss."""
    name = equation.primitive.name

    def is_known(key: str, value: object) -> bool:
        if key in _ONLY_UNSET:
            return value is None
        if key == "precision" and name == "dot_general":
            return _is_plain_precision(value)
        return key in _PLACEMENT or key in _FOLLOWED.get(name, ())

    return [key for key, value in equation.params.items() if not is_known(key, value)]


def is_understood(equation: Equation) -> bool:
    """Whether a rule for the name of this primitive would compute `equation`. Jragged's own always are."""
    primitive = equation.primitive
    if primitive.name.startswith("jragged_"):
        return True
    # JAX does not export the primitive that makes an array of a symbolic size.
    is_of_jax = _OF_JAX.get(primitive.name) is primitive or primitive.name == "dim_as_value"
    return is_of_jax and not unknown_parameters(equation)


def converts_flags(equation: Equation) -> bool:
    """Whether `equation` makes floats of booleans.

    XLA turns a product with such floats into a selection, so `nan * False` is 0 in a compiled program. The other paths
    must do the same.
    """
    if equation.primitive is not lax.convert_element_type_p or equation.invars[0].aval.dtype != bool:
        return False
    return jnp.issubdtype(equation.outvars[0].aval.dtype, jnp.floating)
