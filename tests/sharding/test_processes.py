"""Two real processes with two CPU devices each, against one process with four. Run as a script, this is one of them."""

import functools
import json
import os
import runpy
import socket
import subprocess
import sys
from pathlib import Path
from unittest import mock

import jax
import numpy as np
import pytest

import jragged as jrg

EXAMPLE = Path(__file__).parents[2] / "examples" / "data_parallel.py"
ROWS = [list(range(i % 5)) for i in range(23)]


def train():
    return runpy.run_path(str(EXAMPLE))["train"](epochs=2, sentences=150, batch_size=32)


def work(address, process_id, path):
    from jaxlib import _jax

    from jragged._ops import host

    # JAX has no setting for where gloo listens, which by default is wherever the host's name leads.
    _jax.make_gloo_tcp_collectives = functools.partial(_jax.make_gloo_tcp_collectives, hostname="127.0.0.1")
    jax.config.update("jax_cpu_collectives_implementation", "gloo")
    jax.distributed.initialize(
        address, 2, process_id, coordinator_bind_address=address, cluster_detection_method="deactivate"
    )
    sharding = jax.NamedSharding(jax.make_mesh((4,), ("data",)), jax.P("data"))
    stack, is_real_row = jrg.shard(jrg.asarray(ROWS), sharding)
    report = {"losses": train(), "repr": repr(stack), "local": len(stack.values.addressable_shards)}
    report["sums"] = jrg.unshard(stack.sum(axis=-1), is_real_row).tolist()
    report["pairs"] = jrg.unshard(jrg.combinations(stack, 2)[0].lengths, is_real_row).tolist()
    report["rows"] = jrg.unshard(stack, is_real_row).tolist()
    with pytest.raises(ValueError, match="other processes"):
        jrg.save(f"{path}.{process_id}", stack)

    with mock.patch.object(host, "take_ranges", wraps=host.take_ranges) as spy:
        pairs = list(jrg.batches(jrg.open_memmap(path), 8, capacity=8, device=sharding))
    report["read"] = [call.args[2].tolist() for call in spy.call_args_list]
    report["batches"] = [jrg.unshard(pair).tolist() for pair in pairs]
    print(json.dumps(report))


@pytest.fixture(scope="module")
def reports(tmp_path_factory):
    folder = tmp_path_factory.mktemp("processes")
    jrg.save(folder / "rows", jrg.asarray(ROWS))
    with socket.create_server(("127.0.0.1", 0)) as probe:
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    env = {name: value for name, value in os.environ.items() if not name.lower().endswith("_proxy")}
    env |= {"XLA_FLAGS": "--xla_force_host_platform_device_count=2", "JAX_PLATFORMS": "cpu"}
    env["PYTHONPATH"] = str(Path(jrg.__file__).parents[1])
    logs, processes = [folder / f"log{i}" for i in range(2)], []
    try:
        for i, log in enumerate(logs):
            with log.open("w") as file:
                command = [sys.executable, __file__, address, str(i), folder / "rows"]
                processes.append(subprocess.Popen(command, env=env, stdout=file, stderr=subprocess.STDOUT))
        codes = [process.wait(600) for process in processes]
    finally:
        for process in processes:
            process.kill()
            process.wait()
    texts = [log.read_text() for log in logs]
    assert codes == [0, 0], "\n".join(texts)
    return [json.loads(next(line for line in text.splitlines() if line.startswith('{"losses"'))) for text in texts]


@pytest.mark.thorough
def test_losses_equal_those_of_one_process(reports, cpus, monkeypatch):
    monkeypatch.setattr(jax, "device_count", lambda: 4)
    monkeypatch.setattr(jax, "make_mesh", functools.partial(jax.make_mesh, devices=cpus))
    alone = np.concatenate(train())
    assert len(alone) >= 10
    for report in reports:
        np.testing.assert_allclose(np.concatenate(report["losses"]), alone, 1e-5)


def test_shard_and_unshard_span_processes(reports):
    for report in reports:
        assert (report["local"], report["rows"], report["sums"]) == (2, ROWS, [sum(row) for row in ROWS])
        assert report["pairs"] == [len(row) * (len(row) - 1) // 2 for row in ROWS]
        assert "(4, " in report["repr"]


def test_each_process_reads_only_its_part_of_a_batch(reports):
    filler = 1
    assert reports[0]["read"] == [[0, 1], [2, 3], [8, 9], [10, 11], [16, 17], [18, 19]]
    assert reports[1]["read"] == [[4, 5], [6, 7], [12, 13], [14, 15], [20, 21], [22, filler]]
    assert all(report["batches"] == [ROWS[:8], ROWS[8:16], ROWS[16:]] for report in reports)


if __name__ == "__main__":
    work(sys.argv[1], int(sys.argv[2]), sys.argv[3])
