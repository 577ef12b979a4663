"""Two real processes with two CPU devices each, against one process with four. Run as a script, this is one of them."""

import functools
import json
import os
import socket
import subprocess
import sys
from pathlib import Path
from unittest import mock

import jax
import numpy as np
import pytest
from test_training import history, losses, steps

import jragged as jrg

ROWS = [list(range(i % 5)) for i in range(23)]


def work(address, process_id, path, trains):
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
    if trains:
        checkpoints = Path(path).with_name("checkpoints")
        print(json.dumps({"report": losses(steps("expert", jax.devices(), capacity=128, checkpoints=checkpoints))}))
        return
    report = {"repr": repr(stack), "local": len(stack.values.addressable_shards)}
    report["sums"] = jrg.unshard(stack.sum(axis=-1), is_real_row).tolist()
    report["pairs"] = jrg.unshard(jrg.combinations(stack, 2)[0].lengths, is_real_row).tolist()
    report["rows"] = jrg.unshard(stack, is_real_row).tolist()
    with pytest.raises(ValueError, match="other processes"):
        jrg.save(f"{path}.{process_id}", stack)

    with mock.patch.object(host, "take_ranges", wraps=host.take_ranges) as spy:
        pairs = list(jrg.batches(jrg.open_memmap(path), 8, capacity=8, device=sharding))
    report["read"] = [call.args[2].tolist() for call in spy.call_args_list]
    report["batches"] = [jrg.unshard(pair).tolist() for pair in pairs]
    print(json.dumps({"report": report}))


def run_two(folder, *flags):
    jrg.save(folder / "rows", jrg.asarray(ROWS))
    with socket.create_server(("127.0.0.1", 0)) as probe:
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    env = {name: value for name, value in os.environ.items() if not name.lower().endswith("_proxy")}
    env |= {"XLA_FLAGS": env["XLA_FLAGS"].replace("device_count=4", "device_count=2"), "JAX_PLATFORMS": "cpu"}
    env["PYTHONPATH"] = str(Path(jrg.__file__).parents[1])
    logs, processes = [folder / f"log{i}" for i in range(2)], []
    try:
        for i, log in enumerate(logs):
            with log.open("w") as file:
                command = [sys.executable, __file__, address, str(i), folder / "rows", *flags]
                processes.append(subprocess.Popen(command, env=env, stdout=file, stderr=subprocess.STDOUT))
        codes = [process.wait(600) for process in processes]
    finally:
        for process in processes:
            process.kill()
            process.wait()
    texts = [log.read_text() for log in logs]
    assert codes == [0, 0], "\n".join(texts)
    lines = [next(line for line in text.splitlines() if line.startswith('{"report"')) for text in texts]
    return [json.loads(line)["report"] for line in lines]


@pytest.fixture(scope="module")
def reports(tmp_path_factory):
    return run_two(tmp_path_factory.mktemp("processes"))


@pytest.mark.thorough
def test_experts_in_two_processes_give_the_losses_of_one_device(tmp_path):
    for found in run_two(tmp_path, "--train"):
        np.testing.assert_allclose(found, losses(history("data", 1)), 1e-5)
    assert (tmp_path / "checkpoints" / "10").is_dir()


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
    work(sys.argv[1], int(sys.argv[2]), sys.argv[3], trains="--train" in sys.argv)
