"""Checks and times the contenders of one cell."""

from __future__ import annotations

import dataclasses
import math
import sys
import time
from collections.abc import Callable, Sequence
from typing import Any, Literal

import jax
import numpy as np

import jragged as jrg

ROUNDS = 7
MAX_SECONDS = 10.0
MAX_BYTES = 2 * 2**30
FAILED = "FAILED"

Role = Literal["ours", "peer", "reference"]


class Unable(Exception):
    """Raised by a contender that cannot do a cell. The message is shown in its place."""


def flat(result: Any) -> np.ndarray:
    """Every live number of a pytree of arrays, tensors and `Ragged`, as one vector."""
    parts = []
    for leaf in jax.tree.leaves(result, is_leaf=lambda node: isinstance(node, jrg.Ragged)):
        if isinstance(leaf, jrg.Ragged):
            count = leaf.nrows
            while isinstance(leaf, jrg.Ragged):
                count, leaf = int(leaf.offsets[count]), leaf.values
            leaf = np.asarray(leaf)[:count]
        parts.append(np.asarray(leaf.detach().cpu() if hasattr(leaf, "detach") else leaf).ravel())
    return parts[0] if len(parts) == 1 else np.concatenate(parts)


@dataclasses.dataclass
class Contender:
    """One way to do a cell's job.

    Attributes:
        name: Its column. jragged's is "jragged".
        prepare: Builds the inputs, untimed, and returns the call to time. Results on a device are waited for.
        role: "ours" (one a cell), a "peer" that it is compared with, or a "reference" that is only shown.
        read: Turns the call's result into what `Cell.check` takes. None skips the check, for a different job.
    """

    name: str
    prepare: Callable[..., Callable[[], Any]]
    role: Role = "peer"
    read: Callable[[Any], Any] | None = flat


@dataclasses.dataclass
class Cell:
    """One job on one workload.

    Attributes:
        op: The job.
        workload: The data.
        contenders: Who does it.
        check: Raises AssertionError unless a contender's result, after its `read`, is right.
        target: The speed-up over the fastest peer to aim for. 0.5 means at most twice its time.
    """

    op: str
    workload: str
    contenders: Sequence[Contender]
    check: Callable[[Any], None]
    target: float = 1.0


@dataclasses.dataclass
class Timing:
    """A contender's best time in seconds, or why it has none."""

    role: Role
    best: float = math.inf
    first: float = 0.0
    rounds: int = 0
    unable: str = ""


def close_to(expected: Any, rtol: float = 1e-4, atol: float = 1e-4) -> Callable[[Any], None]:
    """A `Cell.check` that compares with `flat(expected)`."""
    want = flat(expected)

    def check(got: Any) -> None:
        if not np.array_equal(got, want):
            np.testing.assert_allclose(np.asarray(got, np.float64), want, rtol=rtol, atol=atol)

    return check


def close_in_norm(expected: np.ndarray, got: np.ndarray) -> None:
    """Single entries of a gradient may differ: rounding can move a maximum to another item, or a relu across 0."""
    error = np.linalg.norm(got - expected) / np.linalg.norm(expected)
    assert error < 1e-3, f"relative error {error}"


def jitted(function: Callable[..., Any], *operands: Any, **options: Any) -> Callable[[], Any]:
    """A call of `function` under `jit` on device arrays, traced with `jragged.options(**options)`."""

    def traced(*operands: Any) -> Any:
        with jrg.options(**options):
            return function(*operands)

    compiled, arrays = jax.jit(traced), jax.device_put(operands)
    return lambda: compiled(*arrays)


def in_jragged(function: Callable[..., Any], *operands: Any, read: Callable[[Any], Any] = flat) -> list[Contender]:
    """jragged's contenders: under plain `jit`, and under `jragged.checked`, as an accelerator should run it."""

    def read_checked(outcome: tuple[Any, Any]) -> Any:
        outcome[0].throw()
        return read(outcome[1])

    return [
        Contender("jragged", lambda: jitted(function, *operands), "ours", read),
        Contender("jragged checked", lambda: jitted(jrg.checked(function), *operands), "reference", read_checked),
    ]


def require_memory(count: float, itemsize: int = 4) -> None:
    """Give up on a contender that would need too many elements."""
    if count * itemsize > MAX_BYTES:
        raise Unable("over 2 GB")


def _timed(call: Callable[[], Any]) -> tuple[float, Any]:
    start = time.perf_counter()
    result = call()
    returned = time.perf_counter()
    # Walking a long list of NumPy rows is not part of anyone's job.
    pending = [x for x in jax.tree.leaves(result) if isinstance(x, jax.Array) or getattr(x, "is_cuda", False)]
    for leaf in pending:
        if isinstance(leaf, jax.Array):
            leaf.block_until_ready()
        else:
            sys.modules["torch"].cuda.synchronize(leaf.device)
    return (time.perf_counter() if pending else returned) - start, result


def brief(error: Exception) -> str:
    """The start of an error's text, on one line."""
    return " ".join(f"{type(error).__name__}: {error}".split())[:400]


def _warm_up(cell: Cell, contender: Contender, timing: Timing, keep_going: bool) -> Callable[[], Any] | None:
    try:
        call = contender.prepare()
        timing.first, result = _timed(call)
        if contender.read is not None:
            cell.check(contender.read(result))
    except Unable as reason:
        timing.unable = str(reason) or "no such op"
        return None
    except Exception as error:
        what = "is wrong" if isinstance(error, AssertionError) else "failed"
        if not keep_going:
            raise AssertionError(f"{contender.name} {what} on {cell.op}, {cell.workload}") from error
        timing.unable = f"{FAILED}: {contender.name} {what} on {cell.op}, {cell.workload}: {brief(error)}"
        return None
    return call


def warm_up(cell: Cell, *, keep_going: bool = False) -> tuple[dict[str, Timing], dict[str, Callable[[], Any]]]:
    """Prepare and check every contender. Returns their timings, still empty, and the calls of those that are able.

    A contender that fails raises. With `keep_going` its `unable` says so instead, starting with `FAILED`.
    """
    timings = {contender.name: Timing(contender.role) for contender in cell.contenders}
    calls = {c.name: call for c in cell.contenders if (call := _warm_up(cell, c, timings[c.name], keep_going))}
    return timings, calls


def time_in_turns(timings: dict[str, Timing], calls: dict[str, Callable[[], Any]], rounds: int) -> None:
    """Fill in the timings of the calls that `warm_up` gave."""
    for _ in range(rounds):
        for name, call in list(calls.items()):
            timing, spent = timings[name], 0.0
            # Other libraries' threads spin for a while after their work, so a quick call gets several tries.
            while spent < 0.03:
                seconds = _timed(call)[0]
                timing.best, spent = min(timing.best, seconds), spent + seconds
            timing.rounds += 1
            if timing.role == "peer" and timing.best > MAX_SECONDS:
                timing.unable = "over 10 s"
        fastest = min((t.best for t in timings.values() if t.role == "peer"), default=math.inf)
        for name in list(calls):
            # A slow peer that is far behind another decides no ratio, so it is not timed again.
            timing = timings[name]
            is_far_behind = timing.role == "peer" and timing.best > max(0.2, 3 * fastest)
            if timing.unable or is_far_behind or (timing.role != "ours" and timing.best > 1 and timing.rounds >= 2):
                del calls[name]


def measure(cell: Cell, rounds: int = ROUNDS) -> dict[str, Timing]:
    """Check every contender, and then time them in turns."""
    timings, calls = warm_up(cell)
    time_in_turns(timings, calls, rounds)
    return timings
