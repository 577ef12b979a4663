"""Every native kernel as a function of values and offsets, shared by the comparison and the memory-safety tests."""

import functools
from itertools import product

import jax.numpy as jnp
import numpy as np
from jax import grad, jvp, vjp

from jragged import _kernels as K

NROWS, CAPACITY = 48, 14_000


def layouts(rng, capacity=CAPACITY, nrows=NROWS):
    """Offsets that reach each path: short rows, rows of a few vectors, rows cut into pieces, and no items at all."""
    for lengths in (
        rng.poisson(4, nrows),
        rng.integers(0, min(280, capacity // nrows), nrows),
        rng.permutation([capacity * 5 // 8, capacity * 3 // 10, *rng.integers(0, 3, nrows - 2)]),
        rng.multinomial(capacity, rng.dirichlet(np.full(nrows, 0.2))),
        np.zeros(nrows, int),
    ):
        yield np.concatenate([[0], np.cumsum(lengths)]).astype(np.int32)


def _kept(offsets, k):
    return K.prefix(jnp.minimum(jnp.diff(offsets), k))


def _reversed_rows(values, offsets):
    return K.copy_ranges([values], *K.choose_rows(offsets, len(offsets) - 1 - K.iota(len(offsets) + 1)), len(values))


def _joined(values, offsets, count):
    parts = [offsets, offsets // 3, offsets // 2][:count]
    return K.join([values, values[::-1], values[1:]][:count], parts, sum(parts), 2 * len(values))


def _pairs(values, offsets):
    """Of rows that are cut short enough to fit. The first is lengthened, so that its pairs come in pieces."""
    longest = jnp.where(K.iota(len(offsets) - 1) == 0, 100, 11)
    lengths = jnp.minimum(jnp.diff(offsets, append=offsets[-1]).at[0].add(100)[:-1], longest)
    return K.pair_members(values, K.prefix(lengths), K.prefix(lengths * (lengths - 1) // 2), 4950 + 55 * len(lengths))


def _tie_jvps(values, offsets, op):
    """The later rows have ties. Rows are cut short, which keeps the definition's tree low."""
    tied = jnp.where(K.column(K.iota(len(values)) > 60, values), jnp.round(values), values)
    scan = functools.partial(K.scan_sharing_ties, offsets=_kept(offsets, 7), op=op, longest=7)
    return jvp(scan, [tied], [jnp.sign(values)])[1], vjp(scan, tied)[1](jnp.sign(values))


def _searched(values, offsets, side):
    rows = offsets // 2
    return K.search(K.sort(values.reshape(len(values), -1)[:, 0], rows), rows, values, offsets, side)


def _flipped(values, offsets):
    return K.copy_ranges([values], offsets[1:] - 1, offsets, len(values), step=-1)


def exact(values, offsets):
    """Results that do not depend on the order of operations."""
    size = len(values)
    return {
        **{op: K.reduce(values, offsets, op) for op in ("max", "min", "count")},
        **{f"arg{op}": K.argreduce(values, offsets, op) for op in ("max", "min")},
        **{f"cum{op}": K.scan(values, offsets, op) for op in ("max", "min")},
        "expand": K.expand(values[: len(offsets) - 1], offsets, size),
        "sort": K.sort(values, offsets),
        "sort down": K.sort(values, offsets, descending=True),
        "argsort": K.argsort(values, offsets),
        "argsort down": K.argsort(values, offsets, descending=True),
        "top 3": K.top(values, offsets, _kept(offsets, 3)),
        "top 9": K.top(values, offsets, _kept(offsets, 9)),
        "top 20": K.top(values, offsets, _kept(offsets, 20)),
        "rows": _reversed_rows(values, offsets),
        "flip": _flipped(values, offsets),
        "pad": K.copy_ranges([values[:7], values], offsets[:-1] + 7, offsets, size, counts=jnp.diff(offsets) // 2),
        "compress": K.compress(values, K.positions(offsets, size) % 3 == 1),
        "ranks": K.ranks(K.positions(offsets, size) % 3 == 1, offsets),
        "gather": K.gather(values, K.positions(offsets, size) * 31 - 40),
        "any": [K.any_true(K.iota(2**14) == at) for at in (offsets[-1] - 1, offsets[1] + 2**14 - 5)],
        "longest": K.longest(offsets),
        "join 2": _joined(values, offsets, 2),
        "join 3": _joined(values, offsets, 3),
        "pairs": _pairs(values, offsets),
        **{f"search {side}": _searched(values, offsets, side) for side in ("left", "right")},
        "group": K.group(K.positions(offsets, size), 100),
    }


def rounded(values, offsets):
    """Sums, products and what is made of them."""
    results = {"sum": K.reduce(values, offsets, "sum"), "cumsum": K.scan(values, offsets, "sum")}
    if not jnp.issubdtype(values.dtype, jnp.floating):
        return {**results, "prod": K.reduce(values, offsets, "prod"), "cumprod": K.scan(values, offsets, "prod")}
    wide = jnp.promote_types(values.dtype, jnp.float32)
    # Exact in bfloat16, since XLA may skip the rounding of a value that only it reads.
    near_one, peak = 1 + jnp.sign(values) / 128, K.reduce(values, offsets, "max").astype(wide)
    return {
        **results,
        "prod": K.reduce(near_one, offsets, "prod"),
        "cumprod": K.scan(near_one, offsets, "prod"),
        "softmax": K.softmax(values, offsets),
        "log_softmax": K.softmax(values, offsets, log=True),
        "softmax slope": vjp(lambda v: K.softmax(v, offsets), values)[1](values)[0],
        "square": K.centered_sum(values, peak, offsets, "square"),
        "exp": K.centered_sum(values, peak, offsets, "exp"),
        "draw": K.draw(values, offsets, np.array([7, 2**32 - 3], np.uint32)),
        "scatter": K.scatter_add(K.keep_live(values, offsets[-1]), K.positions(offsets, len(values)) - 2, 99),
        **{
            f"{op} {reverse}": K.with_row(
                near_one, 2 + jnp.sign(values[: len(offsets) - 1]), offsets, op, reverse=reverse
            )
            for op, reverse in [("add", False), ("multiply", True), *product(("subtract", "divide"), (False, True))]
        },
        **{f"ties {op}": _tie_jvps(values, offsets, op) for op in ("max", "min")},
        "pair sums": vjp(lambda v: _pairs(v, offsets), values)[1](_pairs(jnp.sign(values), offsets)),
        "add rows": vjp(lambda v: _reversed_rows(v, offsets), values)[1](values)[0],
        "add flipped": vjp(lambda v: _flipped(v, offsets), values)[1](values)[0],
    }


def products(values, offsets):
    """The kernels of neural networks, for float `values` of shape `[capacity, 2, dim]`."""
    size, _, dim = values.shape
    matrices = jnp.resize(values[:50], (NROWS, 2, dim, dim + 3))
    table, weights = values[:37], values[..., 0].astype(jnp.promote_types(values.dtype, jnp.float32))
    ids = K.positions(offsets, size) * 7 % 37

    def attend(q, k, v, before=size, after=size, q_offsets=offsets, **options):
        arrays = q, k[:, :1], v[:, :1, 1:], q_offsets, offsets
        return K.attention(*arrays, scale=0.3, before=before, after=after, **options)

    def dropped(*xs):
        words = K.random_words(jnp.array([1, 2], jnp.uint32), K.iota(size), values.shape[1:2])
        noise = jnp.stack([*words, jnp.full_like(words[0], 2**22)], axis=-1)
        return jnp.sin(attend(*xs, 70, 0, offsets // 2, from_end=True, noise=noise)).sum()

    def bag(table, weights):
        return K.bag_sum(table, weights, ids, offsets)

    return {
        "matmul": K.row_matmul(values, matrices, offsets),
        "outer": K.row_outer(values, values[..., 1:], offsets),
        "attention": attend(values, values, values),
        "window": attend(values, values, values, 70, 0),
        "attention grad": grad(lambda *xs: jnp.sin(attend(*xs)).sum(), (0, 1, 2))(values, values, values),
        "dropout grad": grad(dropped, (0, 1, 2))(values, values, values),
        "indexed": attend(values, values, values, index=jnp.minimum(K.iota(size) // 2, offsets[-1] - 1)),
        "bag": bag(table, weights),
        "bag of one head": bag(table.reshape(37, 1, -1), weights[:, :1]),
        "bag max": K.bag_max(table, weights, ids, offsets),
        "bag grad": grad(lambda *xs: (bag(*xs) * values[:NROWS]).sum(), (0, 1))(table, weights),
    }
