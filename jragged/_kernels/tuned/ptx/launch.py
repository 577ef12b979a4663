"""Makes a program into PTX, and has XLA launch it. The driver compiles the PTX, so users need no CUDA toolkit."""

from __future__ import annotations

import functools
import hashlib
import math
from collections.abc import Callable, Mapping, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jragged._core import optional
from jragged._core.kernel_sets import Spec
from jragged._kernels.tuned.ptx.program import THREADS, Program

_TRIPLE = "nvptx64-nvidia-cuda"


@functools.lru_cache(maxsize=256)
def to_ptx(assembly: str) -> tuple[str, str]:
    """The kernel's name, which differs for each program, and its PTX for Ampere and all later GPUs."""
    llvm = optional.require("options(kernels='tuned')", "llvmlite.binding")
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    machine = llvm.Target.from_triple(_TRIPLE).create_target_machine("sm_80", "+ptx71", opt=3)
    name = f"jragged_{hashlib.sha256(assembly.encode()).hexdigest()[:16]}"
    module = llvm.parse_assembly(assembly.replace("@kernel(", f"@{name}("))
    module.triple = _TRIPLE
    module.data_layout = str(machine.target_data)
    module.verify()
    passes = llvm.create_pass_builder(machine, llvm.create_pipeline_tuning_options(3))
    passes.getModulePassManager().run(module, passes)
    return name, machine.emit_assembly(module)


def launch(
    assembly: str, grid: tuple[int, int], operands: Sequence[Array], results: Sequence[Spec], aliases: Mapping[int, int]
) -> Sequence[Array]:
    """Runs a kernel whose parameters point to the operands and then to the results, which start uninitialised.

    This is all that we assume about XLA. The target is not a public one, so it is tried before it is relied on.
    """
    name, ptx = to_ptx(assembly)
    call = jax.ffi.ffi_call("__gpu$xla.gpu.ptx", list(results), input_output_aliases=dict(aliases))
    return call(
        *operands,
        name=name,
        kernel_type="ptx",
        kernel_data=ptx,
        grid_x=np.int32(grid[0]),
        grid_y=np.int32(grid[1]),
        grid_z=np.int32(1),
        block_x=np.int32(THREADS),
        block_y=np.int32(1),
        block_z=np.int32(1),
        shared_mem_bytes=np.int32(0),
    )


def run(
    body: Callable[..., None],
    blocks: int,
    operands: Sequence[Sequence[Array]],
    results: Sequence[Sequence[Spec]],
    updated: Sequence[Array] = (),
) -> list[list[Array]]:
    """Runs `body(program, *groups)` in each thread, and returns the results in their groups.

    Args:
        body: Takes a list of buffers for each group of operands, and then one for each group of results.
        blocks: How many blocks of threads there are.
        operands: Groups of arrays.
        results: Groups of types.
        updated: What the first results hold at the start. They take over these arrays' memory.
    """
    program = Program()
    inputs = [[program.argument(Spec(x.shape, x.dtype)) for x in group] for group in (updated, *operands)]
    body(program, *inputs[1:], *([*map(program.argument, group)] for group in results))
    arrays = jax.tree.leaves([updated, operands])
    types, structure = jax.tree.flatten([list(group) for group in results])

    # Under `vmap` the members of a stack become the second axis of the grid, so a stack is still one launch.
    @jax.custom_batching.custom_vmap
    def for_members(*stacked: Array) -> list[Array]:
        members = stacked[0].shape[: stacked[0].ndim - arrays[0].ndim]
        stacked_types = [Spec((*members, *result.shape), result.dtype) for result in types]
        aliases = {i: i for i in range(len(updated))}
        return list(launch(program.assembly(), (blocks, math.prod(members)), stacked, stacked_types, aliases))

    @for_members.def_vmap
    def _(size: int, is_mapped: Sequence[bool], *given: Array) -> tuple[list[Array], list[bool]]:
        stacked = [
            x if flag else jnp.broadcast_to(x, (size, *x.shape)) for x, flag in zip(given, is_mapped, strict=True)
        ]
        return for_members(*stacked), [True] * len(types)

    return jax.tree.unflatten(structure, for_members(*arrays))
