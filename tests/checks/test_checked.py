"""`jrg.checked` returns a function's first failed check, under every transformation."""

import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from faults import IN_DATA, arguments
from jax import lax
from platforms import as_on

import jragged as jrg

pytestmark = pytest.mark.newest_jax

GOOD, BAD = [[1.0], [2.0, 3.0], [4.0, 5.0]], [[1.0, 2.0, 3.0], [], [4.0, 5.0]]
NO_FIRST = "index 0 is out of range for a row of length 0"


def firsts(w, x):
    return (w * x)[:, 0].sum()


# Each gives 7 times `w` for the good rows.
AROUND = {
    "nothing": firsts,
    "jit": jax.jit(firsts),
    "grad": lambda w, x: w * jax.grad(lambda v: v * firsts(1.0, x))(w),
    "vmap": lambda w, x: jax.vmap(firsts, (None, 0))(w, jrg.stack([jrg.asarray(GOOD), x]))[1],
    "scan": lambda w, x: lax.scan(lambda total, v: (total + firsts(v * w, x), v), 0.0, jnp.full(4, 0.25))[0],
    "map": lambda w, x: lax.map(functools.partial(firsts, w), jrg.stack([x, jrg.asarray(GOOD)]))[0],
    "cond": lambda w, x: lax.cond(w > 0, firsts, lambda w, x: w * x[:, 9].sum(), w, x),
    "remat": jax.checkpoint(firsts),
    "grad of remat": lambda w, x: w * jax.grad(jax.checkpoint(lambda v: jnp.sin(v) * firsts(1.0, x)))(0.0),
    "platform": lambda w, x: lax.platform_dependent(w, x, cpu=firsts, default=lambda w, x: w * x[:, 9].sum()),
    "jrg.vmap": lambda w, x: jrg.vmap(lambda row: w * row[0])(x).sum(),
}
NO_REVERSE_MODE = {
    "while": lambda w, x: lax.while_loop(lambda t: t < 7 * w, lambda t: t + firsts(w, x) / 2, 0.0),
    "while's test": lambda w, x: lax.while_loop(lambda t: t < firsts(w, x), lambda t: t + 1, 0.0),
    "mapped while": lambda w, x: jax.vmap(
        lambda n: lax.fori_loop(0, n, lambda _, t: t + firsts(w, x) / 2, 0.0),
    )(jnp.array([2, 0]) + (w < 0)).sum(),
}


@pytest.mark.parametrize("name", IN_DATA)
def test_the_error_is_that_of_the_eager_call(name):
    kind, _, function = IN_DATA[name][:3]
    with pytest.raises(kind) as eager:
        function(*arguments(IN_DATA[name]))
    error, _ = jax.jit(jrg.checked(function))(*arguments(IN_DATA[name]))
    assert error.get() == str(eager.value)
    with pytest.raises(kind, match=re.escape(error.get())):
        error.throw()


@pytest.mark.parametrize("name", [*AROUND, *NO_REVERSE_MODE])
def test_around_transformations(name):
    function = jax.jit(jrg.checked((AROUND | NO_REVERSE_MODE)[name]))
    error, result = function(2.0, jrg.asarray(GOOD))
    assert (error.get(), error.throw(), float(result)) == (None, None, 14)
    assert re.search(f"{NO_FIRST}|position 0 of row 1", function(2.0, jrg.asarray(BAD))[0].get())


@pytest.mark.parametrize("name", AROUND)
def test_around_and_inside_grad(name):
    around = jax.jit(jrg.checked(jax.value_and_grad(AROUND[name])))
    inside = jax.jit(jax.grad(lambda *xs: jrg.checked(AROUND[name])(*xs)[::-1], has_aux=True))
    for rows in (GOOD, BAD):
        (outer, (_, slope)), (same, inner) = around(2.0, jrg.asarray(rows)), inside(2.0, jrg.asarray(rows))
        assert (outer.get() is None, inner.get() is None) == (rows is GOOD,) * 2
        assert rows is BAD or (slope, same) == (7, 7)


