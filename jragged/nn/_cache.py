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
from jragged._array import Ragged, flax_state, levels, sharing, stack_ndim, wrap
from jragged._array.structure import numbers, require_ragged
from jragged._checks import checks
from jragged._core import dtypes, placement
from jragged._core.placement import Device
from jragged._dispatch.broadcast import share_rows
from jragged._dispatch.compiling import compiled
from jragged._ops.selecting.take import take
from jragged.nn._attention import attend
from jragged.nn._evictions import Layout
from jragged.nn._scores import ScoreMod


def _layout(slots: Ragged) -> Layout:
    return Layout.of(slots.nrows, slots.capacity)


@compiled
def _allotted(slots: Ragged, free: Array, k: Ragged, v: Ragged, *, op: str) -> tuple[Ragged, Ragged]:
    """The rows with slots for the new tokens; and those tokens, as records of their slot or -1, key and value."""
    [added], buffers = share_rows(op, [k, v], 1)
    held, capacity = slots.offsets[-1], slots.capacity
    fits = added[-1] <= capacity - held
    message = (
        f"jragged.{op}: the cache holds {{0}} tokens and cannot take {{1}} more, since its capacity is {capacity}. "
        "Clear finished rows, or make it with a greater capacity."
    )
    # Where a failed check lets the program run on, the cache stays as it was.
    added = jnp.where(fits, added, 0) + checks.require(~fits, ValueError, message, held, added[-1])
    fresh = _layout(slots).slots(K.gather(free, held + K.iota(len(buffers[0]))))
    offsets = slots.offsets + added
    joined = K.join([slots.values, fresh], [slots.offsets, added], offsets, capacity)
    tokens = {"slot": K.keep_live(fresh, added[-1], -1), "key": buffers[0], "value": buffers[1]}
    return wrap(joined, offsets), wrap(tokens, added)


@compiled
def _written(pools: list[Array], targets: Array, buffers: list[Array], *, op: str) -> list[Array]:
    """An op of its own, with no check, because poisoning its results would rewrite the whole pool."""
    return [
        K.put(pool, targets >= 0, targets, new.astype(pool.dtype)) for pool, new in zip(pools, buffers, strict=True)
    ]


def _with_free_slots(op: str, slots: Ragged, evicted: Array, can_overflow: bool = False) -> Ragged:
    """Records of `slots` and the list of free slots. As parts of one `Ragged`, both can be poisoned when exported."""
    held = slots.offsets[-1]
    capacity = slots.capacity
    is_free = jnp.ones(capacity, bool).at[K.keep_live(slots.values, held, capacity)].set(False, mode="drop")
    free = K.gather(K.compress(K.iota(capacity), is_free), K.iota(capacity) - held)
    layout = _layout(slots)
    offsets = slots.offsets
    if can_overflow:
        message = (
            f"jragged.{op}: a row has evicted more than {layout.greatest} tokens, which is all that a cache of "
            f"{slots.nrows} rows in {capacity} slots can count. Clear the row, or give the cache more slots for each."
        )
        offsets += checks.require(jnp.any((evicted > layout.greatest) | (evicted < 0)), OverflowError, message)
    return wrap({"slot": slots.values, "free": layout.packed(layout.slots(free), evicted)}, offsets)


def _cut(slots: Ragged, skipped: Array | int, lengths: Array) -> Ragged:
    offsets = K.prefix(lengths)
    return wrap(K.copy_ranges([slots.values], slots.offsets[:-1] + skipped, offsets, slots.capacity), offsets)


@compiled
def _emptied(slots: Ragged, free: Array, where: Array, *, op: str) -> Ragged:
    evicted = jnp.where(where, 0, _layout(slots).counts(free))
    return _with_free_slots(op, _cut(slots, 0, jnp.where(where, 0, jnp.diff(slots.offsets))), evicted)


