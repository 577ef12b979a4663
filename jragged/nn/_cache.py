"""Keys and values for decoding, in one pool that all rows share.

A token stays in the slot that it was written to. Each row is a list of its tokens' slots, so reordering, forking and
freeing rows moves only integers, and attention reads through those lists. A page is thus one token: none is ever part
full, and two rows can share a prefix without either copying it.
"""

from __future__ import annotations

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike, DTypeLike

from jragged import _kernels as K
from jragged._array import Ragged, levels, stack_ndim, wrap
from jragged._array.structure import numbers, require_ragged
from jragged._checks import checks
from jragged._core import dtypes, placement
from jragged._core.placement import Device
from jragged._dispatch.broadcast import share_rows
from jragged._dispatch.compiling import compiled
from jragged._ops.selecting.take import take
from jragged.nn._attention import attend


@compiled
def _allotted(slots: Ragged, free: Array, k: Ragged, v: Ragged, *, op: str) -> tuple[Ragged, Array, list[Array]]:
    """The rows with slots for the new tokens; the slot for each, or -1; and their keys and values."""
    [added], buffers = share_rows(op, [k, v], 1)
    held, capacity = slots.offsets[-1], slots.capacity
    fits = added[-1] <= capacity - held
    message = (
        f"jragged.{op}: the cache holds {{0}} tokens and cannot take {{1}} more, since its capacity is {capacity}. "
        "Clear finished rows, or make it with a greater capacity."
    )
    # Where a failed check lets the program run on, the cache stays as it was.
    added = jnp.where(fits, added, 0) + checks.require(~fits, ValueError, message, held, added[-1])
    fresh = K.gather(free, held + K.iota(len(buffers[0])))
    offsets = slots.offsets + added
    joined = K.join([slots.values, fresh], [slots.offsets, added], offsets, capacity)
    return wrap(joined, offsets), K.keep_live(fresh, added[-1], -1), buffers


@compiled
def _written(pools: list[Array], targets: Array, buffers: list[Array], *, op: str) -> list[Array]:
    """An op of its own, with no check, because poisoning its results would rewrite the whole pool."""
    return [
        K.put(pool, targets >= 0, targets, new.astype(pool.dtype)) for pool, new in zip(pools, buffers, strict=True)
    ]


@compiled
def _emptied(slots: Ragged, where: Array, *, op: str) -> Ragged:
    offsets = K.prefix(jnp.where(where, 0, jnp.diff(slots.offsets)))
    return wrap(K.copy_ranges([slots.values], slots.offsets[:-1], offsets, slots.capacity), offsets)


