"""The PTX kernels in the emulator, against their definitions. Nothing here runs on a GPU."""

import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from emulator import COMPILER, emulating
from segment_cases import DTYPES, calls, layouts, sizes

import jragged as jrg
from jragged._core import kernel_sets
from jragged._kernels.tuned.ptx import kernels

pytestmark = pytest.mark.skipif(COMPILER is None, reason="the emulator needs g++")
FLOAT = DTYPES["float32"]
BARRIER = "\ncall void @llvm.nvvm.barrier0()"


@pytest.fixture
def emulator():
    with emulating() as found, jax.numpy_rank_promotion("allow"), jrg.options(kernels="xla"):
        yield found


def first_calls(item, dtype=FLOAT):
    return calls(item, dtype, next(layouts(item))[1])


def compiled(name, item, dtype=FLOAT):
    """The kernel and its definition, as functions that return a list of arrays."""
    kernel, _, params = first_calls(item, dtype)[name]
    forms = kernels.BY_NAME[kernel], kernel_sets.definition(kernel)
    return [jax.jit(lambda *xs, form=form: jax.tree.leaves(form(*xs, **params))) for form in forms]


def assert_agree(name, found, expected, message=""):
    for ours, wanted in zip(found, expected, strict=True):
        assert (ours.shape, ours.dtype) == (wanted.shape, wanted.dtype)
        tolerance = max(2e-5, 1.1 * float(jnp.finfo(ours.dtype).eps)) if name.endswith(("softmax", "mean")) else 0
        ours, wanted = (np.asarray(array, np.float64) for array in (ours, wanted))
        np.testing.assert_allclose(ours, wanted, tolerance, tolerance * (name == "log_softmax"), err_msg=message)


def case(name, item, dtype, *, is_quick=False):
    return pytest.param(
        name, item, DTYPES[dtype], marks=[] if is_quick else pytest.mark.thorough, id=f"{name}-{item}-{dtype}"
    )


QUICK = {("sum", ()), ("softmax", (3, 7))}
CASES = [
    *(
        case(name, item, "float32", is_quick=(name, item) in QUICK)
        for item in [(), (3, 7)]
        for name in first_calls(item)
    ),
    *(case(name, (3,), "bfloat16") for name in first_calls((3,))),
    *(case(name, (8,), "int32") for name in first_calls((8,), DTYPES["int32"])),
]


@pytest.mark.parametrize(("name", "item", "dtype"), CASES)
def test_each_kernel_is_its_definition_and_survives_garbage(emulator, name, item, dtype):
    kernel, definition = compiled(name, item, dtype)
    for emulator.seed, (layout, offsets) in enumerate(layouts(item)):
        operands = calls(item, dtype, offsets)[name][1]
        assert_agree(name, kernel(*operands), definition(*operands), layout)
        assert not emulator.faults, layout
    # Garbage gives no meaningful result, so threads may race. They must stay in bounds and meet at every barrier.
    emulator.checks_races = False
    nrows, capacity, _ = sizes(item)
    rng = np.random.default_rng(0)
    for garbage in [
        rng.integers(-(2**31), 2**31, nrows + 1),
        np.append(rng.integers(-9, capacity + 9, nrows), capacity),
        np.append(np.linspace(capacity, 0, nrows), capacity),
        np.full(nrows + 1, 2**31 - 1),
    ]:
        jax.block_until_ready(kernel(*calls(item, dtype, garbage.astype(np.int32))[name][1]))


@pytest.mark.thorough
@pytest.mark.parametrize("name", ["sum", "max", "argmin", "cumsum", "cummin", "softmax", "log_softmax"])
def test_nans_infinities_and_zeros_stay_in_their_rows(emulator, name):
    item = (16,)
    kernel, definition = compiled(name, item)
    for _, offsets in layouts(item):
        values, _ = calls(item, FLOAT, offsets)[name][1]
        rng = np.random.default_rng(0)
        for column, special in enumerate([np.nan, np.inf, -np.inf, -0.0]):
            values[rng.random(len(values)) < 0.02, column] = special
            values[rng.random(len(values)) < 0.98, 4 + column] = special
        expected = definition(values, offsets)
        if name == "max":
            # XLA's own reduction on a CPU may drop a NaN.
            expected = [np.stack([row.max(0, initial=-np.inf) for row in np.split(values, offsets[1:])[:-1]])]
        assert_agree(name, kernel(values, offsets), expected)


@pytest.mark.thorough
@pytest.mark.parametrize("name", ["sum", "cumsum", "softmax"])
def test_every_schedule_gives_the_same_bits(emulator, name):
    kernel, _ = compiled(name, ())
    values = np.random.default_rng(0).standard_normal(sizes(())[1], np.float32)
    results = set()
    for emulator.seed in range(5):
        results.add(np.asarray(kernel(values, dict(layouts(()))["skewed"])[0]).tobytes())
    assert len(results) == 1


@pytest.mark.thorough
@pytest.mark.parametrize(("name", "barriers"), [("sum", 5), ("cumsum", 8), ("softmax", 8), ("expand", 3)])
def test_every_barrier_is_needed(emulator, name, barriers):
    kernel, _ = compiled(name, ())
    operands = calls((), FLOAT, dict(layouts(()))["skewed"])[name][1]
    jax.block_until_ready(kernel(*operands))
    assert not emulator.faults
    places = [
        (program, found) for program in set(emulator.programs) for found in re.finditer(re.escape(BARRIER), program)
    ]
    assert len(places) == barriers

    def without(program, found, assembly):
        return assembly[: found.start()] + assembly[found.end() :] if assembly == program else assembly

    for place in places:
        emulator.edit = functools.partial(without, *place)
        jax.block_until_ready(kernel(*operands))
        assert emulator.faults[0] in ("a race", "an access out of bounds")
        emulator.faults.clear()


@pytest.mark.thorough
def test_the_emulator_catches_a_missing_bound(emulator):
    kernel, _ = compiled("bag_sum", ())
    table, weights, ids, offsets = calls((), FLOAT, dict(layouts(()))["skewed"])["bag_sum"][1]
    emulator.edit = lambda assembly: re.sub(rf"(smin.i32\(i32 %\w+, i32) {len(table) - 1}\)", r"\1 99)", assembly)
    jax.block_until_ready(kernel(table, weights, ids + len(table), offsets))
    assert emulator.faults[0] == "an access out of bounds"
    emulator.faults.clear()


@pytest.mark.thorough
def test_a_row_of_many_tiles_and_a_search_of_four_levels(emulator):
    offsets = np.cumsum([0, 5, 30_000, *[0, 1] * 17_000, 9000]).astype(np.int32)
    values = np.random.default_rng(0).random((offsets[-1], 9), np.float32)
    rows = np.split(values.astype(float), offsets[1:-1])
    [sums] = kernels.reduce(values, offsets, op="sum", dtype=FLOAT)
    np.testing.assert_allclose(sums, [row.sum(0) for row in rows], 1e-6)
    np.testing.assert_allclose(
        kernels.scan(values, offsets, op="sum"), np.vstack([row.cumsum(0) for row in rows]), 1e-6
    )


@pytest.mark.thorough
def test_a_buffer_with_no_rows_is_all_spare(emulator):
    offsets = np.zeros(1, np.int32)
    assert kernels.softmax(np.full(3, np.nan, FLOAT), offsets, log=False).tolist() == [0, 0, 0]
    assert kernels.row_ids(offsets, capacity=3).tolist() == [0, 0, 0]
