"""Runs the same ops on each of the five paths, on awkward numbers, and prints where they disagree.

`python tests/dispatch/paths.py SEED DTYPE` is a process of its own, because the tests turn XLA's optimiser off. Each
path asserts that it was really taken.
"""

import logging
import sys
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np

import jragged as jrg
from jragged._dispatch import eager
from jragged._fuse import fusion

UNARY = "abs negative sign floor ceil round square sqrt exp expm1 log log1p tanh sin arctan isfinite"
BINARY = "add subtract multiply divide maximum minimum less equal arctan2"

ELEMENTWISE = {
    **{name: lambda x, y, name=name: getattr(jrg, name)(x) for name in UNARY.split()},
    **{name: getattr(jrg, name) for name in BINARY.split()},
    "clip": lambda x, y: jrg.clip(x, 0.0, 5.0),
    "clip below": lambda x, y: jrg.clip(x, -5.0, -0.0),
    "maximum of 0": lambda x, y: jrg.maximum(x, 0),
    "minimum of 0": lambda x, y: jrg.minimum(0, x),
    "times flags": lambda x, y: x * (y > 0),
    "where": lambda x, y: jrg.where(x < y, x, y),
    "to int32": lambda x, y: x.astype(np.int32),
    "to bool": lambda x, y: x.astype(bool),
}
ORDERED = {
    **{name: lambda x, y, name=name: getattr(jrg, name)(x, 1) for name in ("max", "min", "argmax", "argmin")},
    **{name: lambda x, y, name=name: getattr(jrg, name)(x, 1) for name in ("cummax", "cummin", "any", "all")},
    "diff": lambda x, y: jrg.diff(x, axis=1),
    "greatest kept": lambda x, y: x[y > 0].max(1),
}
SUMMED = {
    **{name: lambda x, y, name=name: getattr(jrg, name)(x, 1) for name in ("sum", "mean", "cumsum", "softmax")},
    "var": lambda x, y: x.var(1),
    "logsumexp": lambda x, y: jrg.logsumexp(x, 1),
}
ON_ITEMS = {
    **{name: lambda x, y, name=name: getattr(jrg, name)(x, 2) for name in ("max", "min", "argmax")},
    "max of columns": lambda x, y: x.max(1),
    "min of columns": lambda x, y: x.min(1),
    "cummax of columns": lambda x, y: jrg.cummax(x, 1),
}
NOT_FUSED = {
    "greatest of all": lambda x, y: x.max(),
    "least of all": lambda x, y: x.min(),
    "sort": lambda x, y: jrg.sort(x, 1),
    "argsort": lambda x, y: jrg.argsort(x, 1),
    "top_k": lambda x, y: jrg.top_k(x, 3)[1],
}


def awkward_rows(rng, dtype, item, *, has_extremes):
    """Rows that are short, that fill many vectors, and that threads share. Each draws on a few kinds of number only.

    So many rows hold nothing but zeros, or one NaN among ordinary numbers. With extremes, the order of a sum would
    decide whether it overflows.
    """
    lengths = rng.permutation([*rng.integers(0, 10, 700), *rng.integers(30, 140, 40), 4500, 4200])
    info = jnp.finfo(dtype)
    kinds = [[0.0, -0.0], [-0.0], [-0.0, 0.0, -1.0], [0.0, -0.0, 1.0], [np.inf, -np.inf], [np.nan], [-np.inf], [np.inf]]
    if has_extremes:
        kinds += [[info.max, info.min], [info.tiny, -info.tiny], [2.0**31, -(2.0**31), 0.5, -0.5, 2.5]]

    def row(length):
        special = rng.choice(np.array(kinds[rng.integers(len(kinds))], np.float64), (length, *item))
        is_special = rng.random(special.shape) < rng.choice([0.03, 0.5, 1, 1])
        return np.where(is_special, special, rng.normal(size=special.shape))

    def values():
        with np.errstate(all="ignore"):
            return np.concatenate([*map(row, lengths), np.full((9, *item), np.nan)]).astype(dtype)

    return jrg.from_lengths({"x": values(), "y": values()}, lengths)


