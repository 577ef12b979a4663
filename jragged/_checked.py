"""`checked`: a function's failed checks as a value."""

from __future__ import annotations

import dataclasses
import functools
import json
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jragged._array import sharing
from jragged._checks import checks, failures
from jragged._checks.discharging import collect
from jragged._checks.failures import Message
from jragged._core import placement
from jragged._dispatch.compiling import aliases
from jragged._interop import flax

P = ParamSpec("P")
R = TypeVar("R")


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class CheckResult:
    """The first check that failed in a `checked` function, if any. It is a pytree, so it can leave `jit`.

    Examples:
        >>> error, _ = jrg.checked(lambda x: x[:, 0])(jrg.asarray([[1, 2], [3]]))
        >>> print(error.get())
        None
        >>> error.throw()
    """

    _records: Array
    _messages: tuple[Message, ...] = dataclasses.field(metadata={"static": True})

    @property
    def failed(self) -> Array:
        """Whether a check failed: a bool scalar. It can be traced, so a step can skip its update without a wait.

        Examples:
            >>> error, total = jrg.checked(lambda x: x[:, 1].sum())(jrg.asarray([[1, 2], [3]]))
            >>> jnp.where(error.failed, -1, total).tolist()
            -1
        """
        return jnp.any(self._records != 0)

    @property
    def needed_capacity(self) -> int | None:
        """The `capacity=` that the failed check asks for, or None if it asks for none. It waits for the function.

        Examples:
            >>> error, _ = jrg.checked(lambda x: x.with_capacity(2))(jrg.asarray([[1, 2], [3]]))
            >>> error.needed_capacity
            3
        """
        record = self._record()
        return failures.needed_capacity(record, self._by_code()) if record[0] else None

    def _by_code(self) -> dict[int, Message]:
        return {message.code: message for message in self._messages}

    def _record(self) -> np.ndarray:
        if placement.is_traced(self._records):
            raise checks.TracedSizeError(
                "jragged.checked: the error is being traced. Return it from the jitted function, and read it outside. "
                "Inside, use error.failed."
            )
        # Mapping or scanning a checked function gives a record for each member or step.
        records = jax.device_get(jax.block_until_ready(placement.gathered(self._records)))
        return failures.first(records.reshape(-1, failures.RECORD), np)

    def _exception(self) -> Exception | None:
        record = self._record()
        return failures.exception(record, self._by_code()) if record[0] else None

    def get(self) -> str | None:
        """The failure's text, or None. It waits for the function to finish."""
        error = self._exception()
        return None if error is None else str(error)

    def throw(self) -> None:
        """Raise the failure, if there is one, as an eager call would have. It waits for the function to finish."""
        if (error := self._exception()) is not None:
            raise error

    def __repr__(self) -> str:
        is_readable = isinstance(self._records, (Array, np.ndarray)) and not placement.is_traced(self._records)
        return f"CheckResult({self.get()!r})" if is_readable else "CheckResult(<traced>)"


# Serialized functions hold this name, so it must never change.
jax.export.register_pytree_node_serialization(
    CheckResult,
    serialized_name="jragged.CheckResult",
    serialize_auxdata=lambda static: json.dumps(static[0]).encode(),
    deserialize_auxdata=lambda data: (tuple(Message(*message) for message in json.loads(data)),),
)


def _is_array(leaf: Any) -> bool:
    return isinstance(leaf, (Array, np.ndarray))


def _collect_trees(function: Callable[..., R], *trees: Any) -> tuple[CheckResult, R]:
    """`collect` for any pytrees. What is not an array is passed on as it is, going in and coming out."""
    leaves, structure = jax.tree.flatten(trees)
    firsts, given = aliases(leaves), {}

    def on_arrays(arrays: dict[int, Any]) -> list[Any]:
        inputs = [arrays.get(i, leaves[i]) for i in firsts]
        given["leaves"], given["structure"] = jax.tree.flatten(function(*jax.tree.unflatten(structure, inputs)))
        return [leaf for leaf in given["leaves"] if isinstance(leaf, Array)]

    inputs = {i: leaves[i] for i in set(firsts) if _is_array(leaves[i])}
    outputs, record, messages = collect(lambda *xs: on_arrays(dict(zip(inputs, xs, strict=True))), *inputs.values())
    supply = iter(outputs)
    results = [next(supply) if isinstance(leaf, Array) else leaf for leaf in given["leaves"]]
    error = CheckResult(failures.no_failure() if record is None else record, tuple(messages.values()))
    return error, sharing.apart(jax.tree.unflatten(given["structure"], results), leaves)


def _call_checked(f: Callable[..., R], /, *args: Any, **kwargs: Any) -> tuple[CheckResult, R]:
    return flax.call_in_new_trace("checked", _collect_trees, f, args, kwargs)


def checked(f: Callable[P, R], /) -> Callable[P, tuple[CheckResult, R]]:
    """Make `f` return its first failed check instead of raising it: `error, result = checked(f)(*args)`.

    The program then holds no conditional, callback or wait for the host on account of a check, so this is the way to
    run on a GPU or TPU. Put it inside `jax.jit`, `nnx.jit` or `eqx.filter_jit`, and around `grad`, `vmap`, loops,
    `remat` and `shard_map`. After a failure the result is unspecified, so call `error.throw()` before you rely on it.

    Args:
        f: Any function that JAX can trace. Its array arguments are traced, as under `jit`, and the others are not.

    Examples:
        >>> first_items = jax.jit(jrg.checked(lambda x: x[:, 0]))
        >>> error, result = first_items(jrg.asarray([[1, 2], []]))
        >>> error.throw()
        Traceback (most recent call last):
        IndexError: jragged.take: index 0 is out of range for a row of length 0. ...
    """
    if not callable(f):
        raise TypeError(f"jragged.checked: f must be a function, but is {type(f).__name__}. Write checked(f)(*args).")

    if not jax.tree_util.all_leaves([f]):  # A model, or another pytree that can be called. Its arrays stay visible.
        return jax.tree_util.Partial(_call_checked, f)

    @functools.wraps(f, updated=())
    def checked_f(*args: P.args, **kwargs: P.kwargs) -> tuple[CheckResult, R]:
        return _call_checked(f, *args, **kwargs)

    return checked_f
