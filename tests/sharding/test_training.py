"""`examples/data_parallel.py`: the same losses under each kind of parallelism, and after being killed."""

import dataclasses
import functools
import importlib.util
import itertools
import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
import pytest

import jragged as jrg

ROOT = Path(__file__).parents[2]
SENTENCES, STEPS = 140, 10
TOO_SMALL = 48


@functools.cache
def example():
    spec = importlib.util.spec_from_file_location("data_parallel", ROOT / "examples" / "data_parallel.py")
    sys.modules[spec.name] = module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def config(parallelism, **changes):
    return example().Config(**{"parallelism": parallelism, "tokens": 256, "max_length": 16} | changes)


def steps(parallelism, devices, capacity=TOO_SMALL, **options):
    """Ten steps, which reach into the second epoch."""
    run = example().train(config(parallelism), devices, epochs=2, sentences=SENTENCES, capacity=capacity, **options)
    for now, loss in run:
        yield now, loss
        if now.step == STEPS:
            run.close()


@functools.cache
def history(parallelism, count):
    return list(steps(parallelism, jax.devices()[:count]))


def losses(pairs):
    return [loss for _, loss in pairs]


@pytest.mark.thorough
@pytest.mark.parametrize("parallelism", ["data", "fsdp", "tensor", "expert"])
def test_four_devices_give_the_losses_of_one(parallelism):
    alone, found = history("data", 1), history(parallelism, 4)
    assert (len(found), found[-1][0].epoch) == (STEPS, 1)
    assert losses(alone)[-1] < 0.9 * losses(alone)[0]
    np.testing.assert_allclose(losses(found), losses(alone), 1e-5)
    # The losses show that the step which overflowed changed no weight.
    assert (found[-1][0].capacity > TOO_SMALL) == (parallelism == "expert")


@pytest.mark.thorough
def test_a_killed_run_resumes_with_the_very_same_losses(tmp_path, cpus):
    env = os.environ | {"PYTHONPATH": str(Path(jrg.__file__).parents[1])}
    killed = subprocess.run([sys.executable, __file__, tmp_path], env=env, capture_output=True, text=True, timeout=600)
    assert killed.returncode == -signal.SIGKILL, killed.stderr
    whole = losses(history("fsdp", 4))
    assert json.loads(killed.stdout) == whole[:5]
    resumed = list(steps("fsdp", cpus, checkpoints=tmp_path, save_every=3))
    # Orbax saves the first step and then every third, in the background.
    assert (resumed[0][0].step, resumed[0][0].epoch) in ((2, 0), (4, 0))
    assert losses(resumed) == whole[resumed[0][0].step - 1 :]


def lowered(own, devices, platform="cpu"):
    model = example()
    mesh = model.make_mesh(own, devices)
    batch = model.sharded(own, mesh, *next(iter(jrg.batches(model.make_data(own, own.tokens), capacity=own.tokens))))
    state = jax.tree.map(
        lambda like, sharding: jax.ShapeDtypeStruct(like.shape, like.dtype, sharding=sharding),
        jax.eval_shape(functools.partial(model.initial_state, own)),
        model.state_shardings(own, mesh),
    )
    with jax.set_mesh(mesh):
        traced = model.step.trace(own, 5 * batch.capacity // (4 * own.micro_batches), state, batch)
        return traced.lower(lowering_platforms=(platform,))


@pytest.mark.thorough
@pytest.mark.parametrize(("parallelism", "platform"), [("expert", "cuda"), ("tensor", "tpu")])
def test_the_step_lowers_for_accelerators(parallelism, platform, cpus):
    text = lowered(config(parallelism), cpus, platform).as_text()
    assert ("all_to_all" in text) == (parallelism == "expert")
    assert "callback" not in text


@pytest.mark.thorough
def test_devices_and_micro_batches_divide_the_temporaries(cpus):
    def temporaries(own, devices):
        return lowered(own, devices).compile().memory_analysis().temp_size_in_bytes

    large = config("data", tokens=2**14, micro_batches=1)
    whole = temporaries(large, cpus[:1])
    assert temporaries(dataclasses.replace(large, parallelism="expert"), cpus) < whole / 3
    assert temporaries(dataclasses.replace(large, micro_batches=4), cpus[:1]) < whole / 2


if __name__ == "__main__":
    running = steps("fsdp", jax.devices(), checkpoints=Path(sys.argv[1]), save_every=3)
    print(json.dumps(losses(itertools.islice(running, 5))), flush=True)
    os.kill(os.getpid(), signal.SIGKILL)