@pytest.mark.parametrize("kind", [jax.custom_jvp, jax.custom_vjp])
def test_a_users_derivative_is_kept(kind):
    function = kind(lambda w, x: 2 * firsts(w, x))
    if kind is jax.custom_jvp:
        function.defjvp(lambda xs, ts: (function(*xs), 5 * ts[0]))
    else:
        function.defvjp(lambda *xs: (function(*xs), None), lambda _, g: (5 * g, None))
    slope = jax.jit(jax.grad(lambda *xs: jrg.checked(function)(*xs)[::-1], has_aux=True))
    found, error = slope(1.0, jrg.asarray(GOOD))
    assert (found, error.get()) == (5, None)
    assert NO_FIRST in slope(1.0, jrg.asarray(BAD))[1].get()


def test_the_program_holds_no_conditional_or_callback():
    def everything(w, x):
        return [jax.grad(function)(w, x) for name, function in AROUND.items() if name not in ("cond", "platform")]

    traced = jax.jit(jrg.checked(everything)).trace(2.0, jrg.asarray(GOOD))
    for platform in ("cpu", "cuda", "tpu"):
        text = traced.lower(lowering_platforms=(platform,)).as_text()
        assert not re.search(r"stablehlo\.(case|if|send)|callback|jragged_raise", text)


def test_the_first_failure_is_the_one_reported(kernels):
    def three_faults(x):
        return x[:, 0], x.with_capacity(2), x[:, 7]

    assert NO_FIRST in jrg.checked(three_faults)(jrg.asarray(BAD))[0].get()

    def grow(x):
        return lax.scan(lambda x, _: (jrg.append(x, 1), None), x, length=50)[0]

    error, _ = jax.jit(jrg.checked(grow))(jrg.asarray([[], []], dtype=int, capacity=78))
    assert "the rows would hold 80 items, but capacity is 78" in error.get()


def test_a_branch_or_loop_that_does_not_run_reports_nothing():
    def skipped(x):
        looped = lax.fori_loop(0, x.lengths.min(), lambda _, total: total + x[:, 0], jnp.zeros(3))
        return looped + lax.cond(x.lengths.min() > 0, lambda: x[:, 0], lambda: jnp.ones(3))

    error, result = jax.jit(jrg.checked(skipped))(jrg.asarray(BAD))
    assert (error.get(), result.tolist()) == (None, [1, 1, 1])


def test_inside_vmap_scan_and_another_checked():
    stack, one = jrg.stack([jrg.asarray(GOOD), jrg.asarray(BAD)]), jrg.checked(functools.partial(firsts, 1.0))
    assert NO_FIRST in jax.vmap(one)(stack)[0].get()
    assert NO_FIRST in lax.map(one, stack)[0].get()
    outer, (inner, _) = jrg.checked(one)(jrg.asarray(BAD))
    assert outer.get() is None
    assert NO_FIRST in inner.get()


@pytest.mark.parametrize("mode", ["auto", "explicit", "shard_map", "inside shard_map"])
def test_on_several_devices(mode, kernels, cpus):
    kind = jax.sharding.AxisType.Auto if mode == "auto" else jax.sharding.AxisType.Explicit
    mesh = jax.make_mesh((2,), ("data",), (kind,), devices=cpus[:2])
    each_device = functools.partial(jax.shard_map, mesh=mesh, in_specs=jax.P("data"))

    def total(x):
        return x[:, :, 0].sum()

    if mode == "shard_map":
        function = jrg.checked(each_device(lambda x: lax.psum(total(x), "data"), out_specs=jax.P()))
    elif mode == "inside shard_map":

        @each_device(out_specs=(jax.P("data"), jax.P()))
        def function(x):
            error, own = jrg.checked(total)(x)
            return error, lax.psum(own, "data")
    else:
        function = jrg.checked(total)
    for rows in (GOOD, BAD):
        stack = jrg.stack([jrg.asarray(GOOD), jrg.asarray(rows)]).to_device(jax.NamedSharding(mesh, jax.P("data")))
        error, result = jax.jit(function)(stack)
        assert (error.get(), result) == (None, 14) if rows is GOOD else NO_FIRST in error.get()


def test_damaged_and_poisoned_offsets_are_reported(kernels):
    error, _ = jax.jit(jrg.checked(lambda x: jax.tree.map(lambda a: a * 2, x).sum(1)))(jrg.asarray(GOOD))
    assert "the offsets are damaged" in error.get()
    with as_on("tpu"):
        poisoned = jax.jit(lambda x: x.with_capacity(4))(jrg.asarray(GOOD))
    assert "hold 5 items, but capacity is 4" in jax.jit(jrg.checked(lambda x: x.sum(1)))(poisoned)[0].get()


