"""`dot_general`: which kernel it needs depends on where its length axes go."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jragged import _kernels as K
from jragged._core import dtypes, lowering
from jragged._vmap.errors import NoRuleError
from jragged._vmap.interpreter import pairs
from jragged._vmap.interpreter.attention import Labels, Scores
from jragged._vmap.interpreter.batch import Batch
from jragged._vmap.interpreter.bounded import widened
from jragged._vmap.interpreter.equations import Equation
from jragged._vmap.interpreter.evaluation import rule
from jragged._vmap.interpreter.values import TIDY, Constant, Type, Value, compute, local, slots_of, stored
from jragged._vmap.rules.reductions import reduced
from jragged._vmap.sizes import is_length, length_axes, replaced, unit


class _Term(NamedTuple):
    """An operand, with a label for each axis as in `einsum`."""

    value: Value
    labels: Labels

    @property
    def varying(self) -> list[Any]:
        return [self.labels[axis] for axis in self.value.axes]

    @property
    def fixed(self) -> list[Any]:
        """The labels of the axes that have more than one entry in the buffer."""
        return [label for label, size in zip(self.labels, unit(self.value.shape), strict=True) if size != 1]

    def along(self, batch: Batch, label: Any) -> Array:
        return stored(batch, self.value, self.labels.index(label)).data


def _grouped(array: Array, labels: Labels, *groups: Sequence[Any]) -> Array:
    """A buffer with one axis for each group of `labels`. Axes in no group have size 1."""
    named = [[1 + labels.index(label) for label in group] for group in groups]
    order = [0, *(axis for group in named for axis in group)]
    shape = [math.prod(array.shape[axis] for axis in group) for group in named]
    return array.transpose(*order, *(axis for axis in range(array.ndim) if axis not in order)).reshape(
        len(array), *shape
    )


def _ungrouped(array: Array, held: Sequence[Any], out: Labels, shape: Sequence[Any]) -> Array:
    """The buffer of a result with the labels `out`, from one that holds the axes `held` in that order."""
    array = array.reshape(len(array), *(shape[out.index(label)] for label in held))
    order = [1 + list(held).index(label) for label in out if label in held]
    return array.transpose(0, *order).reshape(len(array), *unit(shape))


def _product(a: Array, a_labels: Labels, b: Array, b_labels: Labels, out: Labels, **options: Any) -> Array:
    both = [label for label in a_labels if label in b_labels]
    summed, heads = ([label for label in both if (label in out) == kept] for kept in (False, True))
    numbers = [tuple([labels.index(x) for x in group] for labels in (a_labels, b_labels)) for group in (summed, heads)]
    held = heads + [label for label in (*a_labels, *b_labels) if label not in both]
    a, b = lowering.vary_together(a, b)
    result = lax.dot_general(a, b, tuple(numbers), **options)  # type: ignore[arg-type]
    return result.transpose([held.index(label) for label in out])


def _at_precision(*precisions: Any) -> AbstractContextManager[Any]:
    """Make the `precision` parameters of some products JAX's default, which is where the kernels take theirs from.

    The default has one name for all operands. Where that cannot say what was asked, it is the highest.
    """
    asked = {one for both in precisions for one in (both if type(both) is tuple else [both])} - {None}
    if not asked:
        return contextlib.nullcontext()
    match list(asked):
        case [lax.Precision() | lax.DotAlgorithmPreset.DEFAULT as only]:
            return jax.default_matmul_precision(only.name.lower())
        case [lax.DotAlgorithmPreset() as only]:
            return jax.default_matmul_precision(only.name)
    return jax.default_matmul_precision("highest")


def _in_dtype(kernel: Callable[..., Array], a: Array, b: Array, offsets: Array, dtype: Any) -> Array:
    work = jnp.int32 if dtype == jnp.bool_ else dtype
    return kernel(a.astype(work), b.astype(work), offsets).astype(dtype)


def _with_shared_matrix(
    batch: Batch, items: _Term, matrix: _Term, out: Labels, result: Type, options: dict[str, Any]
) -> Value:
    """One plain product of two matrices, the form in which XLA transposes no buffer, forward or backward."""
    summed = [label for label in items.fixed if label not in out]
    own, new = ([label for label in term.fixed if label in out] for term in (items, matrix))
    slots = slots_of(batch, items.value)
    values = _grouped(items.value.data, items.labels, own, summed)
    values = values[:, 0] if values.shape[1] == 1 else values
    weights = _grouped(jnp.asarray(matrix.value.data)[None], matrix.labels, summed, new)[0]
    values = values if items.value.hint is TIDY else slots.sealed(values)
    values, weights = lowering.vary_together(values, weights)
    found = slots.gated(lax.dot_general(values, weights, (([values.ndim - 1], [0]), ([], [])), **options))
    axes = tuple(map(out.index, items.varying))
    return Value(_ungrouped(found, own + new, out, result.shape), result.shape, True, axes)


def _with_row_matrix(batch: Batch, items: _Term, matrix: _Term, out: Labels, result: Type) -> Value:
    """Each item times a matrix of its row."""
    axis = out.index(items.varying[0])
    heads = [label for label in items.fixed if label in matrix.labels and label in out]
    summed = [label for label in items.fixed if label not in out]
    own, new = ([label for label in term.fixed if label not in heads + summed] for term in (items, matrix))
    slots, width = batch.slots(result.shape[axis]), math.prod(result.shape[out.index(label)] for label in own)
    values = _grouped(items.value.data, items.labels, own, heads, summed)
    values = values.reshape(len(values) * width, *values.shape[2:])
    matrices = _grouped(matrix.value.data, matrix.labels, heads, summed, new)
    found = _in_dtype(K.row_matmul, values, matrices, slots.offsets * width, result.dtype)
    found = found.reshape(slots.capacity, width, *found.shape[1:])
    return Value(_ungrouped(found, own + heads + new, out, result.shape), result.shape, True, (axis,))


def _over_length(batch: Batch, a: _Term, b: _Term, label: Any, out: Labels, result: Type) -> Value:
    """The contraction of two values over the one length axis along which they vary."""
    heads = [x for x in a.fixed if x in b.labels and x in out]
    summed = [x for x in a.fixed if x not in out]
    owns = [[x for x in term.fixed if x not in heads + summed] for term in (a, b)]
    left, right = (
        _grouped(t.along(batch, label), t.labels, summed, heads, own) for t, own in zip((a, b), owns, strict=True)
    )
    offsets = batch.slots(a.value.shape[a.labels.index(label)]).offsets * left.shape[1]
    left, right = (array.reshape(len(array) * array.shape[1], *array.shape[2:]) for array in (left, right))
    if left.shape[2] == right.shape[2] == 1:
        found = _in_dtype(lambda a, b, offsets: K.reduce(a * b, offsets, "sum"), left, right, offsets, result.dtype)
    else:
        found = _in_dtype(K.row_outer, left, right, offsets, result.dtype)
    return Value(_ungrouped(found, heads + owns[0] + owns[1], out, result.shape), result.shape, True)


def _over_pairs(batch: Batch, a: _Term, b: _Term, label: Any, kept: Any, out: Labels, result: Type) -> Value:
    """The contraction over the length axis `label` for each position on the length axis `kept`."""
    labels, wide = (a.labels, b.labels), dtypes.accumulator(result.dtype)

    def on_tiles(right: K.Tile, *blocks: pairs.Block) -> list[Array]:
        terms: list[Any] = []
        for (array, sides), own in zip(blocks, labels, strict=True):
            at = int(pairs.LEFT in sides)
            array = array if pairs.RIGHT in sides else jnp.expand_dims(array, at)
            live = lax.expand_dims(right.live, [axis for axis in range(array.ndim) if axis != at])
            terms += [jnp.where(live, array.astype(wide), 0), (*["left"] * at, "right", *own)]
        return [_product(*terms, ("left", *out))]  # type: ignore[call-arg,arg-type]

    operands = [(x, {axis: pairs.RIGHT if own[axis] == label else pairs.LEFT for axis in x.axes}) for x, own in (a, b)]
    axis = out.index(kept)
    [found] = pairs.sweep(batch, on_tiles, operands, result.shape[axis], a.value.shape[a.labels.index(label)])
    return Value(found.astype(result.dtype), result.shape, True, (axis,))


def _attention(
    batch: Batch, weights: _Term, v: _Term, label: Any, out: Labels, result: Type, precision: Any
) -> Value | None:
    """`softmax(q @ k.T) @ v` by the attention kernel, if that is what this product is."""
    scores = weights.value.hint
    if not isinstance(scores, Scores) or v.varying != [label] or label not in weights.varying:
        return None
    rename = dict(zip(scores.labels, weights.labels, strict=True))
    terms = [
        _Term(x, tuple(rename.get(name, ("inner", name)) for name in names))
        for x, names in zip(scores.operands, scores.operand_labels, strict=True)
    ]
    q, k = terms if terms[1].varying == [label] else terms[::-1]
    heads = [x for x in k.fixed if x in weights.labels]
    group = [x for x in q.fixed if x in weights.labels and x not in heads]
    inner, new = [x for x in q.fixed if x not in weights.labels], [x for x in v.fixed if x not in heads]
    if (
        scores.softmax is None
        or rename[scores.softmax] != label
        or q.varying[0] in v.labels
        or not all(x in q.labels and x in v.labels and x in out for x in heads)
        or any(x in weights.labels for x in new)
        or any(term.value.dtype != result.dtype or 0 in unit(term.value.shape) for term in (q, k, v))
    ):
        return None
    scaled, scale = q.value, 1.0
    for factor, divides in scores.factors:
        if isinstance(factor.hint, Constant) and 0 < (number := float(factor.hint.number)) < math.inf:
            scale = scale / number if divides else scale * number
        else:
            scalar = Value(factor.data.reshape(()), ())
            scaled = compute(
                batch, jnp.divide if divides else jnp.multiply, [scaled, scalar], scaled.shape, scaled.dtype
            )
    queries = _grouped(scaled.data, q.labels, heads + group, inner)
    keys, values = _grouped(k.value.data, k.labels, heads, inner), _grouped(v.value.data, v.labels, heads, new)
    axis = out.index(q.varying[0])
    lengths = result.shape[axis], v.value.shape[v.value.axes[0]]
    offsets, after = [batch.slots(size).offsets for size in lengths], None if scores.causal is None else 0
    # One kernel does both products, so it must be as precise as either was asked to be.
    with _at_precision(scores.precision, precision):
        found = K.attention(
            queries, keys, values, *offsets, scale=scale, before=None, after=after, max_length=batch.longest(*lengths)
        )
    data = _ungrouped(found, heads + group + new, out, result.shape)
    return Value(data, result.shape, True, (axis,), TIDY if batch.chosen is None else None)


def _itemwise(batch: Batch, a: _Term, b: _Term, out: Labels, result: Type, options: dict[str, Any]) -> Value:
    """A product that sums over no length axis."""
    # With the mapped operand first, the slots come out as the first axis and nothing large is transposed.
    a, b = (a, b) if len(a.value.axes) + a.value.mapped >= len(b.value.axes) + b.value.mapped else (b, a)
    if len(a.varying) == 1 and b.value.mapped and not b.varying and any(x not in out for x in a.fixed):
        return _with_row_matrix(batch, a, b, out, result)
    if a.value.mapped and len(a.varying) < 2 and not b.value.mapped and not set(a.labels) & set(b.labels) & set(out):
        return _with_shared_matrix(batch, a, b, out, result, options)
    labels = a.labels, b.labels

    def product(x: Array, y: Array) -> list[Array]:
        return [_product(x, labels[0], y, labels[1], out, **options)]

    maps = [{axis: out.index(term.labels[axis]) for axis in term.value.axes} for term in (a, b)]
    [found] = local(batch, product, [a.value, b.value], [result], maps, linear=True)
    if not found.is_pairwise or not all(len(x.varying) == len(length_axes(x.value.shape)) == 1 for x in (a, b)):
        return found

    def with_a_dense_axis(axis: int, bound: int) -> Value:
        own, other = (a, b) if out[axis] in a.varying else (b, a)
        dense = _Term(widened(batch, own.value, own.value.axes[0], bound), own.labels)
        with _at_precision(options["precision"]):
            return _itemwise(batch, other, dense, out, Type(replaced(result.shape, axis, bound), result.dtype), options)

    found, is_real = found.knowing(widened=with_a_dense_axis), jnp.issubdtype(result.dtype, jnp.floating)
    return found.hinted(Scores(out, (a.value, b.value), labels, options["precision"])) if is_real else found


def _contract(batch: Batch, a: _Term, b: _Term, out: Labels, result: Type, options: dict[str, Any]) -> Value:
    """The product of `a` and `b`, summed over the labels that are not in `out`."""
    summed = [x for x, size in zip(a.labels, a.value.shape, strict=True) if x not in out and is_length(size)]
    if not summed:
        return _itemwise(batch, a, b, out, result, options)
    if len(summed) > 1:
        shape = (a.value.shape[a.labels.index(summed[0])], *result.shape)
        part = _contract(batch, a, b, (summed[0], *out), Type(shape, result.dtype), options)
        return reduced(batch, part, [0], "sum")
    [label], kept = summed, {*a.varying, *b.varying} - {*summed}
    if not kept:
        return _over_length(batch, a, b, label, out, result)
    if len(kept) > 1:
        raise NoRuleError("it spans three length axes. Multiply from the right, as in a @ (b @ x)")
    for weights, values in ((a, b), (b, a)):
        if fast := _attention(batch, weights, values, label, out, result, options["precision"]):
            return fast
    return _over_pairs(batch, a, b, label, kept.pop(), out, result)


@rule("dot_general", always=True)
def _dot(batch: Batch, eqn: Equation, a: Value, b: Value) -> Value:
    (a_summed, b_summed), (a_heads, b_heads) = eqn.params["dimension_numbers"]
    twins = {int(j): int(i) for i, j in zip((*a_summed, *a_heads), (*b_summed, *b_heads), strict=True)}
    a_labels = tuple(range(len(a.shape)))
    b_labels = tuple(twins.get(axis, len(a.shape) + axis) for axis in range(len(b.shape)))
    out = (*map(int, a_heads), *(label for label in (*a_labels, *b_labels) if label not in twins.values()))
    options = {"precision": eqn.params["precision"], "preferred_element_type": eqn.dtype}
    with _at_precision(options["precision"]):
        return _contract(batch, _Term(a, a_labels), _Term(b, b_labels), out, Type(eqn.shape, eqn.dtype), options)
