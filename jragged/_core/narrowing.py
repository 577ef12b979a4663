"""Tells whether 64-bit host numbers survive being stored in the 32-bit floats that JAX uses by default.

Most data loses only digits that nobody measured. Ids and timestamps lose what tells one item from the next.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator

import numpy as np

Read = Callable[[int, int], np.ndarray]
"""Gives the items from a start to a stop, as they were before they were narrowed."""

_LARGE = 2**15  # Below this, float32 resolves steps of 0.004.
_EXACT_IN_32, _EXACT_IN_64 = 2**24, 2**53
_TOLERANCE = 1e-3
_RUNS, _RUN, _COLUMNS = 8, 32, 32
_CHUNK = 2**16


class NarrowingError(ValueError):
    """Float32 would destroy the data."""


def refusal(op: str, reason: str) -> NarrowingError:
    """The error, with every fix."""
    return NarrowingError(
        f"jragged.{op}: in float32, {reason}. Keep 64 bits with jax.config.update('jax_enable_x64', True); or subtract "
        'an origin or change the unit first; or accept the loss, by dtype="float32" where the function takes that, '
        'and otherwise by np.asarray(values, dtype="float32").'
    )


@contextlib.contextmanager
def refusing_overflow(op: str, is_narrowed: bool = True) -> Iterator[None]:
    """Refuse a cast in the block that makes a finite number infinite. The processor flags it, so it costs no pass."""
    try:
        with np.errstate(over="raise" if is_narrowed else "ignore", under="ignore"):
            yield
    except FloatingPointError:
        raise refusal(op, "a finite number would become infinite") from None


@contextlib.contextmanager
def in_column(name: str) -> Iterator[None]:
    """Make a refusal in the block name this column."""
    try:
        yield
    except NarrowingError as error:
        raise NarrowingError(f"{error} (In column {name!r}.)") from None


def _runs(count: int) -> list[slice]:
    """A few evenly spaced runs of neighbours, or all of few items."""
    if count <= _RUNS * _RUN:
        return [slice(0, count)]
    starts = [(count - _RUN) * i // (_RUNS - 1) for i in range(_RUNS)]
    return [slice(start, start + _RUN) for start in starts]


def _reaches(stored: np.ndarray, bound: float) -> bool:
    """Whether some float32 is as large as `bound`. Unless some are negative, one pass over their bits tells."""
    limit = np.float32(bound).view(np.uint32)
    top = stored.view(np.uint32).max()
    if top < 2**31:
        return bool(top >= limit)
    return bool(top - 2**31 >= limit or stored.view(np.int32).max() >= limit)


def _falls_below(stored: np.ndarray, bound: float) -> bool:
    """Whether some float32 is smaller in size than `bound`."""
    limit = int(np.float32(bound).view(np.uint32))
    return bool(stored.view(np.uint32).min() < limit or stored.view(np.int32).min() < limit - 2**31)


def _has_whole_column(table: np.ndarray) -> bool:
    return not (table > np.floor(table)).any(0).all()


def _changed_whole_number(read: Read, stored: np.ndarray) -> tuple[float, float] | None:
    """One that changes, before and after, if the columns of `stored` have one with whole numbers alone."""
    step = max(_CHUNK // stored.shape[1], 1)
    is_whole = np.ones(stored.shape[1], bool)
    changed = np.full(stored.shape[1], np.nan)
    for start in range(0, len(stored), step):
        after = stored[start : start + step]
        before = read(start, start + len(after)).reshape(after.shape)
        is_whole &= ~(before > np.floor(before)).any(0)
        if not is_whole.any():
            return None
        differs = (before != after) & (abs(before) < _EXACT_IN_64)
        changed = np.fmax(changed, np.where(differs, before, -np.inf).max(0))
    found = changed[is_whole & np.isfinite(changed)]
    return (found[0], float(np.float32(found[0]))) if len(found) else None


def _is_blurred(before: np.ndarray) -> bool:
    """Whether rounding is not small beside the steps in one column, given as `[run, item]`."""
    sizes = abs(before[np.isfinite(before) & (before != 0)])  # Zeros may be padding.
    if not len(sizes) or np.sort(sizes)[len(sizes) // 2] <= _LARGE:
        return False
    errors = abs(before - before.astype(np.float32))
    errors = (errors[:, 1:] + errors[:, :-1]) / 2
    steps = abs(np.diff(before))
    errors, steps = errors[np.isfinite(steps)], steps[np.isfinite(steps)]
    moves = steps > 0
    if not moves.any():
        return False
    # One leap, from a row to the next or to the padding, can outweigh all other steps. So they are counted too.
    blurred = np.count_nonzero(errors[moves] > _TOLERANCE * steps[moves])
    return bool(errors.sum() > _TOLERANCE * steps.sum() or 2 * blurred > np.count_nonzero(moves))


def _sample(read: Read, count: int) -> np.ndarray:
    """Some of `count` items, as `[run, item, column]`."""
    runs = np.stack([read(run.start, run.stop) for run in _runs(count)]).astype(np.float64)
    return runs.reshape(*runs.shape[:2], -1)


def require_distinct(op: str, items: np.ndarray, order: np.ndarray) -> None:
    """Refuse `items[order]` if, going by a sample, its neighbours are large and too close for float32."""
    if items.size and items[0].size <= _COLUMNS:
        _require_sharp(op, _sample(lambda start, stop: items[order[start:stop]], len(order)))


def _require_sharp(op: str, sample: np.ndarray) -> None:
    with np.errstate(all="ignore"):
        for column in np.flatnonzero((abs(sample) > _LARGE).any((0, 1))):
            if _is_blurred(sample[..., column]):
                size = np.abs(sample[..., column][np.isfinite(sample[..., column])]).max()
                spacing = np.spacing(np.float32(size))
                raise refusal(op, f"numbers near {size:.10g} lie {spacing:g} apart, which blurs their differences")


def _flattened(read: Read, width: int) -> Read:
    def read_elements(start: int, stop: int) -> np.ndarray:
        return read(start // width, -(-stop // width)).ravel()[start % width :][: stop - start]

    return read_elements


def require_kept(op: str, read: Read, stored: np.ndarray) -> None:
    """Refuse the float32 items `stored` if they have lost what the originals meant.

    The columns of narrow items are judged apart, since one may hold times and the next speeds.
    """
    if stored.dtype != np.float32 or not stored.size or not stored.ndim:
        return
    table = stored.reshape(len(stored), -1)
    if table.shape[1] > _COLUMNS:
        return require_kept(op, _flattened(read, table.shape[1]), table.ravel())
    runs = _runs(len(table))
    if len(runs) == 1 and not _reaches(table, _LARGE):
        return
    sample = np.concatenate([table[run] for run in runs])
    # Most data is cleared by this sample. Whole numbers take a pass, since one large id among them would be lost.
    if not _reaches(sample, _LARGE) and not (_has_whole_column(sample) and _reaches(table, _EXACT_IN_32)):
        return
    before = _sample(read, len(table))
    if _has_whole_column(before.reshape(-1, table.shape[1])) and (
        _falls_below(sample, _EXACT_IN_64) or _falls_below(table, 2 * _EXACT_IN_64)
    ):
        if _reaches(table, _EXACT_IN_32) and (found := _changed_whole_number(read, table)):
            raise refusal(op, f"the whole number {found[0]:.0f} would become {found[1]:.0f}")
    _require_sharp(op, before)
