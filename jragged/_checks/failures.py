"""What a failed check is: an exception on the host, and a record of a few integers on a device.

A record is `int32[RECORD]`: a code that stands for the message, and then the message's numbers. All zeros means that
nothing has failed. Poisoned offsets hold a record too, as its code followed by the code plus each number. Codes are far
below zero, so no real offsets look like that.
"""

from __future__ import annotations

import builtins
import dataclasses
import re
import zlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from jragged._core import lowering

RECORD = 5
GREATEST_CODE = -(2**30)
UNKNOWN = -(2**31)
"""Stands for a number that offsets of few rows had no room for."""

DAMAGE_FIX = (
    "jax.tree.map, optimisers, derivatives and out_axes treat the offsets as data. Cast with x.astype(dtype), and "
    "map with jragged.map_elements(f, x). Differentiate or optimise only the array x.values, and put the rows back "
    "with x.with_values(values), at each level if they are nested."
)

_IN_TEXT = re.compile(r"(ValueError|IndexError|OverflowError): (jragged[.:][^\n]*)")
_ASKS_FOR_CAPACITY = re.compile(r"capacity=[(None, ]*\{(\d)\}\)? or more")


class Message(NamedTuple):
    """The name of a built-in exception, and its text, in which `{0}` to `{3}` stand for numbers."""

    error: str
    text: str

    @property
    def code(self) -> int:
        """The same in every process, so that compiled programs can be cached and exported."""
        return GREATEST_CODE - zlib.crc32(self.text.encode()) % 2**29


DAMAGED = Message(
    "ValueError", f"jragged: the offsets are damaged: they do not rise from 0 to at most the capacity. {DAMAGE_FIX}"
)
_FOREIGN = Message(
    "ValueError",
    "jragged: a check failed in a program that another process traced. To learn which, export jragged.checked(f).",
)

MESSAGES: dict[int, Message] = {DAMAGED.code: DAMAGED}
"""The message of every check that this process has traced. Poisoned offsets have no other way to carry their text."""


@dataclasses.dataclass(frozen=True)
class Failure:
    """One check's message, and how to find its numbers.

    Attributes:
        message: None if the check passes on a record, which is then its one operand.
        arity: How many arrays the check has: a flag that is true on failure, and then its operands.
        explain: Gives the numbers from the operands. By default the operands are the numbers.
        is_only_late: Whether the check has no early turn, so that the late one must raise it on a CPU too.
    """

    message: Message | None
    arity: int
    explain: Callable[..., Sequence[Array]] | None = dataclasses.field(default=None, repr=False)
    is_only_late: bool = False

    def record(self, bad: Array, *operands: Array) -> Array:
        """The record of the first batch member that failed. The leading axes of `bad` are batch axes."""

        def one(bad: Array, *operands: Array) -> Array:
            if self.message is None:
                return operands[0]
            numbers = [self.message.code, *(self.explain(*operands) if self.explain else operands)]
            numbers += [0] * (RECORD - len(numbers))
            return jnp.where(bad, jnp.stack([jnp.asarray(n).astype(jnp.int32) for n in numbers]), 0)

        return first(lowering.vmap_leading(one, bad.ndim)(bad, *operands))


def no_failure() -> Array:
    """The record of success."""
    return jnp.zeros(RECORD, jnp.int32)


def first(records: Any, xp: Any = jnp) -> Any:
    """The first failure among records that have leading axes. `xp` may be NumPy.

    If several members fail that same check, the one with the greatest first number speaks for them. The capacity that
    its message asks for is then enough for all.
    """
    if records.ndim == 1:
        return records
    if records.size == 0:
        return xp.zeros(RECORD, xp.int32)
    table = records.reshape(-1, RECORD)
    places = xp.arange(len(table))

    # Members may lie on several devices. Reductions combine those in place, where an index would gather them all.
    def first_where(flags: Any) -> Any:
        is_chosen = places == xp.where(flags, places, len(table)).min()
        return xp.where(is_chosen[:, None], table, 0).sum(0, dtype=xp.int32)

    is_alike = table[:, 0] == first_where(table[:, 0] != 0)[0]
    needs = xp.where(is_alike, xp.maximum(table[:, 1], 0), -1)
    return first_where(needs == needs.max())


def earlier(record: Array, later: Array) -> Array:
    """`record` if that is a failure, and otherwise `later`."""
    record, later = lowering.vary_together(record, later)
    return jnp.where(record[0] != 0, record, later)


def in_offsets(offsets: Any, capacity: Any, xp: Any = jnp) -> Any:
    """The record that one member's offsets hold, or that of `DAMAGED` if their ends are wrong. `xp` may be NumPy."""
    head = offsets[:RECORD]
    numbers = xp.pad(head[1:] - head[0], (0, RECORD - len(head)), constant_values=UNKNOWN)
    is_damaged = (offsets[0] != 0) | (offsets[-1] < 0) | (offsets[-1] > capacity)
    damage = xp.where(is_damaged & (xp.arange(RECORD) == 0), DAMAGED.code, 0).astype(head.dtype)
    return xp.where(head[0] <= GREATEST_CODE, xp.concatenate([head[:1], numbers]), damage)


def in_all_offsets(offsets: Array, has_fall: Array, capacity: int) -> Array:
    """`in_offsets`, given whether the offsets decrease anywhere."""
    damage = no_failure().at[0].set(DAMAGED.code)
    return earlier(in_offsets(offsets, capacity), jnp.where(has_fall, damage, 0))


def as_offsets(record: Array, size: int) -> Array:
    """Poisoned offsets with `size` entries. The record may have leading axes."""
    numbers = jnp.pad(record[..., 1:size], [(0, 0)] * (record.ndim - 1) + [(1, max(size - RECORD, 0))])
    return record[..., :1] + numbers


def needed_capacity(record: np.ndarray, messages: Mapping[int, Message]) -> int | None:
    """The capacity that a record's message tells the user to pass, if it does."""
    message = messages.get(record[0]) or MESSAGES.get(record[0], _FOREIGN)
    found = _ASKS_FOR_CAPACITY.search(message.text)
    if found is None:
        return None
    number = int(record[1 + int(found[1])])
    return None if number == UNKNOWN else number


def exception(record: Any, messages: Mapping[int, Message] = MESSAGES) -> Exception:
    """The exception for the record of a failure."""
    code, *numbers = np.asarray(record).tolist()
    error, text = messages.get(code) or MESSAGES.get(code, _FOREIGN)
    shown = ["?" if number == UNKNOWN else str(number) for number in numbers]
    return getattr(builtins, error)(re.sub(r"\{(\d)\}", lambda match: shown[int(match[1])], text))


def original_error(error: Exception) -> Exception | None:
    """The exception that a failed check inside compiled code stands for, if `error` is one."""
    found = _IN_TEXT.findall(str(error))
    return getattr(builtins, found[-1][0])(found[-1][1]) if found else None
