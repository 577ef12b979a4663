"""Random bits for each element, which depend on its place in its row and not on the buffer around it."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, ParamSpec, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jragged import _kernels as K
from jragged._array.ragged import Ragged
from jragged._array.structure import compose_offsets, require_ragged
from jragged._dispatch.compiling import compiled
from jragged._dispatch.poisoning import one_op
from jragged._dispatch.stacks import map_stack

P = ParamSpec("P")
R = TypeVar("R")


class Draws(NamedTuple):
    """The randomness of one call on one member: `key` is two words, or two for each row."""

    op: str
    key: Array

    def words(self, chain: Sequence[Ragged], shape: tuple[int, ...]) -> tuple[Array, Array]:
        """Two uint32 for each element of a buffer of `shape` below the levels `chain`."""
        key, count = self.key, K.iota(shape[0])
        if key.ndim == 2:
            offsets = compose_offsets(chain)
            key, count = K.expand(key, offsets, shape[0]), K.positions(offsets, shape[0])
        return K.random_words(key, count, shape[1:])

    def uniform(self, chain: Sequence[Ragged], shape: tuple[int, ...], dtype: Any) -> Array:
        """Floats in `[0, 1)`."""
        return K.as_uniform(self.words(chain, shape), dtype)


def require_key(op: str, key: Any, name: str = "the first argument") -> None:
    dtype = getattr(key, "dtype", None) if isinstance(key, (jax.Array, np.ndarray)) else None
    if dtype is None or not (jnp.issubdtype(dtype, jax.dtypes.prng_key) or (dtype == np.uint32 and key.ndim)):
        raise TypeError(
            f"jragged.{op}: {name} must be a PRNG key, but is {type(key).__name__}"
            f"{'' if dtype is None else f' of {dtype}'}. There is no global random state: pass jax.random.key(seed)."
        )


def takes_key(function: Callable[P, R]) -> Callable[P, R]:
    """Decorate a public function, so that a call without its key says so rather than counting arguments."""

    @one_op
    @functools.wraps(function)
    def with_key(*args: P.args, **kwargs: P.kwargs) -> R:
        require_key(f"random.{function.__name__}", args[0] if args else None)
        return function(*args, **kwargs)

    return with_key


def member_words(op: str, key: Array, x: Ragged) -> Array:
    """Key data `[*stack, 2]` or `[*stack, nrows, 2]`."""
    words = jax.random.key_data(key) if jnp.issubdtype(key.dtype, jax.dtypes.prng_key) else key
    if words.shape[-1] == 1:  # philox2x32's keys are one word.
        words = jnp.concatenate([words, words], axis=-1)
    stack, given = x.offsets.shape[:-1], words.shape[:-1]
    if given not in ((), stack, (*stack, x.nrows)) or words.shape[-1] not in ((2,) if given else (2, 4)):
        raise ValueError(
            f"jragged.{op}: got keys of shape {given} for rows of shape {x.shape}. Pass one key, or one threefry key "
            f"a row, as from jax.random.split(jax.random.key(seed), {(*stack, x.nrows)})."
        )
    if words.shape[-1] == 4:
        # Other generators differ between backends, so their keys only seed ours.
        words = jnp.stack(K.threefry(*words))
    if stack and not given:
        member = K.iota(math.prod(stack)).astype(jnp.uint32).reshape(stack)
        words = jnp.stack(K.threefry(words[0], words[1], jnp.zeros_like(member), member), axis=-1)
    return words


def keyed(function: Callable[..., Any]) -> Callable[..., Any]:
    """Decorate `function(draws, x, *others, **static)` for one member. The result takes a key and the keyword `op`."""

    @compiled
    @functools.wraps(function)
    def mapped(key: Array, x: Ragged, *others: Any, op: str, **static: Any) -> Any:
        def member(words: Array, *xs: Any) -> Any:
            return function(Draws(op, words), *xs, **static)

        return map_stack(op, member, member_words(op, key, x), x, *others)

    def call(key: Array, x: Any, *others: Any, op: str, **static: Any) -> Any:
        return mapped(key, require_ragged(op, x, "the argument after the key"), *others, op=op, **static)

    return call
