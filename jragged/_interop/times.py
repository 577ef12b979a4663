"""Timestamps, dates and durations as integers that count a unit from an origin, and back."""

from __future__ import annotations

import dataclasses
import datetime
from typing import Any

import numpy as np

from jragged._core import optional

_SECOND = 10**9
NANOSECONDS = {
    "D": 86400 * _SECOND,
    "h": 3600 * _SECOND,
    "m": 60 * _SECOND,
    "s": _SECOND,
    "ms": 10**6,
    "us": 1000,
    "ns": 1,
}
_EPOCH = datetime.datetime(1970, 1, 1, tzinfo=datetime.UTC)


def is_time(pa: Any, kind: Any) -> bool:
    """Whether the Arrow type `kind` counts equal steps of time."""
    return pa.types.is_temporal(kind) and not pa.types.is_interval(kind)


def _tick(pa: Any, kind: Any) -> int:
    """The nanoseconds in one step of `kind`."""
    if pa.types.is_date(kind):
        return NANOSECONDS["D" if kind.bit_width == 32 else "ms"]
    return NANOSECONDS[kind.unit]


def _storage(pa: Any, kind: Any) -> Any:
    return pa.int32() if kind.bit_width == 32 else pa.int64()


def _rescaled(counts: np.ndarray, step: int, start: int, new_step: int, limits: np.iinfo) -> np.ndarray:
    """`(counts * step + start) / new_step` exactly, although the sum may pass 64 bits. One step divides the other.

    It raises `ValueError` if a result is not whole, and `OverflowError` if one is outside the `limits`.
    """
    if not counts.size:
        return counts.astype(limits.dtype)
    for count in (int(counts.min()), int(counts.max())):
        if not limits.min <= (count * step + start) // new_step <= limits.max:
            raise OverflowError
    counts = counts.astype(np.int64, copy=False)
    whole, part = divmod(-start, max(step, new_step))
    if part % min(step, new_step):
        raise ValueError
    offset = np.array(whole % 2**64, np.uint64).view(np.int64)  # The result fits, so any wrapping cancels.
    if step >= new_step:
        return ((counts - offset) * (step // new_step) - part // new_step).astype(limits.dtype)
    quotients = counts // (new_step // step)
    if (counts - quotients * (new_step // step) != part // step).any():
        raise ValueError
    return (quotients - offset).astype(limits.dtype)


def _since_1970(op: str, origin: Any) -> int:
    """The nanoseconds from 1970 UTC to `origin`, which is in UTC unless it has a zone."""
    if isinstance(origin, str):
        has_nanoseconds = len(origin.partition(".")[2]) > 6 and origin.partition(".")[2].isdigit()
        try:
            origin = np.datetime64(origin) if has_nanoseconds else datetime.datetime.fromisoformat(origin)
        except ValueError:
            raise ValueError(f"jragged.{op}: time_origin is {origin!r}. Write it as in '2024-03-01T09:00Z'.") from None
    if optional.is_instance(origin, "pyarrow", "Scalar"):
        origin = origin.as_py()
    if isinstance(origin, datetime.datetime) and origin == origin:
        aware = origin if origin.tzinfo else origin.replace(tzinfo=datetime.UTC)
        gap = aware - _EPOCH
        microseconds = (gap.days * 86400 + gap.seconds) * 10**6 + gap.microseconds
        return microseconds * 1000 + getattr(gap, "nanoseconds", 0)  # pandas has those too.
    if type(origin) is datetime.date:
        origin = np.datetime64(origin)
    if not isinstance(origin, np.datetime64) or np.isnat(origin):
        raise TypeError(f"jragged.{op}: time_origin must be a date, a time or a string of one, but is {origin!r}.")
    unit = np.datetime_data(origin.dtype)[0]
    unit = unit if unit in NANOSECONDS else "D"
    return int(origin.astype(f"datetime64[{unit}]").astype(np.int64)) * NANOSECONDS[unit]


@dataclasses.dataclass(frozen=True)
class Clock:
    """How times are counted.

    Attributes:
        unit: A key of `NANOSECONDS`.
        origin: The nanoseconds from 1970 UTC to the instant that counts as 0. Durations have no origin.
    """

    unit: str
    origin: int = 0

    def _origin_for(self, pa: Any, kind: Any) -> int:
        return self.origin if pa.types.is_timestamp(kind) or pa.types.is_date(kind) else 0

    def counts(self, op: str, pa: Any, array: Any, name: str, dtype: np.dtype) -> np.ndarray:
        """The Arrow `array`, which has no nulls, as integers of `dtype`. `name` is what errors call it."""
        kind = array.type
        ticks = array.cast(_storage(pa, kind)).to_numpy()
        try:
            return _rescaled(
                ticks, _tick(pa, kind), -self._origin_for(pa, kind), NANOSECONDS[self.unit], np.iinfo(dtype)
            )
        except OverflowError:
            raise OverflowError(
                f"jragged.{op}: the times in {name} do not fit in {dtype} with time_unit={self.unit!r}. Pass a "
                "time_origin= near them or a coarser unit, or call jax.config.update('jax_enable_x64', True)."
            ) from None
        except ValueError:
            raise ValueError(
                f"jragged.{op}: the times in {name} are not whole numbers of time_unit={self.unit!r} from the origin. "
                "Pass a finer unit, or round the column first."
            ) from None

    def times(self, op: str, pa: Any, counts: np.ndarray, name: str, kind: Any) -> Any:
        """The integers `counts` as an Arrow array of the type `kind`."""
        limits = np.iinfo(f"int{kind.bit_width}")
        try:
            ticks = _rescaled(counts, NANOSECONDS[self.unit], self._origin_for(pa, kind), _tick(pa, kind), limits)
        except (OverflowError, ValueError):
            raise ValueError(
                f"jragged.{op}: {kind} cannot hold the times in {name}. Pass the time_unit= and time_origin= that "
                "they were read with, or leave the column out of like=."
            ) from None
        return pa.array(ticks).cast(kind)


def clock(op: str, unit: str | None, origin: Any) -> Clock | None:
    """The arguments `time_unit` and `time_origin`."""
    if unit is None and origin is None:
        return None
    if unit not in NANOSECONDS:
        raise ValueError(f"jragged.{op}: time_unit must be one of {list(NANOSECONDS)}, but is {unit!r}.")
    return Clock(unit, 0 if origin is None else _since_1970(op, origin))