@compiled
def _shortened(slots: Ragged, free: Array, most: Array, *, op: str, keeps_newest: bool) -> Ragged:
    most = jnp.broadcast_to(dtypes.to_int32(jnp.asarray(most)), (slots.nrows,))
    message = f"jragged.{op}: row {{0}} cannot keep {{1}} tokens. Pass 0 or more."
    zero = checks.require(jnp.any(most < 0), ValueError, message, most, explain=lambda n: checks.at_first(n < 0, n))
    held = jnp.diff(slots.offsets)
    lengths = jnp.clip(most, 0, held) + zero
    skipped = held - lengths if keeps_newest else 0
    evicted = _layout(slots).counts(free) + skipped
    return _with_free_slots(op, _cut(slots, skipped, lengths), evicted, can_overflow=keeps_newest)


@compiled
def _taken(slots: Ragged, free: Array, rows: Array, *, op: str) -> Ragged:
    chosen = take(slots, rows, 0, capacity=slots.capacity)
    rows = dtypes.to_int32(rows)
    evicted = K.gather(_layout(slots).counts(free), jnp.where(rows < 0, rows + slots.nrows, rows))
    return _with_free_slots(op, chosen, evicted, can_overflow=_layout(chosen).greatest < _layout(slots).greatest)


@compiled
def _evicted(free: Array, *, op: str, layout: Layout) -> Array:
    return layout.counts(free)


@compiled
def _positions(slots: Ragged, free: Array, *, op: str) -> Array:
    return _layout(slots).counts(free) + jnp.diff(slots.offsets)


