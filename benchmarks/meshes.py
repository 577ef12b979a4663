"""What each device does in a step of `examples/data_parallel.py`, and what micro-batches cost.

    python -m benchmarks.meshes counts   # The compiler's counts, on 1, 4 and 64 devices. Nothing is run.
    python -m benchmarks.meshes time     # Four micro-batches against the whole batch, on one device.

`MESHES.md` holds what they print.
"""

from __future__ import annotations

import argparse
import dataclasses
import functools
import math
import re
import time
from typing import Any, NamedTuple

import jax
import numpy as np

import jragged as jrg
from examples import data_parallel as model

LARGE = model.Config(
    micro_batches=1,
    tokens=2**18,
    max_length=128,
    vocabulary=1024,
    width=128,
    heads=64,
    head_size=16,
    experts=64,
    hidden=1024,
)
"""Every axis that is sharded can be divided among 64 devices."""

SMALL = model.Config(tokens=2**14, max_length=64, vocabulary=256, width=128, heads=4, head_size=32, hidden=512)

_ARRAY = re.compile(r"\b(?:pred|[a-z]+(\d+))\[([\d,]*)\]")
_COLLECTIVE = re.compile(r" = (.*?) (?:all-reduce|all-gather|all-to-all|reduce-scatter|collective-permute)(?:-done)?\(")
_KERNEL = re.compile(r'operand_layout_constraints=\{(.*?)\}, [a-z_]+=.*kernel = \\?"(\w+)')


class Counts(NamedTuple):
    """Those of one device in one step."""

    flops: float
    temporaries: int
    communicated: int


def _shapes(text: str) -> list[list[int]]:
    return [[int(size) for size in sizes.split(",") if size] for _, sizes in _ARRAY.findall(text)]


def _bytes(text: str) -> int:
    widths = [int(bits or 8) // 8 for bits, _ in _ARRAY.findall(text)]
    return sum(width * math.prod(shape) for width, shape in zip(widths, _shapes(text), strict=True))


def _kernel_flops(kernel: str, shapes: list[list[int]], max_length: int) -> int:
    """XLA counts nothing for a native kernel. The products among them are counted from their operands' local shapes."""
    if kernel in ("matmul", "outer"):
        return 2 * math.prod(shapes[0]) * shapes[1][-1]
    products = {"attention": 2, "attention_backward": 5}.get(kernel, 0)
    return products * math.prod(shapes[0]) * max_length  # A causal query sees half of the longest row, at most.


def _arguments(config: model.Config, mesh: jax.sharding.Mesh) -> tuple[Any, ...]:
    """The arguments of a step, in which the experts have a quarter more room than evenly routed tokens need."""
    pair = next(iter(jrg.batches(model.make_data(config, config.tokens // 8), capacity=config.tokens)))
    batch = model.sharded(config, mesh, *pair)
    state = jax.tree.map(
        lambda like, sharding: jax.ShapeDtypeStruct(like.shape, like.dtype, sharding=sharding),
        jax.eval_shape(functools.partial(model.initial_state, config)),
        model.state_shardings(config, mesh),
    )
    return config, 5 * config.tokens // (4 * len(batch) * config.micro_batches), state, batch


def count(config: model.Config, devices: int) -> Counts:
    """Compile the step for so many devices."""
    mesh = model.make_mesh(config, jax.devices()[:devices])
    arguments = _arguments(config, mesh)
    with jax.set_mesh(mesh):
        program: Any = model.step.lower(*arguments).compile()
    text = program.as_text()
    in_kernels = sum(_kernel_flops(name, _shapes(types), config.max_length) for types, name in _KERNEL.findall(text))
    assert in_kernels or jrg.kernels() == "xla", "The HLO of a native kernel has changed its form."
    return Counts(
        flops=program.cost_analysis()["flops"] + in_kernels,
        temporaries=program.memory_analysis().temp_size_in_bytes,
        communicated=sum(map(_bytes, _COLLECTIVE.findall(text))),
    )


def print_counts(sizes: list[int]) -> None:
    alone = count(LARGE, 1)
    print("| parallelism | devices | GFLOP | falls by | temporaries, MB | fall by | communicated, MB |")
    print("|---|---|---|---|---|---|---|")
    print(f"| none | 1 | {alone.flops / 1e9:.1f} | | {alone.temporaries / 1e6:.0f} | | 0 |")
    for devices in sizes:
        for parallelism in model.PARALLELISMS:
            own = count(dataclasses.replace(LARGE, parallelism=parallelism), devices)
            flops = f"{own.flops / 1e9:.1f} | {alone.flops / own.flops:.1f}"
            memory = f"{own.temporaries / 1e6:.0f} | {alone.temporaries / own.temporaries:.1f}"
            print(f"| {parallelism} | {devices} | {flops} | {memory} | {own.communicated / 1e6:.0f} |", flush=True)
    whole, parts = (count(dataclasses.replace(SMALL, micro_batches=n), 1).temporaries for n in (1, 4))
    print(f"\nTemporaries of four micro-batches: {parts / 1e6:.0f} MB, {parts / whole:.2f} of the whole batch's.")


def print_times(config: model.Config, rounds: int) -> None:
    mesh = model.make_mesh(config, jax.devices()[:1])
    *_, batch = _arguments(config, mesh)
    params = model.initial_state(config).params
    programs = {
        n: jax.jit(jrg.checked(functools.partial(model.gradients, dataclasses.replace(config, micro_batches=n), 0)))
        for n in (1, 4)
    }
    losses = [float(program(params, batch)[1][0]) for program in programs.values()]
    np.testing.assert_allclose(losses[1], losses[0], 1e-4)
    best = dict.fromkeys(programs, math.inf)
    for _ in range(rounds):
        for n, program in programs.items():
            start = time.perf_counter()
            jax.block_until_ready(program(params, batch))
            best[n] = min(best[n], time.perf_counter() - start)
    print(f"Four micro-batches take {best[4] * 1e3:.0f} ms, {best[4] / best[1]:.2f} times the whole batch's time.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("what", choices=["counts", "time"])
    parser.add_argument("--devices", type=int, nargs="+", default=[4, 64], help="for the counts")
    parser.add_argument("--tokens", type=int, default=SMALL.tokens, help="for the times")
    args = parser.parse_args()
    if args.what == "counts":
        jax.config.update("jax_num_cpu_devices", max(args.devices))
        print_counts(args.devices)
    else:
        print_times(dataclasses.replace(SMALL, tokens=args.tokens), rounds=7)


if __name__ == "__main__":
    main()
