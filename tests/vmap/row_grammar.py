"""Random row functions `f(w, v, u)`, as source text, and the verdict on each from a Python loop over the rows.

`w` is a shared scalar, and `v` and `u` are rows. Each function is imported from a folder named `site-packages`, as an
installed model would be, and one in four gets a capacity that fuses. `python tests/vmap/row_grammar.py START STOP`
tries that range of seeds, prints each program that is not right, and counts the verdicts.
"""

import collections
import random
import runpy
import sys
import tempfile
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from row_oracle import quick_jit

import jragged as jrg

# In a template, {N} is an integer, {B} a bool, {S} a scalar, {V} a vector, {k} a small number and {op} a comparison.
# A rule's first few templates are its leaves.
LEAVES = {"N": 5, "B": 5, "S": 4, "V": 1}
RULES = {
    "N": [
        *("n", "n", "m", "v.shape[0]", "v[{k}:].size"),
        *("({N} + {k})", "({N} - {k})", "({k} * {N})", "({N} // 2)", "({N} % 3)", "({N} * {N})", "({N} - {N})"),
        *("max({N}, {k})", "min({N}, {k})", "({N} or 1)", "abs({N})", "(2 ** n)", "v[:{k}].size", "({N} + {B})"),
        "above({V}, 0.1).size",
    ],
    "B": [
        *("(n {op} {k})", "(n {op} m)", "(v.shape == u.shape)", "(n in (1, {k}))", "bool(v.size)"),
        *("({N} {op} {k})", "({N} {op} {N})", "(not {B})", "bool({N} % 2)", "({B} and {B})", "({B} or {B})"),
        *("({N} {op} 1.5)", "bool({N} & 1)", "({N} ** 5 * 2**20 {op} 2**25)"),
    ],
    "S": [
        *("v.sum()", "(w * v).sum()", "(u @ u)", "(w * {N})"),
        *("({V}).sum()", "jnp.prod({V})", "({V}).max(initial=-3.0)", "({V}).min()", "({V}).argmax()"),
        *("({S} + {S})", "({S} * {S})", "({S} if {B} else {S})", "jnp.where({B}, {S}, {k})", "({S} / max({N}, 1))"),
        *("(v.mean() if v.size else 0.0)", "(v.var() if v.size > 1 else w)", "({S} * (n + 1) ** -0.5)"),
        *("jnp.where(v.size > {k}, v[{k}], w)", "(v[v.size // 2] if v.size else w)", "v[v.size - 1]", "v[-1]"),
        *("jnp.array_equal(v > -9, u > -9)", "(n == (v > 0).sum())", "lax.cond({B}, lambda: w, lambda: 1.0 * v.sum())"),
        *("lax.scan(lambda c, x: (c * w + x, None), w, {V})[0]", "jax.nn.logsumexp({V})"),
        *("above({V}, 0.1).sum()", "(above({V}, -0.3).sum() / max(n, 1))", "above({V}, -0.3).max(initial=-3.0)"),
    ],
    "V": [
        *("v", "v", "u", "({V} * {S})", "({V} - {N})", "jnp.tanh({V})", "({V} if {B} else {V})"),
        *("{V}[{k}:]", "{V}[:{k}]", "{V}[-{k}:]", "{V}[:-{k}]", "{V}[::2]", "{V}[::-1]", "{V}[1:-1]", "{V}[:{N}]"),
        *("{V}[{N}:]", "(v[1:] - v[:-1])", "(v[2:] - 2 * v[1:-1] + v[:-2])", "jnp.diff({V})", "jnp.roll({V}, {k})"),
        *("jnp.pad({V}, ({k}, 1))", "jnp.pad({V}, (0, max({N}, 0) % 4))", "lax.pad({V}, w, [(0, 1, 1)])"),
        *("jnp.append({V}, {S})", "jnp.concatenate([{V}, {V}])", "jnp.repeat({V}, 2)", "jnp.sort({V})"),
        *("jnp.cumsum({V})", "lax.cummax({V})", "lax.scan(lambda c, x: (c * w + x, c), w, {V})[1]"),
        *("(v * jnp.arange(v.size))", "jnp.where(jnp.arange(v.size) == {N}, w, v)", "v.at[{k}].set(w)"),
        *("(v[:u.size] + u[:v.size])", "(v * u)", "(v * TABLE[:v.size])", "(v * jnp.linspace(0, 1, v.size))"),
        *("(w * TABLE[:{N}])", "(w * TABLE[{N}:])", "(w * TABLE[-{N}:])"),
        *("above({V}, 0.1)", "above({V}, -0.3)", "above(above({V}, -0.9), -0.3)", "u[:v.size][v[:u.size] > 0]"),
        *("v[v > v[:1].sum()]", "(1.0 * jnp.nonzero({V} > 0.1)[0])", "jnp.unique(jnp.round(lax.stop_gradient({V})))"),
    ],
}
TABLE = np.linspace(0.5, 2, 5, dtype=np.float32)
LENGTHS = [(3, 0, 1, 2, 5), (2, 0, 0, 2, 1), (3, 0, 1, 2, 5), (0, 1, 1, 4, 5)]


