"""Hand-written `jax.ops` code, and padded and masked JAX."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from benchmarks.harness import Contender, Unable, flat, jitted, require_memory
from benchmarks.peers import K
from benchmarks.workloads import Workload


def ids_from(offsets: Array, size: int) -> Array:
    """The usual way to get row ids under jit."""
    return jnp.repeat(jnp.arange(len(offsets) - 1), jnp.diff(offsets), total_repeat_length=size)


def _column(vector: Array, like: Array) -> Array:
    return lax.expand_dims(vector, range(vector.ndim, like.ndim))


class Segments:
    """Ops on flat values with sorted row ids. Sizes that jit needs are taken from the workload."""

    def __init__(self, w: Workload, offsets: Array, ids: Array | None) -> None:
        self.w, self.offsets, self.lengths = w, offsets, jnp.diff(offsets)
        self.ids = ids_from(offsets, len(w.values)) if ids is None else ids
        self.positions = jnp.arange(len(w.values)) - offsets[self.ids]

    def _fold(self, function: Any, v: Array) -> Array:
        return function(v, self.ids, self.w.nrows, indices_are_sorted=True)

    def _resized(self, lengths: Array, size: int) -> tuple[Array, Array]:
        offsets = jnp.pad(jnp.cumsum(lengths), (1, 0))
        ids = ids_from(offsets, size)
        return ids, jnp.arange(size) - offsets[ids]

    def sum(self, v: Array) -> Array:
        return self._fold(jax.ops.segment_sum, v)

    def mean(self, v: Array) -> Array:
        return self.sum(v) / _column(self.lengths, v)

    def max(self, v: Array) -> Array:
        return self._fold(jax.ops.segment_max, v)

    def argmax(self, v: Array) -> Array:
        return self._fold(jax.ops.segment_min, jnp.where(v == self.max(v)[self.ids], _column(self.positions, v), 2**30))

    def softmax(self, v: Array) -> Array:
        e = jnp.exp(v - lax.stop_gradient(self.max(v))[self.ids])
        return e / self.sum(e)[self.ids]

    def cumsum(self, v: Array) -> Array:
        total = jnp.cumsum(v, axis=0)
        return total - (total - v)[self.offsets[:-1]][self.ids]

    def standardise(self, v: Array) -> Array:
        gap = v - self.mean(v)[self.ids]
        return gap / jnp.sqrt(self.mean(gap * gap) + 1e-6)[self.ids]

    def _sorted(self, *arrays: Array) -> Any:
        shape = arrays[0].shape
        return lax.sort([jnp.broadcast_to(_column(a, arrays[0]), shape) for a in (self.ids, *arrays)], 0, num_keys=2)

    def sort(self, v: Array) -> Array:
        return self._sorted(v)[1]

    def argsort(self, v: Array) -> Array:
        return self._sorted(v, self.positions)[2]

    def top_k(self, v: Array) -> Any:
        _, negated, order = self._sorted(-v, self.positions)
        ids, positions = self._resized(jnp.minimum(self.lengths, K), int(np.minimum(self.w.lengths, K).sum()))
        return -negated[self.offsets[ids] + positions], order[self.offsets[ids] + positions]

    def take(self, v: Array, rows: Array) -> Array:
        ids, positions = self._resized(self.lengths[rows], len(v))
        return v[self.offsets[rows][ids] + positions]

    def filter(self, v: Array) -> Any:
        keep = (v if v.ndim == 1 else v[:, 0]) > 0
        counts = jnp.pad(jnp.cumsum(keep), (1, 0))
        return jnp.zeros_like(v).at[jnp.where(keep, counts[:-1], len(v))].set(v, mode="drop"), counts[self.offsets]

    def concatenate(self, v: Array) -> Array:
        first = self.offsets[self.ids] * 2 + self.positions
        out = jnp.zeros((2 * len(v), *v.shape[1:])).at[first].set(v, unique_indices=True)
        return out.at[first + self.lengths[self.ids]].set(v, unique_indices=True)

    def to_padded(self, v: Array) -> Array:
        padded = jnp.zeros((self.w.nrows, int(self.w.lengths.max()), *v.shape[1:]))
        return padded.at[self.ids, self.positions].set(v, unique_indices=True)

    def categorical(self, v: Array, key: Array) -> Array:
        return self.argmax(v + jax.random.gumbel(key, v.shape))

    def pairs(self, v: Array) -> Any:
        size = int((self.w.lengths * (self.w.lengths - 1) // 2).sum())
        first, step = self._resized(self.lengths[self.ids] - self.positions - 1, size)
        return v[first], v[first + 1 + step]


def extras(op: str, w: Workload) -> tuple[Any, ...]:
    """An op's operands after the rows."""
    return (w.shuffle,) if op == "take" else (jax.random.key(0),) if op == "categorical" else ()


