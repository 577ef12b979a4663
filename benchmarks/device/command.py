"""Orders the checks and races so that the most telling come first, and prints each as soon as it ends."""

from __future__ import annotations

import functools
import os
import re
import time
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import jax

from benchmarks import machine
from benchmarks.device.workers import Outcome, Tasks, Worker, in_parallel
from benchmarks.harness import FAILED

DEADLINE = 450.0
_SHARE_FOR_RACES = 0.7
_BYTES_A_PROCESS = 4 * 2**30
PLAN = "plan"


class Plan(NamedTuple):
    """What a worker finds. The main process never touches the device, since a TPU serves only one.

    Attributes:
        description: The machine.
        most_processes: How many the device has room for.
        first_checks: The names of the checks that come before the races.
        races: Those of the races.
        other_checks: Those of the checks that come after.
    """

    description: str
    most_processes: int
    first_checks: Sequence[str]
    races: Sequence[str]
    other_checks: Sequence[str]


def _plan(*stages: Tasks) -> Plan:
    device = jax.local_devices()[0]
    description = machine.describe()
    most = os.cpu_count() or 1
    if device.platform == "cpu":
        description += '\nJAX found no GPU or TPU, so this runs on the CPU. Install "jax[cuda13]" or "jax[tpu]".'
    elif device.platform == "gpu":
        most = min(most, (device.memory_stats() or {}).get("bytes_limit", 0) // _BYTES_A_PROCESS)
    else:
        most = 1
    return Plan(description, max(most, 1), *map(list, stages))


def all_tasks(scale: float, rounds: int) -> Tasks:
    """What each worker can do."""
    from benchmarks.device import checks, races

    stages = checks.first(), races.by_name(scale, rounds), checks.of_every_op()
    return {PLAN: functools.partial(_plan, *stages), **stages[0], **stages[1], **stages[2]}


def _races(workers: Sequence[Worker], names: Sequence[str], deadline: float) -> Iterator[Outcome]:
    """All workers compile at once. Then each times its race while the others are idle."""
    for start in range(0, len(names), len(workers)):
        for worker, outcome in list(in_parallel(workers, names[start : start + len(workers)], deadline)):
            if outcome.failure is not None:
                yield outcome
            else:
                # A race that has compiled takes a second or two more, so it may end a little late.
                yield from (timed for _, timed in in_parallel([worker], [None], deadline + 15))


def _report(outcome: Outcome) -> bool:
    """Prints an outcome, and returns whether jragged passed."""
    text = (outcome.result or "passed") if outcome.failure is None else f"{FAILED}: {outcome.failure}"
    print(f"{outcome.name}: {text}", flush=True)
    return FAILED not in text


def run(make_tasks: Callable[[], Tasks], pattern: str, seconds: float, processes: int | None = None) -> int:
    """Runs the tasks whose names match `pattern` for at most about `seconds`. Returns 1 if jragged failed any."""
    start = time.monotonic()
    workers = [Worker(make_tasks)]
    passed: dict[str, bool] = {}
    try:
        found = [outcome for _, outcome in in_parallel(workers, [PLAN], start + seconds)]
        if not found or found[0].failure is not None:
            print(f"{FAILED} to start: {found[0].failure if found else 'the deadline passed'}")
            return 1
        plan: Plan = found[0].result
        print(plan.description, flush=True)
        workers += [Worker(make_tasks) for _ in range((processes or plan.most_processes) - 1)]
        first, races, others = ([name for name in names if re.search(pattern, name)] for names in plan[2:])
        stages = {
            "The first checks": (outcome for _, outcome in in_parallel(workers, first, start + seconds)),
            "Races, in microseconds a call": _races(workers, races, start + seconds * _SHARE_FOR_RACES),
            "Every op": (outcome for _, outcome in in_parallel(workers, others, start + seconds)),
        }
        for title, outcomes in stages.items():
            print(f"\n{title} ({time.monotonic() - start:.0f} s in)", flush=True)
            passed |= {outcome.name: _report(outcome) for outcome in outcomes}
    finally:
        for worker in workers:
            worker.stop()
    print(f"\n{sum(passed.values())} of {len(passed)} passed in {time.monotonic() - start:.0f} s.")
    if failures := [name for name, is_passed in passed.items() if not is_passed]:
        print(f"{FAILED}: {'; '.join(failures)}")
    if left := [name for name in (*first, *races, *others) if name not in passed]:
        print(f"{len(left)} did not end in time, such as {'; '.join(left[:5])}. Use --deadline or --cells to run them.")
    return int(bool(failures))
