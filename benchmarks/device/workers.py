"""Runs tasks in parallel processes, any of which may crash or hang without ending the run."""

from __future__ import annotations

import collections
import contextlib
import multiprocessing
import time
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from multiprocessing.connection import Connection, wait
from typing import Any, NamedTuple, TypeAlias

import jax

from benchmarks.harness import brief

Tasks: TypeAlias = Mapping[str, Callable[[], Any]]
"""Functions by name. One that returns a function has a second step, which `Worker.start(None)` calls."""

LONGEST_TASK = 150.0
_TASKS_A_CACHE = 40


class Outcome(NamedTuple):
    """What the task `name` returned, or why it failed."""

    name: str
    result: Any = None
    failure: str | None = None


def _serve(make_tasks: Callable[[], Tasks], connection: Connection) -> None:
    warnings.simplefilter("ignore")
    tasks = make_tasks()
    second_step: Any = None
    for count, name in enumerate(iter(connection.recv, ""), 1):
        try:
            result = second_step() if name is None else tasks[name]()
            second_step = result if callable(result) else None
            connection.send((None if second_step else result, None))
        except Exception as error:
            connection.send((None, brief(error)))
        if count % _TASKS_A_CACHE == 0 and second_step is None:
            jax.clear_caches()  # Each compiled program holds memory maps, and a process may have only so many.


class Worker:
    """A process that starts when it is first needed, and again after any failure, which may have broken its device."""

    def __init__(self, make_tasks: Callable[[], Tasks]) -> None:
        self._make_tasks = make_tasks
        self._process: Any = None
        self.name = ""
        self.overdue = 0.0

    def start(self, name: str | None) -> None:
        if self._process is None:
            context = multiprocessing.get_context("spawn")
            self.connection, theirs = context.Pipe()
            self._process = context.Process(target=_serve, args=(self._make_tasks, theirs), daemon=True)
            self._process.start()
            theirs.close()
        self.name = name or self.name
        self.overdue = time.monotonic() + LONGEST_TASK
        # If the process has died, `finish` will say so.
        with contextlib.suppress(OSError):
            self.connection.send(name)

    def finish(self) -> Outcome:
        """The outcome of a task that has ended or is overdue."""
        try:
            is_done = self.connection.poll()
            result, failure = self.connection.recv() if is_done else (None, f"it took over {LONGEST_TASK:.0f} s")
        except (EOFError, OSError):
            self._process.join(5)
            result, failure = None, f"its process died with status {self._process.exitcode}"
        if failure is not None:
            self.stop()
        return Outcome(self.name, result, failure)

    def stop(self) -> None:
        if self._process is not None:
            self._process.kill()
            self._process.join()
            self.connection.close()
            self._process = None


def in_parallel(
    workers: Sequence[Worker], names: Sequence[str | None], deadline: float
) -> Iterator[tuple[Worker, Outcome]]:
    """Deals the tasks out in order, and yields each as it ends. Those that miss the deadline are dropped."""
    waiting = collections.deque(names)
    idle = collections.deque(workers)
    busy: list[Worker] = []
    while (waiting or busy) and time.monotonic() < deadline:
        while waiting and idle:
            busy.append(idle.popleft())
            busy[-1].start(waiting.popleft())
        until = min(deadline, *(worker.overdue for worker in busy))
        ready = wait([worker.connection for worker in busy], max(until - time.monotonic(), 0))
        for worker in list(busy):
            if worker.connection in ready or time.monotonic() >= worker.overdue:
                busy.remove(worker)
                idle.append(worker)
                yield worker, worker.finish()
    for worker in busy:
        worker.stop()
