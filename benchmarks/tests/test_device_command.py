"""`python -m benchmarks --device`, on the CPU and at a small size."""

import subprocess
import sys
import time
import types
from pathlib import Path

import jax
import numpy as np
import pytest

import jragged as jrg
from benchmarks import device, harness


@pytest.mark.thorough
def test_the_command_checks_and_times():
    options = ["--device", "--scale", "0.001", "--rounds", "1", "--cells", "^(cumsum (against|wide)|failed check)"]
    done = subprocess.run(
        [sys.executable, "-m", "benchmarks", *options], cwd=Path(__file__).parents[2], capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout + done.stderr
    assert "3 of 3 checks passed." in done.stdout
    [row] = [line.split(" | ") for line in done.stdout.splitlines() if line.startswith("| cumsum | wide")]
    assert all(float(cell) >= 0 for cell in row[2:5])


@pytest.mark.thorough
def test_a_wrong_op_is_named_and_the_rest_still_run(monkeypatch, capsys):
    monkeypatch.setattr(device, "_cells", lambda scale: device.ops.cells(scale))
    monkeypatch.setattr(jrg, "max", jrg.min)
    assert device.run("^(max|min) (against|medium)", 0.001, 1) == 1
    printed = capsys.readouterr().out
    assert "1 of 2 checks passed." in printed and "FAILED: max against NumPy" in printed
    assert "FAILED: jragged checked is wrong on max, medium" in printed and "| FAILED | FAILED | 0." in printed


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
