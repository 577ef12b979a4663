"""Generates programs, and compares each fused with the same program unfused, in value and in gradient.

`python tests/fuse/fuse_grammar.py START END [DTYPE]` runs more seeds than the tests do.
"""

import collections
import contextlib
import random
import sys
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

import jragged as jrg
from jragged._fuse import machine
from jragged._vmap import mapping

# In these forms, I is an expression with a value for each item, R for each row, and B a flag for each item.
COMMON = {
    "I": [
        *("(I + I)", "(I - R)", "(I * I)", "(I * w)", "(I / (1 + abs(R)))", "xp.where(B, I, R)", "xp.tanh(I)"),
        *("xp.exp(-abs(I))", "xp.log1p(I**2)", "xp.sqrt(1 + I**2)", "xp.sin(I)", "xp.maximum(I, I)", "(I * k)"),
        *("(xp.cumsum(I, axis) / 8)", "softmax(I, axis)", "(xp.cumsum(k * B, axis) / 16)", "xp.atan(I)"),
    ],
    "R": [
        *("(I.sum(**over) / 8)", "I.max(initial=-3, **over)", "I.min(initial=3, **over)", "(R * R)", "(R + w)"),
        *("(B.sum(**over) / 8)", "jnp.cos(R)", "(1.0 * B.any(**over))", "(1 + xp.sin(I) / 99).prod(**over)"),
        *("(kept(I, B).sum(**over) / 8)", "xp.cumsum(kept(I, B) * w - R, axis).max(initial=0, **over) / 8"),
        *("xp.sin(kept(kept(I, flag) - R, kept(y > 0, flag))).min(initial=2, **over)",),
    ],
    "B": ["(y > 0.3)", "(x < y)", "(B & B)", "(B | (k % 3 == 1))", "(~B)", "flag"],
}
IN_A_ROW = {
    "I": [
        *(
            "jax.nn.relu(I)",
            "jax.nn.softplus(I)",
            "(lax.cumsum(I, reverse=True) / 8)",
            "jnp.diff(I, prepend=0.5, axis=0)",
        ),
        *("jnp.concatenate([I, R])[1:]", "jnp.pad(I, [(2, 0), *[(0, 0)] * (x.ndim - 1)], constant_values=1)[:-2]"),
        *("decayed(I, R, False)", "decayed(I, R, True)", "(I * (jnp.cumsum(jnp.ones_like(x), 0) % 5))", "I[::-1]"),
        *(
            "jnp.roll(I, 2, 0)",
            "(I * (w * jnp.arange(4.0))[k])",
            "jnp.concatenate([R, I, I])[1::2][: x.shape[0]]",
            "jnp.concatenate([R, I]).at[-1].set(w)[1:]",
        ),
    ],
    "R": [
        *("((I[1:] * I[:-1]).sum(**over) / 8)", "I[3:].max(initial=0, **over)", "(jnp.argmax(y, **over) / 8)"),
        *("(jnp.sin(I[:, None] - 2 * I).sum((0, 1))[None] / 99)", "(I * R).sum().reshape([1] * x.ndim) / 99 + R"),
        *("jnp.concatenate([R, I])[-1:]", "jnp.concatenate([R, I])[(k > 0).sum() % (x.shape[0] + 1)][None]"),
        *("(I[-4:].sum(**over) / 8)", "(kept(I, B).size / 99 + R)"),
    ],
}
IN_OPS = {
    "I": [
        "(jrg.cumsum(I, 1, reverse=True) / 8)",
        "jrg.cummax(I, 1)",
        "jrg.log_softmax(I, 1)",
        "jrg.sort(I, 1)",
        "jrg.flip(I, 1)",
    ],
    "R": [
        "I.mean(fill_value=0, **over)",
        "I.var(fill_value=1, **over)",
        "(jrg.argmin(y, **over) / 8)",
        "(R - R.mean())",
        "((I[:, 1:] * jrg.diff(I, 1) - I[:, :-1]).sum(**over) / 8)",
        "I[:, 2:9].max(initial=0, **over)",
        "(I[:, -5:].sum(**over) / 8)",
        "jrg.take(I, -2, axis=1, fill_value=1)[:, None]",
        "kept(I, B).var(fill_value=1, **over)",
        "(jrg.softmax(kept(I, flag), 1) * kept(I, flag)).sum(**over)",
    ],
}
LEAVES = {"I": ["x", "y"], "R": ["r"], "B": ["flag", "(x > 0)"]}
ITEMS = [(), (), (), (3,), (2, 2), (19,), (32,)]


