"""The kernel set `"xla"`: every kernel's definition, in pure JAX. It runs on any platform.

The functions here have the operands and parameters of their kernels, whose docstrings say what they compute.
"""

from jragged._core.kernel_sets import DEFINITIONS, Implementation, KernelSet, register
from jragged._kernels import slots
from jragged._kernels.in_jax import in_jax
from jragged._kernels.xla import attention, bag, matmul, moves, offsets, raising, sorting, statistics, sweep, tiles

TABLE = {
    "raise": Implementation(lambda call: True, raising.lower),
    # Offsets
    "prefix": in_jax(offsets.prefix),
    "row_ids": in_jax(offsets.row_ids),
    "expand": in_jax(offsets.expand),
    "choose_rows": in_jax(offsets.choose_rows),
    "ranks": in_jax(offsets.ranks),
    "longest": in_jax(offsets.longest),
    "any": in_jax(offsets.any_true),
    # Along rows
    "reduce": in_jax(tiles.reduce),
    "argreduce": in_jax(tiles.argreduce),
    "scan": in_jax(tiles.scan),
    "with_row": in_jax(statistics.with_row),
    "centered": in_jax(statistics.centered),
    "softmax": in_jax(statistics.softmax),
    "softmax_slope": in_jax(statistics.softmax_slope),
    "draw": in_jax(statistics.draw),
    # Moving items
    "gather": in_jax(moves.gather_items),
    "scatter_add": in_jax(moves.scatter_add_items, cpu=moves.scatter_add_in_sequence),
    "ranges": in_jax(moves.ranges),
    "add_ranges": in_jax(moves.add_ranges),
    "compress": in_jax(moves.compress),
    "join": in_jax(moves.join),
    "pair_members": in_jax(moves.pair_members),
    "zero_spares": in_jax(slots.keep_live, cpu=moves.zero_spares_by_copying),
    # Ordering
    "sort": in_jax(sorting.sort),
    "argsort": in_jax(sorting.argsort),
    "top": in_jax(sorting.top),
    "group": in_jax(sorting.group),
    # Products
    "pairs": in_jax(sweep.pairs, loops=True),
    "matmul": in_jax(matmul.matmul),
    "outer": in_jax(matmul.outer),
    "bag_sum": in_jax(bag.bag_sum),
    "bag_max": in_jax(bag.bag_max),
    "bag_dots": in_jax(bag.bag_dots),
    "attention": in_jax(attention.attention),
    "attention_forward": in_jax(attention.slope),
    "attention_backward": in_jax(attention.backward),
}

register(KernelSet(DEFINITIONS, TABLE))