@compiled
def _free_slots(slots: Ragged, *, op: str) -> Array:
    held, capacity = slots.offsets[-1], slots.capacity
    is_free = jnp.ones(capacity, bool).at[K.keep_live(slots.values, held, capacity)].set(False, mode="drop")
    return K.gather(K.compress(K.iota(capacity), is_free), K.iota(capacity) - held)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class KVCache:
    """The keys and values that one attention layer has seen, for rows that grow at their own pace.

    It is an immutable pytree whose shapes never change, so a decoding step compiles once. Make one with `empty`.
    Donate it to the jitted step, and `append` writes in place.

    Examples:
        >>> prompts = jrg.asarray([jnp.ones((3, 2, 8)), jnp.ones((5, 2, 8))])
        >>> cache = jrg.nn.KVCache.empty(2, 64, 2, 8).append(prompts, prompts)
        >>> new = jrg.asarray(jnp.ones((2, 1, 2, 8)))
        >>> cache = cache.append(new, new)
        >>> cache.attend(new).shape, cache.lengths.tolist()
        ((2, None, 2, 8), [4, 6])
    """

    _keys: Array
    _values: Array
    _slots: Ragged
    # When the rows hold `n` tokens in all, the entries from `n` on are distinct slots that no row uses.
    _free: Array

    @classmethod
    def empty(
        cls,
        nrows: int,
        capacity: int,
        heads: int,
        dim: int,
        *,
        dtype: DTypeLike | None = None,
        device: Device | None = None,
    ) -> KVCache:
        """A cache of `nrows` empty rows.

        Args:
            nrows: How many sequences it holds.
            capacity: How many tokens they may have in all.
            heads: The number of heads of the keys and values.
            dim: The size of one head.
            dtype: A float type, by default JAX's. What is appended is cast to it.
            device: Where it lies.
        """
        op = "nn.KVCache.empty"
        sizes = {"nrows": nrows, "capacity": capacity, "heads": heads, "dim": dim}
        nrows, *shape = (dtypes.static_int(op, name, size) for name, size in sizes.items())
        dtype = dtypes.requested(float if dtype is None else dtype)
        if not jnp.issubdtype(dtype, jnp.floating):
            raise TypeError(f"jragged.{op}: dtype must be a float, but is {dtype}.")
        if device is not None:
            placement.require_device(op, device)
            placement.require_whole_rows(op, device, 0)
        # Each leaf is an array of its own, since one that appeared twice could not be donated.
        keys, values = (jnp.zeros(shape, dtype, device=device) for _ in range(2))
        slots, offsets = (jnp.zeros(size, jnp.int32, device=device) for size in (shape[0], nrows + 1))
        return cls(keys, values, wrap(slots, offsets), jnp.arange(shape[0], dtype=jnp.int32, device=device))

    @property
    def lengths(self) -> Array:
        """How many tokens each row holds."""
        return self._slots.lengths

    @property
    def capacity(self) -> int:
        """How many tokens the rows may hold in all."""
        return self._slots.capacity

    def _rows(self, op: str) -> Ragged:
        slots = require_ragged(op, self._slots, "the cache")
        if stack_ndim(slots):
            raise ValueError(f"jragged.{op}: this is a stack of caches. Map over it with jax.vmap or lax.scan.")
        return slots

    def _with_rows(self, op: str, slots: Ragged) -> KVCache:
        return KVCache(self._keys, self._values, slots, _free_slots(slots, op=op))

    def append(self, k: Ragged, v: Ragged, /) -> KVCache:
        """The cache with new tokens at the end of each row. Running out of room fails a check.

        Args:
            k: Keys, `(nrows, None, heads, dim)`. A row may bring any number of tokens, or none.
            v: Values, with the same row lengths.
        """
        op = "nn.KVCache.append"
        slots = self._rows(op)
        wanted = (slots.nrows, None, *self._keys.shape[1:])
        for name, x in (("k", k), ("v", v)):
            if require_ragged(op, x, name).shape != wanted or len(levels(x)) > 1:
                raise ValueError(f"jragged.{op}: {name} has shape {x.shape}, but the cache takes {wanted}.")
            dtypes.require_real(op, numbers(op, x))
        slots, targets, buffers = _allotted(slots, self._free, k, v, op=op)
        keys, values = _written([self._keys, self._values], targets, buffers, op=op)
        return KVCache(keys, values, slots, self._free)

    def attend(self, q: Ragged, /, **options: Any) -> Ragged:
        """Causal attention for each row's last tokens. Append their keys and values first.

        Args:
            q: Their queries, `(nrows, None, heads, dim)`. The cache's heads may be a divisor of these.
            **options: Those of `jragged.nn.attention`, where `is_causal` is now True and `align` is `"end"`.
        """
        op = "nn.KVCache.attend"
        slots = self._rows(op)
        k, v = (wrap(pool, slots.offsets) for pool in (self._keys, self._values))
        options = {"is_causal": True, "align": "end", **options}
        return attend(op, q, k, v, slots.values, **options)

    def take(self, rows: ArrayLike, /) -> KVCache:
        """The cache whose row `i` is this one's row `rows[i]`, as beam search needs. No key or value moves.

        A row that is chosen twice counts twice against the capacity. One that is not chosen is freed.
        """
        op = "nn.KVCache.take"
        slots, rows = self._rows(op), dtypes.as_integers(op, "rows", rows)
        if jnp.ndim(rows) != 1:
            raise ValueError(f"jragged.{op}: rows must be a vector of row numbers, but has shape {jnp.shape(rows)}.")
        return self._with_rows(op, take(slots, rows, 0, capacity=slots.capacity))

    def clear(self, where: ArrayLike, /) -> KVCache:
        """The cache with the rows emptied in which `where`, a boolean for each, is True. Their room is free again."""
        op = "nn.KVCache.clear"
        slots, flags = self._rows(op), dtypes.as_operand(op, where)
        if jnp.shape(flags) != (slots.nrows,) or jnp.result_type(flags) != jnp.bool_:
            raise ValueError(
                f"jragged.{op}: where must be one boolean for each of the {slots.nrows} rows, but has shape "
                f"{jnp.shape(flags)} and dtype {jnp.result_type(flags)}."
            )
        return self._with_rows(op, _emptied(slots, flags, op=op))

    def __repr__(self) -> str:
        if not hasattr(self._keys, "shape"):  # `jax.tree.map` may have put anything in place of the arrays.
            return object.__repr__(self)
        return f"<jragged.nn.KVCache of {self._slots.nrows} rows in {self._keys.dtype}{list(self._keys.shape)}>"
