"""Convolution and pooling. Along a length axis, each result is computed from a copy of its own window."""

from __future__ import annotations

import math
from typing import Any

import jax.numpy as jnp
from jax import Array

from jragged import _fuse
from jragged._core import dtypes
from jragged._vmap.errors import NoRuleError
from jragged._vmap.interpreter.batch import Batch
from jragged._vmap.interpreter.equations import Equation
from jragged._vmap.interpreter.evaluation import rule
from jragged._vmap.interpreter.lookup import Grid, filled
from jragged._vmap.interpreter.values import Value, local, stored
from jragged._vmap.rules.slicing import shifted
from jragged._vmap.sizes import is_length, length_axes, replaced, unit

_POOLS = {"reduce_window_sum": "sum", "reduce_window_max": "max", "reduce_window_min": "min"}


def _windows(
    batch: Batch, x: Value, axis: int, count: Any, size: int, stride: int, low: Any, spacing: int, dilation: int
) -> tuple[Value, Value]:
    """`count` windows, on a new first axis, of `size` items on `axis`; and which of those items exist."""
    if length_axes(x.shape) != [axis] or is_length(size):
        raise NoRuleError("it needs a window of fixed size that slides along one length axis")
    shape = (count, *replaced(x.shape, axis, size))
    if batch.fuses and stride == spacing == 1 and math.prod(unit(shape)) <= _fuse.NARROW:
        # A shift for each place in the window can be fused.
        def stacked(x: Value) -> Value:
            parts = [shifted(batch, stored(batch, x, axis), batch.size(i * dilation - low), count) for i in range(size)]
            return Value(jnp.concatenate([part.data for part in parts], 1 + axis)[:, None], shape, True, (0,))

        return stacked(x), stacked(Value(jnp.ones(unit(x.shape), bool), x.shape))
    grid = Grid(batch, shape, [1 + a for a in range(len(x.shape)) if a != axis])
    at, gap = jnp.divmod(grid.position(0) * stride + grid.position(1 + axis) * dilation - grid.size(low), spacing)
    return grid.read(x, {axis: at}, gap == 0)


def _on_one_window(eqn: Equation, at: int, *names: str) -> Equation:
    """`step` with no padding, and with 1 for these parameters, on its spatial axis `at`."""
    ones = {name: replaced(eqn.params[name], at, 1) for name in names}
    return eqn.with_params(padding=replaced(eqn.params["padding"], at, (0, 0)), **ones)


@rule("conv_general_dilated", always=True)
def _convolution(batch: Batch, eqn: Equation, x: Value, kernel: Value) -> list[Value]:
    params, (x_axes, kernel_axes, out_axes) = eqn.params, eqn.params["dimension_numbers"]
    lengths = length_axes(x.shape)
    if length_axes(kernel.shape) or x_axes[1] in lengths or (lengths and params["batch_group_count"] != 1):
        raise NoRuleError("its kernel must have a fixed size")
    if set(lengths) <= {x_axes[0]}:
        return local(batch, eqn.bind, [x, kernel], eqn.results, [{x_axes[0]: out_axes[0]}, {}], linear=True)
    at = max(map(x_axes.index, lengths))
    names = "window_strides", "lhs_dilation", "rhs_dilation"
    stride, spacing, dilation = (params[name][at - 2] for name in names)
    count, size, low = eqn.shape[out_axes[at]], kernel.shape[kernel_axes[at]], params["padding"][at - 2][0]
    if not is_length(count):
        raise NoRuleError("its result must have a length axis")
    windows, _ = _windows(batch, x, x_axes[at], count, size, stride, low, spacing, dilation)
    one = _on_one_window(eqn, at - 2, *names)

    def convolve(window: Array, weights: Array) -> list[Array]:
        if len(x_axes) > 3 or params["feature_group_count"] != 1:
            return one.bind(window[0], weights)
        # A window as wide as the kernel makes a matrix product, whose gradient is far cheaper.
        options = {"precision": params["precision"], "preferred_element_type": eqn.dtype}
        product = jnp.einsum("nck,ock->no", window[0].transpose(x_axes), weights.transpose(kernel_axes), **options)
        return [jnp.moveaxis(product[..., None], (0, 1, 2), out_axes)]

    return local(batch, convolve, [windows, kernel], eqn.results, [{0: out_axes[at]}, {}], linear=True)


@rule(*_POOLS)
def _pool(batch: Batch, eqn: Equation, x: Value) -> list[Value]:
    names = "window_strides", "base_dilation", "window_dilation"
    params, op, [axis, *_] = eqn.params, _POOLS[eqn.name], length_axes(x.shape) or [0]
    stride, spacing, dilation = (params[name][axis] for name in names)
    count, size, low = eqn.shape[axis], params["window_dimensions"][axis], params["padding"][axis][0]
    if not is_length(count):
        raise NoRuleError("its result must have a length axis")
    items, found = _windows(batch, x, axis, count, size, stride, low, spacing, dilation)
    windows = filled(batch, items, found, dtypes.identity(op, x.dtype))
    one = _on_one_window(eqn, axis, *names)
    others = [replaced(one.params[name], axis, 1) for name in (*names, "window_dimensions")]
    is_a_plain_sum = op == "sum" and {1} == set().union(*others) and not any(map(any, one.params["padding"]))

    def pool(window: Array) -> list[Array]:
        """A plain sum can be fused. A maximum would share its gradient among ties, which pooling does not."""
        return [window[0].sum(axis, x.dtype, keepdims=True)] if is_a_plain_sum else one.bind(window[0])

    return local(batch, pool, [windows], eqn.results, [{0: axis}])
