"""The closed set of segment kernels, on plain arrays and one batch member.

`values` is `[capacity, *item]` and `offsets` is `int32[nrows + 1]`. No kernel lets a spare slot reach a result or a
gradient. The files here say what each kernel is: its shapes and its derivatives. Each folder is a kernel set.
"""

from jragged._kernels import native as native, tuned as tuned, xla as xla
from jragged._kernels.along.arithmetic import ARITHMETIC as ARITHMETIC, with_row as with_row
from jragged._kernels.along.extremes import bind_with_exact_extremes as bind_with_exact_extremes, extreme as extreme
from jragged._kernels.along.mean import mean as mean
from jragged._kernels.along.recurrence import Recurrence as Recurrence, recurrence as recurrence
from jragged._kernels.along.segments import (
    argreduce as argreduce,
    expand as expand,
    mirrored as mirrored,
    positions as positions,
    prefix as prefix,
    reduce as reduce,
    row_ids as row_ids,
    scan as scan,
)
from jragged._kernels.along.softmax import centered_sum as centered_sum, softmax as softmax
from jragged._kernels.along.sort import argsort as argsort, search as search, sort as sort, top as top
from jragged._kernels.along.ties import scan_sharing_ties as scan_sharing_ties
from jragged._kernels.fused import Loop as Loop, fused as fused, vjp_of as vjp_of
from jragged._kernels.item_axes import by_columns as by_columns
from jragged._kernels.layers.attention import NOISE_BITS as NOISE_BITS, attention as attention
from jragged._kernels.layers.bag import bag_max as bag_max, bag_sum as bag_sum
from jragged._kernels.layers.matmul import row_matmul as row_matmul, row_outer as row_outer
from jragged._kernels.layers.pairs import Tile as Tile, reduce_pairs as reduce_pairs
from jragged._kernels.linear import linear as linear
from jragged._kernels.moving.copy import (
    compress as compress,
    copy_ranges as copy_ranges,
    diff as diff,
    pad as pad,
    roll as roll,
    shift as shift,
    zero_spares as zero_spares,
)
from jragged._kernels.moving.exchange import exchange as exchange
from jragged._kernels.moving.gather import (
    gather as gather,
    gather_columns as gather_columns,
    group as group,
    pick_in_rows as pick_in_rows,
    scatter_add as scatter_add,
)
from jragged._kernels.moving.rows import (
    any_true as any_true,
    choose_rows as choose_rows,
    interleaved as interleaved,
    join as join,
    longest as longest,
    pair_members as pair_members,
    partners as partners,
    ranks as ranks,
)
from jragged._kernels.native import flushing_subnormals as flushing_subnormals
from jragged._kernels.poison import failure_in as failure_in, poison as poison
from jragged._kernels.random.draws import (
    as_uniform as as_uniform,
    draw as draw,
    random_words as random_words,
    with_gumbel as with_gumbel,
)
from jragged._kernels.random.threefry import threefry as threefry
from jragged._kernels.slots import column as column, iota as iota, keep as keep, keep_live as keep_live, put as put
from jragged._kernels.xla.scans import (
    head_flags as head_flags,
    scan_from_heads as scan_from_heads,
    scan_rows as scan_rows,
)
