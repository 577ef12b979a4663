"""Makes a JAX primitive of a kernel."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from jragged._core import dtypes, kernel_sets, lowering
from jragged._core.kernel_sets import Call, Settings, Spec
from jragged._core.options import current, restored
from jragged._kernels import item_axes

Rule = Callable[..., Any]


def as_list(results: Any) -> list[Any]:
    """One result or several, as a list."""
    return list(results) if isinstance(results, (list, tuple)) else [results]


def _member(aval: Any, batch: int) -> Spec:
    return Spec(aval.shape[batch:], aval.dtype)


def or_zeros(arrays: Sequence[Array | None], like: Sequence[Any]) -> list[Array]:
    """`arrays`, with zeros like the other one in place of each None."""
    return [jnp.zeros(y.shape, y.dtype) if x is None else x for x, y in zip(arrays, like, strict=True)]


def in_some(function: Rule, operands: Sequence[Any], positions: Sequence[int]) -> Rule:
    """`function(*operands)`, as a function of the operands at `positions`."""

    def partial(*values: Array) -> Any:
        given = dict(zip(positions, values, strict=True))
        return function(*(given.get(i, x) for i, x in enumerate(operands)))

    return partial


def jvp_of(function: Rule, primals: Sequence[Array], tangents: Sequence[Array | None]) -> tuple[Any, Any]:
    """`jax.jvp` of `function` in the operands whose tangent is not None."""
    moving = [i for i, tangent in enumerate(tangents) if tangent is not None]
    return jax.jvp(in_some(function, primals, moving), [primals[i] for i in moving], [tangents[i] for i in moving])


class Kernel:
    """A segment kernel on plain arrays.

    The functions given here see one batch member. The primitive itself has `batch` leading axes on every operand and
    result, which is how it is mapped and sharded.

    What it computes is defined in the table of the kernel set `"xla"`.

    Args:
        name: The kernel's name, by which the sets' tables know it.
        shapes: The results' shapes and dtypes, from the operands'.
    """

    def __init__(self, name: str, shapes: Rule) -> None:
        self.name, self._shapes = name, shapes
        self._jvp: Rule = self.jvp_by_definition
        self._transpose: Rule | None = None
        self._primitive = primitive = Primitive(f"jragged_{name}")
        primitive.multiple_results = True
        primitive.def_impl(self._run)
        primitive.def_abstract_eval(self._abstract)
        ad.primitive_jvps[primitive] = self._apply_jvp
        ad.primitive_transposes[primitive] = self._apply_transpose
        batching.fancy_primitive_batchers[primitive] = self._batch
        for target, platform in kernel_sets.PLATFORMS.items():
            mlir.register_lowering(primitive, functools.partial(self._lower, platform=platform), target)
        self._jitted = functools.lru_cache(maxsize=256)(
            lambda params: jax.jit(functools.partial(primitive.bind, **dict(params)), keep_unused=True)
        )

    def bind(self, *operands: Any, **params: Any) -> list[Array]:
        """All the results, for one batch member."""
        return self._primitive.bind(*lowering.vary_together(*operands), batch=0, settings=current(), **params)

    def __call__(self, *operands: Any, **params: Any) -> Array:
        """The only result, for one batch member."""
        [result] = self.bind(*operands, **params)
        return result

    def jvp_by_definition(self, primals: Sequence[Array], tangents: Sequence[Array | None], **params: Any) -> Any:
        """The default derivative rule, which differentiates the definition."""
        return jvp_of(functools.partial(kernel_sets.definition(self.name), **params), primals, tangents)

    def defjvp(self, rule: Rule) -> Rule:
        """Replace the default derivative by `rule(primals, tangents, **params)`. None is a zero tangent."""
        self._jvp = rule
        return rule

    def deftranspose(self, rule: Rule) -> Rule:
        """Set `rule(cotangents, *operands, **params)`, which returns a dict from position to cotangent.

        The operands in which the kernel is being transposed arrive as `Spec`. If the kernel has several results, the
        cotangent of one that is known to be zero arrives as None.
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

    def _abstract(self, *avals: Any, batch: int, settings: Settings, **params: Any) -> list[Any]:
        params.pop("is_in_blocks", None)
        results = as_list(self._shapes(*(_member(aval, batch) for aval in avals), **params))
        # The results' batch axes are sharded like those of the operand that says most about them.
        like = max(avals, key=lambda aval: (any(tuple(aval.sharding.spec)[:batch]), not aval.sharding.mesh.empty))
        return [lowering.result_aval(like, batch, result.shape, result.dtype) for result in results]

    def _batch(self, axis_data: Any, operands: Any, axes: Any, *, batch: int, **params: Any) -> Any:
        mapped = any(axis is not None for axis in axes)
        if mapped:
            operands = lowering.batch_at_front(axis_data, operands, axes)
        results = self._primitive.bind(*operands, batch=batch + mapped, **params)
        return results, [0 if mapped else None] * len(results)

    def _apply_jvp(self, primals: Any, tangents: Any, *, batch: int, settings: Settings, **params: Any) -> Any:
        def member(primals: Any, tangents: Any) -> Any:
            results, tangents_out = map(as_list, self._jvp(primals, tangents, **params))
            return results, [
                t if dtypes.is_inexact(x.dtype) else None for x, t in zip(results, tangents_out, strict=True)
            ]

        moving = [
            None if type(t) is ad.Zero or not dtypes.is_inexact(jax.typeof(x).dtype) else t
            for x, t in zip(primals, tangents, strict=True)
        ]
        avals = self._abstract(*map(jax.typeof, primals), batch=batch, settings=settings, **params)
        if all(t is None for t in moving) or not any(dtypes.is_inexact(aval.dtype) for aval in avals):
            results, tangents_out = (
                self._primitive.bind(*primals, batch=batch, settings=settings, **params),
                [None] * len(avals),
            )
        else:
            with restored(settings):
                results, tangents_out = lowering.vmap_leading(member, batch)(list(primals), moving)
        zeros = [ad.Zero(jax.typeof(result).to_tangent_aval()) for result in results]
        return results, [
            zero if tangent is None else tangent for zero, tangent in zip(zeros, tangents_out, strict=True)
        ]

    def _apply_transpose(self, cotangents: Any, *operands: Any, batch: int, settings: Settings, **params: Any) -> Any:
        specs = [_member(x.aval, batch) if ad.is_undefined_primal(x) else None for x in operands]

        def member(cotangents: Any, known: Any) -> Any:
            assert self._transpose is not None, f"{self.name} is not linear"
            merged = [x if spec is None else spec for x, spec in zip(known, specs, strict=True)]
            return self._transpose(cotangents, *merged, **params)

        known = [x if spec is None else None for x, spec in zip(operands, specs, strict=True)]
        with restored(settings):
            given = [
                None if type(x) is ad.Zero and len(cotangents) > 1 else ad.instantiate_zeros(x) for x in cotangents
            ]
            found = lowering.vmap_leading(member, batch)(given, known)
        return [None if spec is None else found.get(i) for i, spec in enumerate(specs)]

    def _lower(
        self, ctx: Any, *operands: Any, platform: str | None, batch: int, settings: Settings, **params: Any
    ) -> Any:
        if not params.pop("is_in_blocks", False):
            call = kernel_sets.describe(ctx, self.name, settings, platform, batch, params)
            devices = item_axes.spare_devices(ctx.avals_in, call.batch) if call.is_partitioned else 1
            if divided := self._divided(call, devices):
                return divided(ctx, *operands)
        return kernel_sets.lower(ctx, operands, self.name, settings, platform, batch, params)

    def _divided(self, call: Call, devices: int) -> Rule | None:
        """A lowering that XLA can divide along the item axes among so many devices, if the usual one is not."""
        arrays = [*call.operands, *call.results]
        if devices == 1 or all(array.ndim <= 1 for array in arrays) or not kernel_sets.is_opaque(call):
            return None
        named = item_axes.labels(self.name, arrays, call.params)
        if named is None:
            definition = kernel_sets.SETS[kernel_sets.DEFINITIONS].table[self.name]
            return lambda ctx, *operands: definition.lower(ctx, call, operands)
        counts = item_axes.block_counts(named, arrays, devices)
        if not counts:
            return None

        def on_block(*operands: Array) -> list[Array]:
            return self._primitive.bind(*operands, batch=0, settings=call.settings, is_in_blocks=True, **call.params)

        function: Rule = on_block
        for name, count in counts.items():
            function = item_axes.in_blocks(function, name, count, named, arrays)
        function = lowering.vmap_leading(function, len(call.batch))
        return lambda ctx, *operands: lowering.lower_untyped(ctx, function, *operands)
