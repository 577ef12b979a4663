"""The kernel set `"xla"`: every kernel's definition, in pure JAX. It runs on any platform.

The functions here have the operands and parameters of their kernels, whose docstrings say what they compute.
"""

import functools
from typing import Any

import jax
from jax import Array

from jragged._core import dtypes
from jragged._core.kernel_sets import DEFINITIONS, Implementation, KernelSet, register
from jragged._kernels import slots
from jragged._kernels.along import mean
from jragged._kernels.fused import jvp_definition
from jragged._kernels.in_jax import in_jax
from jragged._kernels.kernel import Rule
from jragged._kernels.xla import (
    exchange,
    failing,
    folds,
    matmul,
    moves,
    offsets,
    reductions,
    scans,
    sequential,
    sorting,
    statistics,
    sweep,
)
from jragged._kernels.xla.attention import in_tiles, in_whole_rows


def _by_folding(function: Rule) -> Implementation:
    return in_jax(functools.partial(function, folds.fold), cpu=functools.partial(function, sequential.fold))


def _with_products(
    function: Rule, *, cpu: Rule | None = None, gpu: Rule | None = None, tpu: Rule | None = None
) -> Implementation:
    """A CPU has no products of 16-bit floats, so there the operands are widened, and the results rounded."""

    def widened(*operands: Array, **params: Any) -> Any:
        wide = [x.astype(dtypes.accumulator(x.dtype)) if dtypes.is_inexact(x.dtype) else x for x in operands]
        results = (cpu or function)(*wide, **params)
        if all(x.dtype == y.dtype for x, y in zip(operands, wide, strict=True)):
            return results
        wanted = jax.eval_shape(functools.partial(function, **params), *operands)
        return jax.tree.map(lambda result, like: result.astype(like.dtype), results, wanted)

    return in_jax(function, cpu=widened, gpu=gpu or function, tpu=tpu or function)


TABLE = {
    # Checks
    **failing.TABLE,
    # Offsets
    "prefix": in_jax(offsets.prefix, gpu=offsets.prefix_by_saturating),
    "row_ids": in_jax(offsets.row_ids),
    "expand": in_jax(offsets.expand),
    "choose_rows": in_jax(offsets.choose_rows),
    "ranks": in_jax(offsets.ranks),
    "longest": in_jax(offsets.longest),
    "any": in_jax(offsets.any_true, gpu=offsets.any_true_by_position),
    # Along rows
    "reduce": _by_folding(reductions.reduce),
    "mean": in_jax(mean.from_sum),
    "argreduce": _by_folding(reductions.argreduce),
    "scan": in_jax(scans.scan, cpu=functools.partial(scans.scan, on_cpu=True)),
    "scan_back": in_jax(scans.scan_back),
    "hold": in_jax(moves.hold),
    "hold_back": in_jax(moves.hold_back),
    "overlay_sum": in_jax(reductions.overlay_sum),
    "rolling_std": in_jax(lambda *operands, define, **params: define(*operands, **params)),
    "tie_jvp": in_jax(scans.tie_jvp),
    "recurrence": in_jax(lambda *operands, scan: scan.define(*operands)),
    "linear": in_jax(lambda *operands, function: function.forward(*operands)),
    "fused": in_jax(lambda *operands, fusion: fusion.define(*operands)),
    "jvp": in_jax(jvp_definition),
    "with_row": in_jax(statistics.with_row),
    "centered": in_jax(statistics.centered),
    "softmax": in_jax(statistics.softmax, gpu=statistics.softmax_in_one_fold),
    "softmax_jvp": in_jax(statistics.softmax_jvp),
    "draw": in_jax(statistics.draw),
    # Moving items
    "gather": in_jax(moves.gather_items),
    "scatter_add": in_jax(moves.scatter_add_items, cpu=moves.scatter_add_in_sequence),
    "ranges": in_jax(moves.ranges),
    "add_ranges": in_jax(moves.add_ranges),
    "compress": in_jax(moves.compress),
    "join": in_jax(moves.join, gpu=moves.join_in_one_pass),
    "exchange": in_jax(exchange.exchange),
    "shift": in_jax(moves.shift),
    "roll": in_jax(moves.roll),
    "pick": in_jax(moves.pick),
    "place": in_jax(moves.place),
    "diff": in_jax(moves.diff),
    "pad": in_jax(moves.pad),
    "pair_members": in_jax(moves.pair_members, gpu=moves.pair_members_by_formula),
    "pair_sums": in_jax(moves.pair_sums),
    "partners": in_jax(moves.partners),
    "partner_sums": in_jax(moves.partner_sums),
    "zero_spares": in_jax(slots.keep_live, cpu=moves.zero_spares_by_copying),
    # Ordering
    "sort": in_jax(sorting.sort, gpu=sorting.sort_by_radix),
    "sort_at": in_jax(sorting.sort_at),
    "argsort": in_jax(sorting.argsort, gpu=sorting.argsort_by_radix),
    "top": in_jax(sorting.top),
    "search": in_jax(sorting.search, gpu=functools.partial(sorting.search, unroll=True)),
    "group": in_jax(sorting.group),
    # Products
    "pairs": in_jax(sweep.pairs, cpu=sweep.pairs_on_cpu, loops=True),
    "matmul": _with_products(
        matmul.matmul, cpu=matmul.matmul_on_cpu, gpu=matmul.matmul_on_gpu, tpu=matmul.matmul_on_tpu
    ),
    "outer": _with_products(matmul.outer, gpu=matmul.outer_on_gpu),
    "bag_sum": _by_folding(lambda *operands, is_weighted: reductions.bag_sum(*operands)),
    "bag_max": _by_folding(reductions.bag_max),
    "bag_dots": in_jax(matmul.bag_dots, cpu=functools.partial(matmul.bag_dots, run=1024)),
    "attention": _with_products(in_tiles.attention, gpu=in_whole_rows.attention, tpu=in_whole_rows.attention),
    "attention_forward": _with_products(in_tiles.jvp, gpu=in_whole_rows.jvp, tpu=in_whole_rows.jvp),
    "attention_backward": _with_products(in_tiles.backward, gpu=in_whole_rows.backward, tpu=in_whole_rows.backward),
}

register(KernelSet(DEFINITIONS, TABLE))
