"""Everything that jragged assumes about JAX beyond its public API, each with its reason.

No module outside this folder may import `jax._src`. This file serves the ops, and importing it cannot fail on a JAX
that has moved a private name. `dimensions` and `tracing` serve `jragged.vmap`, and are imported at its first use.
`tests/core/test_jax_internals.py` has a test for each assumption.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any

import jax
from jax.extend.core import ClosedJaxpr, JaxprEqn, primitives
from jax.interpreters import mlir, partial_eval

# ---------------------------------------------------------------------------------------------------------------------
# The parameters of primitives, which JAX does not document
# ---------------------------------------------------------------------------------------------------------------------


def open_jaxpr(jaxpr: Any) -> Any:
    """The equations and variables of a jaxpr. Some primitives, in some versions, wrap them with their constants."""
    return getattr(jaxpr, "jaxpr", jaxpr)


def body_of_call(params: Mapping[str, Any]) -> Any:
    """The function that `jit`, `checkpoint`, `custom_jvp` or `custom_vjp` calls. They name it in two ways."""
    return params["jaxpr"] if "jaxpr" in params else params["call_jaxpr"]


def scan_counts(params: Mapping[str, Any]) -> tuple[int, int]:
    """How many of a scan's operands are constants, and how many are carried. Newer JAX keeps a tree, not counts."""
    if "num_consts" in params:
        return params["num_consts"], params["num_carry"]
    constants, carry, _ = params["ft_in"].unpack()
    return len(constants), len(carry)


def platforms_of_branches(params: Mapping[str, Any]) -> list[tuple[str, ...]] | None:
    """For a `cond` that `lax.platform_dependent` made, the keywords that name each branch. Otherwise None."""
    platforms = params.get("branches_platforms")
    return None if platforms is None else [names or ("default",) for names in platforms]


def applies_a_function(params: Mapping[str, Any]) -> bool:
    """Whether a `scatter` is `x.at[...].apply(f)`. It is the primitive of `set` too, which computes nothing."""
    return params["update_jaxpr"] is not None and bool(params["update_jaxpr"].eqns)


def shard_map_options(params: Mapping[str, Any]) -> dict[str, Any]:
    """The keyword arguments of `jax.shard_map` that made an equation."""
    names = {"mesh": "mesh", "in_specs": "in_specs", "out_specs": "out_specs", "check_vma": "check_vma"}
    return {name: params[key] for name, key in (names | {"axis_names": "newly_manual_axes"}).items()}


# ---------------------------------------------------------------------------------------------------------------------
# What a lowering rule needs to know about its program
# ---------------------------------------------------------------------------------------------------------------------


def is_exporting(ctx: Any) -> bool:
    """Whether a lowering rule is working for `jax.export`, which refuses callbacks. JAX offers no other sign of it."""
    return ctx.module_context.lowering_parameters.for_export


def is_on_one_device(ctx: Any) -> bool:
    """Whether the program that is being lowered is not partitioned. XLA cannot partition a call with a side effect."""
    return getattr(ctx.module_context.axis_context, "num_devices", None) == 1


def is_partitioned(ctx: Any) -> bool:
    """Whether XLA will divide what is being lowered among devices, as it does unless a `shard_map` has done so."""
    context = ctx.module_context.axis_context
    if hasattr(context, "manual_axes"):
        return any(size > 1 for name, size in context.mesh.shape.items() if name not in context.manual_axes)
    return not is_on_one_device(ctx)


def has_backend(ctx: Any) -> bool:
    """Whether the platform that is being lowered for is here. A callback cannot be lowered without its backend."""
    try:
        ctx.module_context.get_backend()
    except (RuntimeError, ValueError):
        return False
    return True


def is_directly_in_shard_map(axes: Iterable[Any]) -> bool:
    """Whether an uncached lowering rule is writing into the very body of the `shard_map` over `axes`.

    All devices reach that place together. They may not reach a branch, a loop, or a function that those could call.
    """
    names = ""
    operation = mlir.ir.InsertionPoint.current.block.owner.operation
    while operation.name == "sdy.manual_computation":
        names += str(operation.attributes["manual_axes"])
        operation = operation.parent
    return all(f'"{axis}"' in names for axis in axes)


def without_varying_axes() -> AbstractContextManager[Any]:
    """A context in which `shard_map` tracks no varying axes. Kernels written for Pallas do not declare theirs."""
    from jax._src import config

    return config._check_vma(False)


# ---------------------------------------------------------------------------------------------------------------------
# Taking a jaxpr apart
# ---------------------------------------------------------------------------------------------------------------------


def without_dead_code(jaxpr: Any) -> Any:
    """The open `jaxpr` with the same inputs, and only the work that its results need, as `jit` would lower it."""
    return partial_eval.dce_jaxpr(jaxpr, [True] * len(jaxpr.outvars), instantiate=True)[0]


def with_needed_inputs(closed: Any) -> tuple[Any, list[bool]]:
    """A closed jaxpr with only the work and the inputs that its results need, and which inputs those are."""
    jaxpr, needed = partial_eval.dce_jaxpr(closed.jaxpr, [True] * len(closed.jaxpr.outvars))
    return ClosedJaxpr(jaxpr, closed.consts), needed


def bind_again(equation: JaxprEqn, operands: Sequence[Any], params: Mapping[str, Any]) -> list[Any]:
    """The results of `equation` on other operands, under the mesh and settings of its trace, as in `eval_jaxpr`."""
    primitive = equation.primitive
    with equation.ctx.manager:
        results = primitive.bind(*operands, **primitive.get_bind_params(params))
    return list(results) if primitive.multiple_results else [results]


def is_valid_in(value: Any, trace: Any) -> bool:
    """Whether `value` is concrete, or belongs to `trace` or to one around it."""
    from jax._src.core import unsafe_get_trace_stack

    return not isinstance(value, jax.core.Tracer) or value._trace in unsafe_get_trace_stack(trace)


def weakly_typed(array: Any) -> Any:
    """`array` with the weak type of a Python scalar, which no public function gives."""
    return primitives.convert_element_type_p.bind(array, new_dtype=array.dtype, weak_type=True, sharding=None)


# ---------------------------------------------------------------------------------------------------------------------
# Eager calls that compile nothing
# ---------------------------------------------------------------------------------------------------------------------


# `trace_context()` gives all the settings that a trace depends on, which JAX shows only to `jit`'s own cache.
try:
    from jax._src.config import trace_context as trace_context
    from jax._src.interpreters.pxla import batched_device_put
except ImportError:
    CAN_RUN_EAGERLY = False  # Every eager call is then compiled.
else:
    CAN_RUN_EAGERLY = True


def on_device(array: Any, is_weak: bool, sharding: Any, is_committed: bool) -> Any:
    """A NumPy array as a JAX array on one device. `device_put` cannot make it weakly typed, and is far slower."""
    aval = jax.core.ShapedArray(array.shape, array.dtype, weak_type=is_weak)
    return batched_device_put(aval, sharding, [array], list(sharding.device_set), committed=is_committed)


def evaluator(dimension: Any) -> Callable[[Mapping[str, int]], int]:
    """Gives the value of `dimension` from those of its symbols. JAX prints it as Python, save that `^` is the power."""
    code = compile(str(dimension).replace("^", "**"), "<size>", "eval")
    return functools.partial(eval, code, {"floordiv": operator.floordiv, "mod": operator.mod, "max": max, "min": min})
