"""Makes a JAX primitive of a kernel, and chooses between its two implementations."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir
from jax.sharding import PartitionSpec

from jragged._core import dtypes, lowering
from jragged._core.options import options, use_native
from jragged._kernels import ffi

Spec = jax.ShapeDtypeStruct
Rule = Callable[..., Any]


def _as_list(results: Any) -> list[Any]:
    return list(results) if isinstance(results, (list, tuple)) else [results]


def _member(aval: Any, batch: int) -> Spec:
    return Spec(aval.shape[batch:], aval.dtype)


def _kernel_set(native: bool) -> Any:
    # Rules run long after the call that they serve, perhaps under other options.
    return options(kernels="native" if native else "xla")


def always(*_: Spec, **__: Any) -> bool:
    """A `native=` rule for a kernel that the library handles whatever its operands."""
    return True


def jvp_of(function: Rule, primals: Sequence[Array], tangents: Sequence[Array | None]) -> tuple[Any, Any]:
    """`jax.jvp` of `function` in the operands whose tangent is not None."""
    moving = [i for i, tangent in enumerate(tangents) if tangent is not None]

    def partial(*values: Array) -> Any:
        given = dict(zip(moving, values, strict=True))
        return function(*(given.get(i, primal) for i, primal in enumerate(primals)))

    return jax.jvp(partial, [primals[i] for i in moving], [tangents[i] for i in moving])


class Kernel:
    """A segment kernel on plain arrays.

    The functions given here see one batch member. The primitive itself has `batch` leading axes on every operand and
    result, which is how it is mapped and sharded.

    Args:
        name: The kernel's name, here and in the C++ library.
        xla: The definition, in pure JAX.
        shapes: The results' shapes and dtypes, from the operands'.
        native: Whether the C++ library handles these operands and parameters.
        loops: Whether `xla` loops a number of times that depends on the data.
    """

    def __init__(self, name: str, xla: Rule, shapes: Rule, *, native: Rule | None = None, loops: bool = False) -> None:
        self.name, self._xla, self._shapes, self._native, self._loops = name, xla, shapes, native, loops
        self._jvp: Rule = lambda primals, tangents, **params: jvp_of(
            functools.partial(xla, **params), primals, tangents
        )
        self._transpose: Rule | None = None
        self._primitive = primitive = Primitive(f"jragged_{name}")
        primitive.multiple_results = True
        primitive.def_impl(self._run)
        primitive.def_abstract_eval(self._abstract)
        ad.primitive_jvps[primitive] = self._apply_jvp
        ad.primitive_transposes[primitive] = self._apply_transpose
        batching.fancy_primitive_batchers[primitive] = self._batch
        mlir.register_lowering(primitive, self._lower_xla)
        mlir.register_lowering(primitive, self._lower_cpu, platform="cpu")
        self._jitted = functools.lru_cache(maxsize=256)(
            lambda params: jax.jit(functools.partial(primitive.bind, **dict(params)), keep_unused=True)
        )

    def bind(self, *operands: Any, **params: Any) -> list[Array]:
        """All the results, for one batch member."""
        return self._primitive.bind(*lowering.vary_together(*operands), batch=0, native=use_native(), **params)

    def __call__(self, *operands: Any, **params: Any) -> Array:
        """The only result, for one batch member."""
        [result] = self.bind(*operands, **params)
        return result

    def defjvp(self, rule: Rule) -> Rule:
        """Replace differentiation of the XLA form by `rule(primals, tangents, **params)`. None is a zero tangent."""
        self._jvp = rule
        return rule

    def deftranspose(self, rule: Rule) -> Rule:
        """Set `rule(cotangents, *operands, **params)`, which returns a dict from position to cotangent.

        The operands in which the kernel is being transposed arrive as `Spec`.
        """
        self._transpose = rule
        return rule

    def deflinear(self, *positions: int) -> None:
        """Declare the kernel linear in each of these operands on its own."""

        def rule(primals: Sequence[Array], tangents: Sequence[Array | None], **params: Any) -> tuple[Array, Array]:
            moving = [i for i in positions if tangents[i] is not None]
            terms = [self(*primals[:i], tangents[i], *primals[i + 1 :], **params) for i in moving]
            return self(*primals, **params), functools.reduce(jnp.add, terms)

        self.defjvp(rule)

    def _run(self, *operands: Any, **params: Any) -> Any:
        with jax.disable_jit(False):
            return self._jitted(tuple(params.items()))(*operands)

    def _abstract(self, *avals: Any, batch: int, native: bool, **params: Any) -> list[Any]:
        results = _as_list(self._shapes(*(_member(aval, batch) for aval in avals), **params))
        like = max(avals, key=lambda aval: (any(tuple(aval.sharding.spec)[:batch]), not aval.sharding.mesh.empty))
        return [lowering.result_aval(like, batch, result.shape, result.dtype) for result in results]

    def _batch(self, axis_data: Any, operands: Any, axes: Any, *, batch: int, **params: Any) -> Any:
        mapped = any(axis is not None for axis in axes)
        if mapped:
            operands = lowering.batch_at_front(axis_data, operands, axes)
        results = self._primitive.bind(*operands, batch=batch + mapped, **params)
        return results, [0 if mapped else None] * len(results)

    def _apply_jvp(self, primals: Any, tangents: Any, *, batch: int, native: bool, **params: Any) -> Any:
        def member(primals: Any, tangents: Any) -> Any:
            results, slopes = map(_as_list, self._jvp(primals, tangents, **params))
            return results, [t if dtypes.is_inexact(x.dtype) else None for x, t in zip(results, slopes, strict=True)]

        moving = [
            None if type(t) is ad.Zero or not dtypes.is_inexact(jax.typeof(x).dtype) else t
            for x, t in zip(primals, tangents, strict=True)
        ]
        avals = self._abstract(*map(jax.typeof, primals), batch=batch, native=native, **params)
        if all(t is None for t in moving) or not any(dtypes.is_inexact(aval.dtype) for aval in avals):
            results, slopes = self._primitive.bind(*primals, batch=batch, native=native, **params), [None] * len(avals)
        else:
            with _kernel_set(native):
                results, slopes = lowering.vmap_leading(member, batch)(list(primals), moving)
        zeros = [ad.Zero(jax.typeof(result).to_tangent_aval()) for result in results]
        return results, [zero if slope is None else slope for zero, slope in zip(zeros, slopes, strict=True)]

    def _apply_transpose(self, cotangents: Any, *operands: Any, batch: int, native: bool, **params: Any) -> Any:
        specs = [_member(x.aval, batch) if ad.is_undefined_primal(x) else None for x in operands]

        def member(cotangents: Any, known: Any) -> Any:
            assert self._transpose is not None, f"{self.name} is not linear"
            merged = [x if spec is None else spec for x, spec in zip(known, specs, strict=True)]
            return self._transpose(cotangents, *merged, **params)

        known = [x if spec is None else None for x, spec in zip(operands, specs, strict=True)]
        with _kernel_set(native):
            found = lowering.vmap_leading(member, batch)([*map(ad.instantiate_zeros, cotangents)], known)
        return [None if spec is None else found.get(i) for i, spec in enumerate(specs)]

    def _lower_xla(self, ctx: Any, *operands: Any, batch: int, native: bool, **params: Any) -> Any:
        def function(*operands: Array) -> list[Array]:
            mapped = lowering.vmap_leading(lambda *xs: _as_list(self._xla(*xs, **params)), batch)
            if self._loops and batch:
                mapped = _on_each_device(mapped, operands[0].shape[0])
            with _kernel_set(native), jax.numpy_dtype_promotion("standard"), jax.numpy_rank_promotion("allow"):
                return mapped(*operands)

        return lowering.lower_untyped(ctx, function, *operands)

    def _lower_cpu(self, ctx: Any, *operands: Any, batch: int, native: bool, **params: Any) -> Any:
        if native and self._native is not None and ffi.can_call([*ctx.avals_in, *ctx.avals_out]):
            if self._native(*(_member(aval, batch) for aval in ctx.avals_in), **params):
                return ffi.lower(ctx, operands, self.name, batch, params)
        return self._lower_xla(ctx, *operands, batch=batch, native=native, **params)


def _on_each_device(function: Rule, size: int) -> Rule:
    """`function` on each device's part of a stack, so that devices need not agree on when a loop ends."""
    mesh = jax.sharding.get_abstract_mesh()
    names = []
    for name in () if mesh.manual_axes else mesh.auto_axes:
        if size % mesh.shape[name] == 0:
            names.append(name)
            size //= mesh.shape[name]
    if not names:
        return function
    spec = PartitionSpec(tuple(names))
    return jax.shard_map(function, mesh=mesh, in_specs=spec, out_specs=spec, check_vma=False)