def results_of(ops, records):
    """Subtracting 0 for each row changes no number, and gives the fuser a kernel to start from."""
    zeros = jnp.zeros((records.nrows, 1, *records["x"].shape[2:]), records["x"].dtype)
    x = records["x"] - jax.lax.optimization_barrier(zeros)
    return {name: op(x, records["y"]) for name, op in ops.items()}


def by_numpy(ops, records):
    outcomes = []

    def noted(*arguments, run=eager.run):
        outcomes.append(run(*arguments))
        return outcomes[-1]

    with mock.patch.object(eager, "run", noted):
        results = results_of(ops, records)
    assert len(outcomes) > len(ops) and all(outcomes), "an op was compiled"
    return results


def compiled_op_by_op(ops, records):
    with mock.patch.object(eager, "run", return_value=None) as declined:
        results = results_of(ops, records)
    assert declined.called
    return results


def _jitted(function, records, *, kernels, loops):
    lowered = jax.jit(function).lower(records)
    text = lowered.as_text()
    assert ("@jragged_" in text, "@jragged_loop" in text) == (kernels, loops)
    return lowered.compile()(records)


def natively(ops, records):
    return _jitted(lambda records: results_of(ops, records), records, kernels=True, loops=False)


def in_xla(ops, records):
    with jrg.options(kernels="xla", checks=False):
        return _jitted(lambda records: results_of(ops, records), records, kernels=False, loops=False)


def fused(ops, records):
    logger = logging.getLogger("jragged")
    whatever_the_gain = mock.patch.object(fusion.Fusion, "_require_gain")
    with whatever_the_gain, mock.patch.object(logger, "warning") as log, jrg.options(explain=True):
        results = _jitted(jrg.fuse(lambda records: results_of(ops, records)), records, kernels=True, loops=True)
    said = [call.args[0] % call.args[1:] for call in log.call_args_list]
    assert not [line for line in said if "is not fused" in line], said
    return results


def _live(result):
    return np.asarray(jrg.flatten(result, axis=None) if isinstance(result, jrg.Ragged) else result).ravel()


def differences(found, expected):
    """Where two results differ by more than their last digits. The sign of a zero counts, and that of a NaN not."""
    if not jnp.issubdtype(expected.dtype, jnp.floating):
        return found != expected
    tolerance = 300 * float(jnp.finfo(expected.dtype).eps)
    is_close = np.isclose(found, expected, tolerance, tolerance, equal_nan=True)
    return ~is_close | ((found == 0) & (expected == 0) & (np.signbit(found) != np.signbit(expected)))


def disagreements(seed, dtype):
    rng = np.random.default_rng(seed)
    scalars = awkward_rows(rng, dtype, (), has_extremes=True)
    paths = by_numpy, compiled_op_by_op, natively, fused
    for ops, records, others in (
        (ELEMENTWISE, scalars, paths),
        (ORDERED, scalars, paths),
        (SUMMED, awkward_rows(rng, dtype, (), has_extremes=False), paths),
        (ON_ITEMS, awkward_rows(rng, dtype, (5,), has_extremes=True), paths),
        (NOT_FUSED, scalars, paths[:-1]),
    ):
        reference = in_xla(ops, records)
        for path in others:
            for name, result in path(ops, records).items():
                found = _live(result)
                expected = _live(reference[name])
                assert (found.dtype, found.shape) == (expected.dtype, expected.shape), name
                if (wrong := np.flatnonzero(differences(found, expected))).size:
                    first = wrong[:3]
                    yield f"{name} {path.__name__}: {wrong.size} such as {found[first]} for XLA's {expected[first]}"


if __name__ == "__main__":
    jax.config.update("jax_enable_x64", sys.argv[2] == "float64")
    for line in disagreements(int(sys.argv[1]), np.dtype(sys.argv[2])):
        print(line, flush=True)