class _Expander(dict):
    def __init__(self, chooser, depth):
        self.chooser, self.depth = chooser, depth

    def __missing__(self, kind):
        if kind in ("k", "op"):
            return self.chooser.choice([1, 1, 2, 3] if kind == "k" else ["==", "==", "!=", ">", ">=", "<", "<="])
        is_leaf = self.depth <= 0 or (self.depth == 1 and self.chooser.random() < 0.4)
        template = self.chooser.choice(RULES[kind][: LEAVES[kind]] if is_leaf else RULES[kind])
        return template.format_map(_Expander(self.chooser, self.depth - 1))


def source(seed):
    chooser = random.Random(seed)
    first = _Expander(chooser, 1)["V"]
    last = _Expander(chooser, 2)[chooser.choice("SV")]
    helper = "def above(a, least):\n    return a[a > least]\n\n\n"
    return helper + f"def f(w, v, u):\n    n, m = v.shape[0], u.shape[0]\n    v = {first}\n    return 1.0 * {last}\n"


def _weighed(result, start=0):
    """A sum that weighs each number differently, so that a gradient shows where each one went."""
    return (jnp.ravel(result) * np.cos(start + np.arange(np.size(result), dtype=np.float32))).sum()


def _loop(f, w, pairs):
    """The pairs of rows that `f` can run on, and its results and gradients there."""
    found, start = [], 0
    for a, b in pairs:

        def loss(w, a, b, start=start):
            result = jnp.asarray(f(w, a, b), jnp.float32)
            return _weighed(result, start), result

        try:
            gradients, result = jax.grad(loss, (0, 1, 2), has_aux=True)(w, a, b)
        except (TypeError, ValueError, IndexError, ZeroDivisionError):
            continue
        found.append((a, b, np.asarray(result), *map(np.asarray, gradients)))
        start += result.size
    return found


def _packed(rows, capacity):
    """With NaN in the spare slots."""
    values = np.concatenate([*rows, np.full(capacity - sum(map(len, rows)), np.nan, np.float32)])
    return jrg.from_lengths(values, np.array([len(row) for row in rows], np.int32))


def _is_close(got, want):
    return np.shape(got) == np.shape(want) and np.allclose(got, want, rtol=1e-3, atol=1e-4, equal_nan=True)


def _matches(f, w, rows, capacity, options):
    a_rows, b_rows, results, w_gradients, a_gradients, b_gradients = zip(*rows, strict=True)
    a, b, mapped = _packed(a_rows, capacity), _packed(b_rows, capacity), jrg.vmap(f, (None, 0, 0), **options)
    if b.offsets.tolist() == a.offsets.tolist():
        b = a.with_values(b.values)  # The eager call then sees one length, and the jitted call two.

    def loss(w, a_values, b_values, a, b):
        result = mapped(w, a.with_values(a_values), b.with_values(b_values))
        flat = result.values if isinstance(result, jrg.Ragged) else result
        return _weighed(flat.astype(jnp.float32)), result

    eager = mapped(w, a, b)
    gradients, jitted = quick_jit(jax.grad(loss, (0, 1, 2), has_aux=True))(w, a.values, b.values, a, b)
    for found in (eager, jitted):
        if not all(_is_close(got, want) for got, want in zip(found.tolist(), results, strict=True)):
            return False
    wanted = sum(w_gradients), *(np.nan_to_num(_packed(own, capacity).values) for own in (a_gradients, b_gradients))
    return all(map(_is_close, gradients, wanted))


def verdict(seed):
    """`"right"`, `"refused"`, `"obscure"` or `"wrong"`; or `"invalid"` if the loop fails on every row."""
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "site-packages", f"program_{seed}.py")
        path.parent.mkdir()
        path.write_text(source(seed))
        names = {"jax": jax, "jnp": jnp, "lax": lax, "TABLE": jnp.asarray(TABLE)}
        return _verdict(seed, runpy.run_path(path, names, path.stem)["f"])


def _verdict(seed, f):
    numbers, w = np.random.default_rng(seed), jnp.float32(0.7)
    a, b = ([jnp.asarray(numbers.normal(size=n), jnp.float32) for n in LENGTHS[i]] for i in (0, seed % 4))
    rows = _loop(f, w, zip(a, b, strict=True))
    if not rows:
        return "invalid", ""
    try:
        is_right = _matches(f, w, rows, 4096 if seed % 8 in (1, 2) else 20, {"max_length": 5} if seed % 3 == 0 else {})
    except Exception as error:
        # A refusal while tracing names the line, and one while running names the row.
        text = str(error)
        is_clear = "jragged.vmap: " in text and (f"program_{seed}.py:" in text or " row " in text)
        return "refused" if is_clear else "obscure", f"{type(error).__name__}: {text}"
    return "right" if is_right else "wrong", ""


if __name__ == "__main__":
    counts = collections.Counter()
    for seed in range(int(sys.argv[1]), int(sys.argv[2])):
        kind, error = verdict(seed)
        counts[kind] += 1
        if kind != "right":
            print(f"{seed}: {kind}. {error}\n{source(seed)}", flush=True)
        if seed % 100 == 0:
            print(seed, dict(counts), file=sys.stderr)
            jax.clear_caches()  # Every compiled program holds memory maps, and a process may have only so many.
    print(dict(counts))
