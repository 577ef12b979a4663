"""Layer 2: the closed set of segment kernels, on plain arrays and one batch member.

`values` is `[capacity, *item]` and `offsets` is `int32[nrows + 1]`. No kernel lets a spare slot reach a result or a
gradient.
"""

from jragged._kernels.arithmetic import ARITHMETIC, with_row
from jragged._kernels.attention import attention
from jragged._kernels.bag import bag_max, bag_sum
from jragged._kernels.copy import compress, copy_ranges, live_flags
from jragged._kernels.draws import as_uniform, draw, random_words, with_gumbel
from jragged._kernels.gather import gather, gather_columns, group, scatter_add
from jragged._kernels.matmul import row_matmul, row_outer
from jragged._kernels.pairs import reduce_pairs
from jragged._kernels.rows import any_true, choose_rows, interleaved, join, longest, pair_members, ranks
from jragged._kernels.segments import argreduce, expand, mirrored, positions, prefix, reduce, row_ids, scan
from jragged._kernels.softmax import centered_sum, softmax
from jragged._kernels.sort import argsort, sort, top
from jragged._kernels.threefry import threefry
from jragged._kernels.xla.segments import head_flags, scan_from_heads
from jragged._kernels.xla.slots import column, iota, keep, keep_live, rounded_up
from jragged._kernels.xla.sweep import Tile

__all__ = [
    "ARITHMETIC", "Tile", "any_true", "argreduce", "argsort", "as_uniform", "attention", "bag_max", "bag_sum",
    "centered_sum", "choose_rows", "column", "compress", "copy_ranges", "draw", "expand", "gather", "gather_columns",
    "group", "head_flags", "interleaved", "iota", "join", "keep", "keep_live", "live_flags", "longest", "mirrored",
    "pair_members", "positions", "prefix", "random_words", "ranks", "reduce", "reduce_pairs", "rounded_up", "row_ids",
    "row_matmul", "row_outer", "scan", "scan_from_heads", "scatter_add", "softmax", "sort", "threefry", "top",
    "with_gumbel", "with_row",
]  # fmt: skip