def segments(op: str, w: Workload, given_ids: bool, wrap: Callable[[Any], Any] = lambda f: f) -> Callable[[], Any]:
    """The call of one `Segments` op. `wrap` may transform it as a function of the values."""

    def function(v: Array, offsets: Array, ids: Array | None, *more: Array) -> Any:
        return wrap(lambda v: getattr(Segments(w, offsets, ids), op)(v, *more))(v)

    return jitted(function, w.values, w.offsets.astype(np.int32), w.ids if given_ids else None, *extras(op, w))


def _standardise(v: Array, m: Array) -> Array:
    gap = v - v.mean(1, keepdims=True, where=m)
    return gap / jnp.sqrt((gap * gap).mean(1, keepdims=True, where=m) + 1e-6)


def _packed(v: Array, m: Array) -> Any:
    keep = m & ((v if v.ndim == 2 else v[..., :1]) > 0)
    order = jnp.argsort(~keep, axis=1)
    return jnp.take_along_axis(v, order, 1), jnp.take_along_axis(keep, order, 1)


def _joined(v: Array, m: Array) -> Any:
    lengths, slot = m.sum(1, keepdims=True), _column(jnp.arange(2 * v.shape[1])[None], v)
    return jnp.take_along_axis(v, jnp.where(slot < lengths, slot, slot - lengths), 1, mode="clip"), slot < 2 * lengths


def _pairs(v: Array, m: Array) -> Any:
    i, j = np.triu_indices(v.shape[1], 1)
    return v[:, i], v[:, j], m[:, j]


PADDED: dict[str, Callable[..., Any]] = {
    "sum": lambda v, m: jnp.where(m, v, 0).sum(1),
    "mean": lambda v, m: jnp.where(m, v, 0).sum(1) / m.sum(1),
    "max": lambda v, m: jnp.where(m, v, -jnp.inf).max(1),
    "argmax": lambda v, m: jnp.where(m, v, -jnp.inf).argmax(1),
    "softmax": lambda v, m: (jax.nn.softmax(v, axis=1, where=m), m),
    "cumsum": lambda v, m: (jnp.cumsum(v, axis=1), m),
    "standardise": lambda v, m: (_standardise(v, m), m),
    "sort": lambda v, m: (jnp.sort(jnp.where(m, v, jnp.inf), axis=1), m),
    "argsort": lambda v, m: (jnp.argsort(jnp.where(m, v, jnp.inf), axis=1), m),
    "top_k": lambda v, m: (*lax.top_k(jnp.where(m, v, -jnp.inf), K, axis=1), m[:, :K]),
    "take": lambda v, m, rows: (v[rows], m[rows]),
    "filter": _packed,
    "concatenate": _joined,
    "categorical": lambda v, m, key: jax.random.categorical(key, jnp.where(m, v, -jnp.inf), axis=1),
    "pairs": _pairs,
}


def padded(op: str, w: Workload, wrap: Callable[[Any], Any] = lambda f: f) -> Callable[[], Any]:
    """The call of one op on data that is padded already."""
    if op not in PADDED:
        raise Unable
    require_memory(w.mask.size * (w.mask.shape[1] if op == "pairs" else 1))

    def function(v: Array, m: Array, *more: Array) -> Any:
        return wrap(lambda v: PADDED[op](v, m, *more))(v)

    return jitted(function, w.padded, w.column(w.mask), *extras(op, w))


def unpadded(result: Any) -> np.ndarray:
    """The real items of a padded result, which ends with its mask."""
    if not isinstance(result, tuple):
        return flat(result)
    *arrays, mask = map(np.asarray, result)
    return flat([array[mask.reshape(mask.shape[:2])] for array in arrays])


def contenders(op: str, w: Workload) -> list[Contender]:
    read = (lambda result: flat(np.asarray(result[0])[: int(result[1][-1])])) if op == "filter" else flat
    return [
        Contender("jax.ops", functools.partial(segments, op, w, True), read=read),
        Contender("jax.ops from offsets", functools.partial(segments, op, w, False), "reference", read),
        Contender("padded JAX", functools.partial(padded, op, w), read=unpadded),
    ]