def decayed(xs, start, reverse):
    def step(carry, x):
        return 0.5 * carry + jnp.tanh(x), carry * x

    last, ys = lax.scan(step, start[0], xs, reverse=reverse)
    return ys + last


def kept(xs, flags):
    """The items whose first flag is set."""
    return xs[flags[(..., *[0] * (flags.ndim - 1 - isinstance(flags, jrg.Ragged)))]]


def source(seed):
    """Odd seeds are functions of a row, and even ones are written with ops."""
    rng, extra = random.Random(seed), IN_A_ROW if seed % 2 else IN_OPS

    def grown(kind, depth):
        form = rng.choice(COMMON[kind] + extra.get(kind, []) if depth else LEAVES[kind])
        return "".join(grown(c, rng.randrange(max(depth - 2, 0), depth)) if c in "IRB" else c for c in form)

    return f"lambda w, r, x, y, k, flag: ({grown('I', 4)}, {grown('R', 4)}, {grown('B', 1)} & (x > {grown('R', 1)}))"


def program(seed):
    axis = 1 - seed % 2
    names = {"jax": jax, "jnp": jnp, "lax": lax, "jrg": jrg, "decayed": decayed, "kept": kept, "axis": axis}
    names |= {"xp": jrg if axis else jnp, "softmax": jrg.softmax if axis else jax.nn.softmax}
    f = eval(source(seed), names | {"over": {"axis": axis, "keepdims": True}})
    mapped = jrg.fuse(f) if axis else jrg.vmap(f, (None, 0, 0, 0, 0, 0))

    def loss(w, r, floats, records):
        records = records.with_values(records.values | floats)
        items, rows, flags = mapped(w, r, *(records[name] for name in ("x", "y", "k", "flag")))
        return jnp.sin(items.values).sum() + jnp.sin(rows).sum(), (items, rows, flags.sum(1))

    return jax.grad(loss, (0, 1, 2), has_aux=True)


def arguments(seed, dtype=np.float32):
    """Rows that are empty, short, and longer than a block of a sum. Spare slots hold NaN."""
    rng, item = np.random.default_rng(seed), ITEMS[seed // 2 % len(ITEMS)]
    lengths = rng.permutation([0, 0, 1, 2, 130, 64, 97, *rng.integers(0, 18, 30)])
    floats = {name: rng.normal(size=(700, *item)).astype(dtype) for name in "xy"}
    for values in floats.values():
        values[lengths.sum() :] = np.nan
    others = {
        "k": rng.integers(-2, 3, (700, *item), f"int{np.finfo(dtype).bits}"),
        "flag": rng.random((700, *item)) < 0.5,
    }
    rows = rng.normal(size=(len(lengths), 1, *item)).astype(dtype)
    return dtype(0.7), rows, floats, jrg.from_lengths(floats | others, lengths)


@contextlib.contextmanager
def fusing(is_on):
    """Fuse arrays of any size, or none."""
    with mock.patch.object(mapping, "FUSED_FROM", 0), mock.patch.object(machine, "is_installed", lambda: is_on):
        yield


def count_loops(lowered):
    return lowered.as_text().count('kernel = "fused"')


def compare(seed, dtype=np.float32):
    """The number of loops in the fused program, once it is found to agree."""
    given = arguments(seed, dtype)
    found = []
    tolerance = 1e-4 if dtype == np.float32 else 1e-11
    for is_on in (False, True):
        with fusing(is_on), jax.numpy_rank_promotion("allow"), jax.enable_x64(dtype == np.float64):
            lowered = jax.jit(program(seed)).lower(*given)
            found.append(jax.tree.leaves(jax.device_get(lowered.compile()(*given))))
    for want, got in zip(*found, strict=True):
        assert got.dtype == want.dtype and np.isfinite(want).all(), source(seed)
        np.testing.assert_allclose(
            got, want, 10 * tolerance, tolerance * (np.abs(want).max() + 0.1), err_msg=source(seed)
        )
    return count_loops(lowered)


if __name__ == "__main__":
    counts = collections.Counter()
    dtype = np.dtype(sys.argv[3]).type if sys.argv[3:] else np.float32
    for seed in range(int(sys.argv[1]), int(sys.argv[2])):
        try:
            counts["fused" if compare(seed, dtype) else "unfused"] += 1
        except Exception as error:
            counts["failed"] += 1
            print(f"{seed}: {source(seed)}\n{type(error).__name__}: {str(error)[:600]}", flush=True)
        jax.clear_caches()
    print(dict(counts))
