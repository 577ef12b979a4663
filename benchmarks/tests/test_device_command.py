"""`python -m benchmarks --device`, on the CPU and at a small size."""

import functools
import os
import re
import subprocess
import sys
import time
import types
from pathlib import Path

import jax
import numpy as np
import pytest
from platforms import text_for

import jragged as jrg
from benchmarks import harness
from benchmarks.device import command, races, workers
from benchmarks.device.fallbacks import on_tuned_kernels


@pytest.mark.thorough
def test_the_command_checks_and_times():
    cells = "^(cumsum (against|wide)|failed check|trial|x @ w in TF32)"
    options = ["--device", "--scale", "0.001", "--rounds", "1", "--processes", "2", "--cells", cells]
    done = subprocess.run(
        [sys.executable, "-m", "benchmarks", *options], cwd=Path(__file__).parents[2], capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout + done.stderr
    assert "7 of 7 passed" in done.stdout
    assert "trial of the segment kernels: tuned falls back to xla: it needs an NVIDIA GPU" in done.stdout
    times = r"cumsum wide: jragged \d.* \| jragged tuned \d.* \| copy \d.* \| jax.ops \d.* \| tuned fell back"
    assert re.search(f"failed check.*{times}.*cumsum against NumPy: passed", done.stdout, re.DOTALL)


def _wrong():
    raise AssertionError("off by one")


def misbehaving_tasks():
    first = {"wrong": _wrong, "crashes": functools.partial(os._exit, 3), "right": str}
    timed = {"race": lambda: lambda: "jragged 1.00"}
    last = {"hangs": functools.partial(time.sleep, 999), "never starts": str}
    return {command.PLAN: lambda: command.Plan("A machine.", 1, [*first], [*timed], [*last]), **first, **timed, **last}


@pytest.mark.thorough
def test_a_wrong_op_or_a_crash_is_named_and_the_rest_still_run(capsys):
    assert command.run(misbehaving_tasks, "wrong|crashes|right|race", 300) == 1
    printed = capsys.readouterr().out
    assert "wrong: FAILED: AssertionError: off by one\ncrashes: FAILED: its process died with status 3\n" in printed
    assert "right: passed\n" in printed and "race: jragged 1.00\n" in printed and "2 of 4 passed" in printed


@pytest.mark.thorough
def test_a_hang_ends_at_the_deadline_or_at_the_limit_on_one_task(monkeypatch):
    worker = workers.Worker(misbehaving_tasks)
    start = time.monotonic()
    assert list(workers.in_parallel([worker], ["hangs", "never starts"], start + 0.5)) == []
    monkeypatch.setattr(workers, "LONGEST_TASK", 0.5)
    [(_, outcome)] = workers.in_parallel([worker], ["hangs"], start + 300)
    assert "it took over" in outcome.failure and time.monotonic() < start + 30


@pytest.mark.thorough
def test_a_race_names_a_wrong_result_and_times_the_rest(monkeypatch):
    monkeypatch.setattr(jrg, "max", jrg.min)
    line = races.by_name(0.001, 1)["max medium"]()()
    assert line.startswith("FAILED: jragged is wrong on max, medium") and re.search(r"\| jax.ops \d", line)


def test_a_fallback_is_named_with_its_reason():
    x = jrg.asarray([[1.0], []])
    with on_tuned_kernels() as notes:
        text_for("cuda", jax.jit(jrg.checked(lambda x: x.sum(1))).trace(x))
    assert notes == ["tuned fell back to xla for reduce: it needs an NVIDIA GPU of the Ampere generation or later"]


def test_a_timing_waits_for_pytorchs_device(monkeypatch):
    cuda = types.SimpleNamespace(synchronize=lambda device: time.sleep(0.04))
    monkeypatch.setitem(sys.modules, "torch", types.SimpleNamespace(cuda=cuda))
    pending = types.SimpleNamespace(is_cuda=True, device="cuda:0")
    contender = harness.Contender("torch", lambda: lambda: pending, read=None)
    assert harness.measure(harness.Cell("op", "workload", [contender], print), 1)["torch"].best >= 0.04


def test_pytorch_is_never_timed_on_another_device_than_jax(monkeypatch):
    pytest.importorskip("torch", exc_type=ImportError)
    from benchmarks.peers import in_torch

    monkeypatch.setattr(jax, "default_backend", lambda: "tpu")
    with pytest.raises(harness.Unable):
        in_torch.tensor(np.ones(1))