def _counting_on(score_mod: ScoreMod, evicted: Array) -> ScoreMod:
    """`score_mod` for attention over the tokens that are held, with the positions that they had before any eviction."""

    def shifted(score: Array, row: Array, head: Array, query: Array, key: Array) -> Any:
        return score_mod(score, row, head, query + evicted[row], key + evicted[row])

    return shifted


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
    # Their high bits hold how many tokens each row has evicted.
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
    def positions(self) -> Array:
        """The position of each row's next token: how many it holds, and how many it has evicted."""
        op = "nn.KVCache.positions"
        return _positions(self._rows(op), self._free, op=op)

    @property
    def capacity(self) -> int:
        """How many tokens the rows may hold in all."""
        return self._slots.capacity

    def _rows(self, op: str) -> Ragged:
        slots = require_ragged(op, self._slots, "the cache")
        if stack_ndim(slots):
            raise ValueError(f"jragged.{op}: this is a stack of caches. Map over it with jax.vmap or lax.scan.")
        return slots

    def _with_leaves(self, keys: Array, values: Array, slots: Ragged, free: Array) -> KVCache:
        pools = id(self._keys), id(self._values)
        return sharing.apart(KVCache(keys, values, slots, free), self, never_copied=pools)

    def _with_rows(self, rows: Ragged) -> KVCache:
        slots = wrap(rows.values["slot"], rows.offsets, rows._known)
        return self._with_leaves(self._keys, self._values, slots, rows.values["free"])

    def _for_each_row(self, op: str, name: str, counts: ArrayLike) -> Array:
        nrows = self._rows(op).nrows
        vector = dtypes.as_integers(op, name, counts)
        if jnp.shape(vector) not in ((), (nrows,)):
            raise ValueError(
                f"jragged.{op}: {name} must be one integer, or one for each of the {nrows} rows, but has shape "
                f"{jnp.shape(vector)}."
            )
        return vector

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
        slots, tokens = _allotted(slots, self._free, k, v, op=op)
        new = tokens.values
        keys, values = _written([self._keys, self._values], new["slot"], [new["key"], new["value"]], op=op)
        return self._with_leaves(keys, values, slots, self._free)

    def attend(self, q: Ragged, /, **options: Any) -> Ragged:
        """Causal attention for each row's last tokens. Append their keys and values first.

        Args:
            q: Their queries, `(nrows, None, heads, dim)`. The cache's heads may be a divisor of these.
            **options: Those of `jragged.nn.attention`, where `is_causal` is now True and `align` is `"end"`. The
                positions that `score_mod` gets count the evicted tokens too.
        """
        op = "nn.KVCache.attend"
        slots = self._rows(op)
        k, v = (wrap(pool, slots.offsets) for pool in (self._keys, self._values))
        options = {"is_causal": True, "align": "end", **options}
        if callable(score_mod := options.get("score_mod")):
            options["score_mod"] = _counting_on(score_mod, _evicted(self._free, op=op, layout=_layout(slots)))
        return attend(op, q, k, v, slots.values, **options)

    def take(self, rows: ArrayLike, /) -> KVCache:
        """The cache whose row `i` is this one's row `rows[i]`, as beam search needs. No key or value moves.

        A row that is chosen twice counts twice against the capacity. One that is not chosen is freed.
        """
        op = "nn.KVCache.take"
        slots, rows = self._rows(op), dtypes.as_integers(op, "rows", rows)
        if jnp.ndim(rows) != 1:
            raise ValueError(f"jragged.{op}: rows must be a vector of row numbers, but has shape {jnp.shape(rows)}.")
        return self._with_rows(_taken(slots, self._free, rows, op=op))

    def clear(self, where: ArrayLike, /) -> KVCache:
        """The cache with the rows emptied in which `where`, a boolean for each, is True. Their room is free again."""
        op = "nn.KVCache.clear"
        slots, flags = self._rows(op), dtypes.as_operand(op, where)
        if jnp.shape(flags) != (slots.nrows,) or jnp.result_type(flags) != jnp.bool_:
            raise ValueError(
                f"jragged.{op}: where must be one boolean for each of the {slots.nrows} rows, but has shape "
                f"{jnp.shape(flags)} and dtype {jnp.result_type(flags)}."
            )
        return self._with_rows(_emptied(slots, self._free, flags, op=op))

    def truncate(self, lengths: ArrayLike, /) -> KVCache:
        """The cache without each row's newest tokens, as after a rejected draft. Their room is free again.

        Args:
            lengths: How many tokens a row holds at most afterwards: one number, or one for each row.

        Examples:
            >>> x = jrg.asarray([jnp.ones((3, 2, 8)), jnp.ones((5, 2, 8))])
            >>> cache = jrg.nn.KVCache.empty(2, 64, 2, 8).append(x, x)
            >>> cache.truncate(cache.lengths - 2).lengths.tolist()
            [1, 3]
        """
        op = "nn.KVCache.truncate"
        lengths = self._for_each_row(op, "lengths", lengths)
        return self._with_rows(_shortened(self._slots, self._free, lengths, op=op, keeps_newest=False))

    def evict(self, keep: ArrayLike, /) -> KVCache:
        """The cache with only each row's newest tokens, as for a sliding window. `positions` go on counting.

        Args:
            keep: How many tokens a row holds at most afterwards: one number, or one for each row.

        Examples:
            >>> x = jrg.asarray([jnp.ones((3, 2, 8)), jnp.ones((5, 2, 8))])
            >>> cache = jrg.nn.KVCache.empty(2, 64, 2, 8).append(x, x).evict(4)
            >>> cache.lengths.tolist(), cache.positions.tolist()
            ([3, 4], [3, 5])
        """
        op = "nn.KVCache.evict"
        keep = self._for_each_row(op, "keep", keep)
        return self._with_rows(_shortened(self._slots, self._free, keep, op=op, keeps_newest=True))

    def __repr__(self) -> str:
        if not hasattr(self._keys, "shape"):  # `jax.tree.map` may have put anything in place of the arrays.
            return object.__repr__(self)
        return f"<jragged.nn.KVCache of {self._slots.nrows} rows in {self._keys.dtype}{list(self._keys.shape)}>"


flax_state.add(KVCache)
