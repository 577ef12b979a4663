"""Every job stays within its budget of launches, waits and memory on a GPU. Nothing here needs one, or runs on one.

The tests that compile for an H100 need the `counts` extra, and `JAX_PLATFORMS=cpu`.
Those that only lower run everywhere.
"""

import dataclasses
import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jragged as jrg
from benchmarks.accelerator import h100, segments
from benchmarks.accelerator.budgets import BUDGETS, CELLS, cost, overruns
from benchmarks.accelerator.cases import Case, attention, case
from benchmarks.accelerator.lowered import Lowered, Product
from benchmarks.workloads import over

compiles = pytest.mark.skipif(bool(h100.why_missing()), reason=h100.why_missing())
VECTOR = np.ones(2**20, np.float32)


@pytest.fixture(autouse=True)
def _default_promotion():
    with jax.numpy_rank_promotion("allow"):
        yield


@compiles
@pytest.mark.parametrize(("job", "workload"), CELLS)
def test_budget(job, workload, caplog):
    programs = case(job, workload)
    with jrg.options(explain=job.startswith("tuned")):
        assert list(overruns(job, workload, programs, cost(programs))) == []
    assert "not the tuned" not in caplog.text


@compiles
@pytest.mark.parametrize(("job", "workload"), [cell for cell in segments.CELLS if cell[0] != "max"])
def test_budget_of_the_tuned_segment_kernels(job, workload):
    assert list(segments.overruns(job, segments.cost(job, workload))) == []


@compiles
@pytest.mark.parametrize(("backward", "gigabytes"), [(False, 1), (True, 2)])
@pytest.mark.parametrize("lengths", [[768, 256] * 24 + [424], [25_000]], ids=["49 rows", "one row"])
def test_attention_on_25_000_tokens_of_12_heads_needs_little_memory(lengths, backward, gigabytes):
    programs = attention(over("", np.array(lengths), 12, 64), backward=backward)
    assert cost(programs).counts.temporary < gigabytes * 1e9


@compiles
@pytest.mark.parametrize("op", ["causal self-attention", "causal cross-attention from the end"])
def test_the_tuned_kernels_compile_for_grouped_queries_and_stacks(op, caplog):
    def loss(values, q, k):
        q = q.with_values(values)
        attend = functools.partial(jrg.nn.attention, is_causal=True, align="end", max_length=100)
        return jax.vmap(lambda q, k: attend(q, *[k if "cross" in op else q[:, :, :2]] * 2))(q, k).values.sum()

    q, k = (jrg.stack([jrg.asarray([np.ones((3, h, 128), jnp.bfloat16)], capacity=3001)] * 2) for h in (4, 2))
    with jrg.options(kernels="tuned", explain=True):
        work = h100.count(jrg.checked(jax.grad(loss)), q.values, q, k).work
    assert "runs the tuned" in caplog.text and "not the tuned" not in caplog.text
    assert work.launches <= 50 and work.dynamic_loops == work.conditionals == 0


@pytest.mark.parametrize("job", [job for job in BUDGETS if not re.search("^tuned|block|step", job)])
def test_under_plain_jit_an_op_waits_for_its_checks_at_most_once(job):
    assert Lowered(*case(job, "wide").ours).branches() <= 1


def test_a_tpu_multiplies_rows_by_their_matrices_with_its_own_kernel():
    function, *operands = case("per-row matmul", "experts").ours
    assert Lowered(jrg.checked(function), *operands, platform="tpu").holds("ragged_dot")


def test_lowered_programs_show_their_checks_and_products():
    x = jrg.asarray([[1.0], [2.0]])
    twice = jax.jit(lambda x: x[:, 0])
    assert Lowered(lambda x, y: twice(x) + twice(y), x, x).branches() == 2
    left, right = np.ones((7, 2, 3), jnp.bfloat16), np.ones((7, 3, 5), jnp.bfloat16)
    assert Lowered(jnp.matmul, left, right).products() == [Product(("bf16",) * 3, 2 * 7 * 2 * 3 * 5)]


def _loop(values, trips):
    return lax.fori_loop(0, trips, lambda i, values: jnp.roll(values, 1), values)


@compiles
def test_the_counter_on_programs_whose_cost_is_known():
    fused = h100.count(lambda a, b: jnp.exp(a) + b, VECTOR, VECTOR)
    assert (fused.work.launches, fused.work.bytes, fused.least, fused.temporary) == (1, 12 * 2**20, 12 * 2**20, 0)
    assert h100.count(lambda a: a[:100] * 2, VECTOR).work.bytes == 800
    assert h100.count(lambda a, i: (a[1:] < a[:-1])[i], VECTOR, np.arange(5, dtype=np.int32)).work.bytes < 100
    ten, twenty = (h100.count(lambda a, n=n: _loop(a, n), VECTOR).work for n in (10, 20))
    assert twenty.launches - ten.launches >= 10 and ten.dynamic_loops == 0
    assert cost(Case((_loop, VECTOR, np.int32(7)), ())).waits == 8


def _wasteful(values, square):
    values = lax.cond(values[0] > 0, lambda a: _loop(a, 30), lambda a: _loop(a, 40), values)
    return lax.sort([values, jnp.cos(values)], num_keys=2)[1].sum(), lax.dot(square, square)


@compiles
def test_each_limit_catches_a_wasteful_program():
    programs = Case((_wasteful, VECTOR, np.ones((8, 8), np.float32)), (), flops=500)
    found = cost(programs)
    for job, phrases in {
        "sum": ["launches", "host waits", "conditionals", "least bytes"],
        "take": ["temporaries"],
        "sort": ["comparison sorts"],
        "per-row matmul": ["FLOPs"],
        "attention with no bound": ["f32"],
    }.items():
        text = " ".join(overruns(job, "short", programs, found))
        assert [phrase for phrase in phrases if phrase not in text] == []
    calling = dataclasses.replace(found.counts, work=dataclasses.replace(found.counts.work, callbacks=1))
    assert "1 callbacks, over 0" in overruns("sum", "short", programs, dataclasses.replace(found, counts=calling))
