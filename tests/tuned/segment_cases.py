"""A call of each PTX kernel, and rows that meet the edges of tiles."""

import jax.numpy as jnp
import numpy as np

from jragged._kernels.tuned.ptx.tiles import Path

DTYPES = {"float32": np.dtype(np.float32), "bfloat16": np.dtype(jnp.bfloat16), "int32": np.dtype(np.int32)}
TABLE_ROWS = 11


def sizes(item):
    """A number of rows and a capacity that fill several tiles each, and the length of a tile."""
    steps = Path(1, 1, int(np.prod(item))).steps
    return 2 * steps + 9, 4 * steps + 5, steps


def layouts(item):
    """Offsets by name. All have one shape, so that a kernel compiles once for them."""
    nrows, capacity, steps = sizes(item)
    rng = np.random.default_rng(0)
    named = {
        "no items": [],
        "short rows": rng.poisson(1.7, nrows),
        "one row fills the buffer": [capacity],
        "the last row has it all": [0] * (nrows - 1) + [capacity - 1],
        "rows end where tiles do": [steps - 1, steps, steps - 2, 0, 0, steps - 1],
        "a row starts where a tile does": [0] * steps + [2 * steps, 1],
        "rows end where threads do": [14] * 20 + [15] * 20 + [14 * 32 + 31],
        "skewed": rng.permutation([*rng.integers(0, 3, steps), *rng.integers(20, 70, 3), 2 * steps + 3]),
    }
    for name, lengths in named.items():
        ends = np.minimum(np.cumsum([0, *lengths, *[0] * (nrows - len(lengths))]), capacity)
        yield name, ends.astype(np.int32)


def numbers(seed, shape, dtype, live=None):
    """Small whole numbers, whose sums are exact in any order, and junk from slot `live` on."""
    array = np.random.default_rng(seed).integers(-4, 5, shape).astype(dtype)
    if live is not None:
        array[live:] = 77 if dtype == np.int32 else np.nan
    return array


def calls(item, dtype, offsets):
    """For each case, the kernel's name, its operands and its parameters."""
    nrows = len(offsets) - 1
    _, capacity, _ = sizes(item)
    live = np.clip(offsets[-1], 0, capacity)
    values, others = (numbers(seed, (capacity, *item), dtype, live) for seed in (0, 1))
    signs = np.where(values < 0, -1, 1).astype(dtype)
    flags = others > 2
    flags[np.clip(offsets[:-1], 0, capacity - 1)] = True
    found = {
        "sum": ("reduce", [values, offsets], {"op": "sum", "dtype": dtype}),
        "sum in float32": ("reduce", [values, offsets], {"op": "sum", "dtype": DTYPES["float32"]}),
        "mean": (
            "mean",
            [values, np.float32(9), offsets],
            {"dtype": DTYPES["float32"] if dtype == np.int32 else dtype},
        ),
        "prod": ("reduce", [signs, offsets], {"op": "prod", "dtype": dtype}),
        "max": ("reduce", [values, offsets], {"op": "max", "dtype": dtype}),
        "count": ("reduce", [flags, offsets], {"op": "count", "dtype": DTYPES["int32"]}),
        "argmax": ("argreduce", [values, offsets], {"op": "max"}),
        "argmin": ("argreduce", [values, offsets], {"op": "min"}),
        "cumsum": ("scan", [values, offsets], {"op": "sum"}),
        "cummin": ("scan", [values, offsets], {"op": "min"}),
        "cumsum from the end": ("scan_back", [values, offsets], {"op": "sum"}),
        "expand": (
            "expand",
            [numbers(2, (nrows, *item), dtype), offsets],
            {"capacity": capacity, "for_elementwise": False},
        ),
    }
    if not item:
        found["row_ids"] = ("row_ids", [offsets], {"capacity": capacity})
    if dtype == np.int32:
        return found
    heads, dim = (1, 1, *item)[-2:]
    ids = np.random.default_rng(3).integers(0, TABLE_ROWS, capacity).astype(np.int32)
    ids[live:] = 2**30
    bag = [numbers(4, (TABLE_ROWS, heads, dim), dtype), numbers(5, (capacity, heads), np.float32, live), ids, offsets]
    return found | {
        "hold": ("hold", [values, flags, offsets], {}),
        "hold_back": ("hold_back", [values, flags, offsets], {}),
        "softmax": ("softmax", [values, offsets], {"log": False}),
        "log_softmax": ("softmax", [values, offsets], {"log": True}),
        "softmax_jvp": ("softmax_jvp", [values, others, offsets], {}),
        "bag_sum": ("bag_sum", bag, {"is_weighted": True}),
        "bag_max": ("bag_max", bag, {}),
    }