def test_arguments_and_results_that_are_not_arrays_pass_through():
    def function(x, axis, *, name):
        return {"name": name.upper(), "axis": axis, "sums": x.sum(axis)}

    error, result = jrg.checked(function)(jrg.asarray(GOOD), 1, name="a")
    assert (repr(error), result["name"], result["axis"]) == ("CheckResult(None)", "A", 1)
    assert result["sums"].tolist() == [1, 5, 9]


def test_an_exported_function_keeps_its_messages():
    with jrg.options(kernels="xla"):
        exported = jax.export.export(jax.jit(jrg.checked(firsts)))(1.0, jrg.asarray(GOOD))
    error, _ = jax.export.deserialize(exported.serialize()).call(1.0, jrg.asarray(BAD))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("jragged._checks.failures.MESSAGES", {})
        assert NO_FIRST in error.get()


def test_inside_equinox():
    eqx = pytest.importorskip("equinox", exc_type=ImportError)
    model = eqx.nn.MLP(1, 1, 2, 1, key=jax.random.key(0))
    step = eqx.filter_jit(jrg.checked(eqx.filter_value_and_grad(lambda model, x: model(firsts(1.0, x)[None])[0])))
    error, (loss, _) = step(model, jrg.asarray(GOOD))
    assert (error.get(), loss) == (None, pytest.approx(float(model(jnp.array([7.0]))[0])))
    assert NO_FIRST in step(model, jrg.asarray(BAD))[0].get()


def test_inside_nnx_with_state_that_changes():
    nnx, optax = (pytest.importorskip(name, exc_type=ImportError) for name in ("flax.nnx", "optax"))
    model = nnx.Linear(1, 1, rngs=nnx.Rngs(0))
    optimizer, before = nnx.Optimizer(model, optax.sgd(1.0), wrt=nnx.Param), model.kernel[0, 0]

    @nnx.jit
    @jrg.checked
    def step(model, optimizer, x):
        optimizer.update(model, nnx.grad(lambda model: model(firsts(1.0, x)[None])[0])(model))

    assert step(model, optimizer, jrg.asarray(GOOD))[0].get() is None
    assert (model.kernel[0, 0], optimizer.step[...]) == (pytest.approx(float(before) - 7), 1)
    assert NO_FIRST in step(model, optimizer, jrg.asarray(BAD))[0].get()


def test_wrong_uses_show_the_fix():
    with pytest.raises(TypeError, match=r"Write checked\(f\)\(\*args\)"):
        jrg.checked(np.ones(2))
    with pytest.raises(TypeError, match="Return it from the jitted function"):
        jax.jit(lambda x: jrg.checked(firsts)(1.0, x)[0].throw())(jrg.asarray(GOOD))


def test_a_step_can_skip_its_update_and_learn_the_capacity():
    @jax.jit
    def step(w, x):
        error, total = jrg.checked(lambda: x.with_capacity(4).sum())()
        return error, jnp.where(error.failed, w, w + total)

    error, w = step(1.0, jrg.asarray(GOOD))
    assert (bool(error.failed), error.needed_capacity, float(w)) == (True, 5, 1)
    error, w = step(1.0, jrg.asarray([[1.0], [2.0], []], capacity=5))
    assert (bool(error.failed), error.needed_capacity, float(w)) == (False, None, 4)
    assert jrg.checked(firsts)(1.0, jrg.asarray(BAD))[0].needed_capacity is None
    nested = jrg.asarray([[[1, 2], [3]]])
    assert jrg.checked(lambda x: x.with_capacity((None, 2)))(nested)[0].needed_capacity == 3


def test_the_needed_capacity_is_enough_for_every_member():
    stack = jrg.stack([jrg.asarray([[1] * n], capacity=9) for n in (2, 5, 8, 6)])
    shrink = jrg.checked(lambda x: x.with_capacity(4))
    for error in (shrink(stack)[0], jax.vmap(shrink)(stack)[0]):
        assert (error.failed.shape, error.needed_capacity) == ((), 8)
        assert "Pass capacity=8 or more" in error.get()
