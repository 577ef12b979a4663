"""Compares `jrg.vmap` with a Python loop over the rows, in value and in gradient."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

import jragged as jrg

LENGTHS = (5, 0, 1, 5, 0)
OTHER_LENGTHS = (2, 2, 0, 3, 0)
WIDTH = 4
FILL = 7

# Compiling takes far longer than running here.
_OPTIONS = {"xla_llvm_disable_expensive_passes": True, "xla_cpu_parallel_codegen_split_count": 1}
if jax.__version_info__ < (0, 11):
    _OPTIONS["xla_cpu_use_fusion_emitters"] = False
quick_jit = functools.partial(jax.jit, compiler_options=_OPTIONS)


class Case(NamedTuple):
    """`f(params, *rows)`, and for each of its rows a letter.

    v is a vector, m a matrix, i a vector of small integers, o a matrix with other lengths, d a dense vector and k a
    key. Rows shorter than `least` are skipped by `fill_value`. With `vanishes`, plain JAX refuses an empty row, whose
    results are known to be empty. With `is_eager`, plain JAX cannot trace `f`. With `needs_bound`, it takes
    `max_length` under `jit`.
    """

    f: object
    kinds: str = "m"
    least: int = 0
    vanishes: bool = False
    params: object = None
    is_eager: bool = False
    needs_bound: bool = False

    def __call__(self, *args):
        with jax.numpy_rank_promotion("allow"):
            return self.f(*args)


def random(seed, *shape):
    return np.random.default_rng(seed).normal(size=shape).astype(np.float32)


PARAMS = {"w": random(1, WIDTH, WIDTH) / 2, "b": random(2, WIDTH), "s": np.float32(0.7)}


def ragged(lengths, *item, seed=0, spare=3):
    values = random(seed, sum(lengths) + spare, *item)
    values[sum(lengths) :] = np.nan
    return jrg.from_lengths(values, np.array(lengths, np.int32))


def argument(kind, seed, lengths):
    if kind in "vmo":
        return ragged(OTHER_LENGTHS if kind == "o" else lengths, *[WIDTH] * (kind != "v"), seed=seed, spare=3 + seed)
    if kind == "i":
        values = np.random.default_rng(seed).integers(0, WIDTH, sum(lengths))
        return jrg.from_lengths(np.append(values, [99, -99]), np.array(lengths, np.int32))
    return jax.random.split(jax.random.key(seed), len(lengths)) if kind == "k" else random(seed, len(lengths), WIDTH)


def is_ragged(x):
    return isinstance(x, jrg.Ragged)


def buffer(x):
    return x.flat_values if is_ragged(x) else x


def is_float(x):
    return jnp.issubdtype(x.dtype, jnp.floating)


def with_gradient(function):
    """The results of `function`, and the gradient of a sum that weighs each of their numbers differently."""

    def loss(*args):
        results, flat = function(*args)
        terms = [(jnp.cos(jnp.arange(len(a))) * a).sum() for a in flat if is_float(a)]
        return sum(terms, jnp.float32(0)), results

    return jax.grad(loss, (0, 1), has_aux=True)


def _is_skipped(case, rows):
    return min(len(row) for row, kind in zip(rows, case.kinds, strict=True) if kind not in "dk") < case.least


def _loop(case, args, is_ragged_result, params, floats):
    arrays = [floats.get(i, buffer(x)) for i, x in enumerate(args)]
    table = []
    for i in range(len(args[0])):
        rows = [
            a[slice(*np.asarray(x.offsets)[i : i + 2])] if is_ragged(x) else a[i]
            for a, x in zip(arrays, args, strict=True)
        ]
        absent = _is_skipped(case, rows) or (case.vanishes and len(rows[0]) == 0)
        table.append(None if absent else jax.tree.leaves(case(params, *rows)))
    model = next(row for row in table if row is not None)
    blank = [a[:0] if flag else jnp.full_like(a, FILL) for a, flag in zip(model, is_ragged_result, strict=True)]
    table = [blank if row is None else row for row in table]
    return table, [jnp.concatenate([a.ravel() for a in column]) for column in zip(*table, strict=True)]


def assert_close(got, want):
    np.testing.assert_allclose(np.asarray(got, np.float64), np.asarray(want, np.float64), rtol=3e-4, atol=3e-5)


def _assert_same_rows(results, table):
    for result, column in zip(results, zip(*table, strict=True), strict=True):
        assert result.dtype == column[0].dtype
        for got, want in zip(result.tolist(), column, strict=True):
            if want.size == 0:
                assert np.size(got) == 0
            else:
                assert np.shape(got) == want.shape
                assert_close(got, want)


def check(case, lengths=LENGTHS, *, eager=True, **options):
    args = [argument(kind, seed, lengths) for seed, kind in enumerate(case.kinds)]
    params = jax.device_put(PARAMS) if case.params is None else case.params
    floats = {i: buffer(x) for i, x in enumerate(args) if is_float(x)}
    options |= {"randomness": "same"}  # A loop gives every row the same numbers from a shared key.
    if case.least:
        options |= {"min_length": case.least, "fill_value": FILL}

    def mapped(params, args, **more):
        results = jrg.vmap(lambda *rows: case(params, *rows), **options | more)(*args)
        return jax.tree.leaves(results, is_leaf=is_ragged)

    def traced(params, floats, args):
        args = [
            (x.with_values(floats[i]) if is_ragged(x) else floats[i]) if i in floats else x for i, x in enumerate(args)
        ]
        results = mapped(params, args, **({"max_length": max(lengths)} if case.needs_bound else {}))
        return results, [buffer(x).ravel() for x in results]

    gradients, results = quick_jit(with_gradient(traced))(params, floats, args)
    loop = functools.partial(_loop, case, args, [*map(is_ragged, results)])
    want_gradients, table = jax.device_get(
        (with_gradient(loop) if case.is_eager else quick_jit(with_gradient(loop)))(params, floats)
    )
    _assert_same_rows(results, table)
    assert all(np.isfinite(a).all() for a in jax.tree.leaves(want_gradients)), "the case proves nothing"
    jax.tree.map(assert_close, gradients, want_gradients)
    if eager:
        _assert_same_rows(mapped(params, args), table)
