"""One test for each thing that `jragged._core.jax_internals` assumes. A failure here means that JAX has changed."""

import sys
import traceback

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.extend.core import (
    InconclusiveDimensionOperation,
    Primitive,
    find_top_trace,
    set_current_trace,
    subjaxprs,
)
from jax.interpreters import mlir

import jragged as jrg
from jragged._core import jax_internals as internals
from jragged._core.jax_internals import dimensions, tracing

pytestmark = pytest.mark.both_jax

ROW = jax.ShapeDtypeStruct((3,), jnp.float32)


def equations(jaxpr):
    yield from jaxpr.eqns
    for inner in subjaxprs(jaxpr):
        yield from equations(inner)


def find(function, *names):
    return [e for e in equations(jax.make_jaxpr(function)(ROW).jaxpr) if e.primitive.name in names]


def with_rule(define):
    function = jax.custom_jvp(jnp.positive)
    define(function)
    return function


def with_backward_rule(x):
    function = jax.custom_vjp(jnp.positive)
    function.defvjp(lambda x: (x, None), lambda _, g: (g,))
    return function(x)


# Symbolic dimensions.


def test_dimensions_print_as_python():
    n, m = jax.export.symbolic_shape("n, m")
    assert dimensions.expression_of(n) == "n"
    assert dimensions.expression_of(2 * n**2 - 1) == ("Sub", ("Mult", 2, ("Pow", "n", 2)), 1)
    assert dimensions.expression_of(3 - n) == ("Add", ("USub", "n"), 3)
    assert dimensions.expression_of(n // 2) == ("floordiv", "n", 2)
    assert dimensions.expression_of(n % m) == ("mod", "n", "m")
    assert dimensions.expression_of(jax.core.min_dim(n, 3)) == ("min", "n", 3)
    assert dimensions.expression_of(jax.core.max_dim(n, m)) == ("max", "n", "m")


def test_dimensions_have_bounds():
    [n] = jax.export.symbolic_shape("n", constraints=["n <= 5"])
    assert dimensions.bounds(2 * n - 1) == (1, 9)


def test_operations_can_be_left_unsimplified():
    [n] = jax.export.symbolic_shape("n")
    assert dimensions.expression_of(dimensions.at_most_one(n)) == ("min", "n", 1)
    assert dimensions.bounds(n - dimensions.at_most_one(n))[0] == 0
    assert dimensions.expression_of(dimensions.power(2, n) + 1) == ("Add", ("power", 2, "n"), 1)


def test_errors_about_dimensions_are_told_by_their_text():
    [n], [other] = (jax.export.symbolic_shape("n") for _ in range(2))
    with pytest.raises(InconclusiveDimensionOperation) as uneven:
        jax.eval_shape(lambda r: r.reshape(-1, 2), jax.ShapeDtypeStruct((n,), jnp.float32))
    with pytest.raises(ValueError, match="scope") as mixed:
        n + other
    assert [dimensions.is_uneven_reshape(caught.value) for caught in (uneven, mixed)] == [True, False]
    assert [dimensions.mixes_scopes(caught.value) for caught in (uneven, mixed)] == [False, True]


def test_the_sizes_that_scan_and_stack_refuse_are_read_and_a_common_factor_is_found():
    n, m = jax.export.symbolic_shape("n, m")
    types = [jax.ShapeDtypeStruct((size,), jnp.float32) for size in (n, n, jax.core.min_dim(m, 3))]
    with pytest.raises(ValueError, match="scan") as caught:
        jax.eval_shape(lambda *xs: jax.lax.scan(lambda c, _: (c, c), 0, xs), *types)
    assert dimensions.unequal_sizes(caught.value) == ["n", dimensions.expression_of(types[2].shape[0])]
    with pytest.raises((ValueError, TypeError), match="shape") as caught:
        jax.eval_shape(lambda *xs: jnp.stack(xs), *(jax.ShapeDtypeStruct((2, size), jnp.float32) for size in (n, m)))
    assert dimensions.unequal_sizes(caught.value) == ["n", "m"]
    assert dimensions.common_factor(6 * n + 9 * m, 48) == 3


class Watched(dimensions.Dimension):
    """Notes, for each comparison with another dimension, whether the code that asks needs the truth."""

    __slots__ = ()
    __hash__ = dimensions.Dimension.__hash__
    askers = []  # noqa: RUF012

    def __eq__(self, other):
        if isinstance(other, dimensions.Dimension):
            self.askers.append(not tracing.takes_general_path(sys._getframe(1)))
        return super().__eq__(other)


def watched_rows():
    dimensions.admit_dimension_type(Watched)
    Watched.askers.clear()
    lengths = [dimensions.recast(size, Watched) for size in jax.export.symbolic_shape("n, m")]
    return [jax.ShapeDtypeStruct((size,), jnp.float32) for size in lengths]


def test_a_subclass_of_dimension_goes_where_an_int_can():
    def f(r):
        n = r.shape[0]
        assert type(n) is Watched
        return r[jnp.asarray(n)], jnp.sqrt(n), r * n, jnp.einsum("i,i,i->i", r, r, r)

    found = jax.eval_shape(f, watched_rows()[0])
    assert [(x.ndim, x.dtype) for x in found] == [(0, jnp.float32)] * 2 + [(1, jnp.float32)] * 2


@pytest.mark.parametrize(("function", "branches"), [(jnp.array_equal, True), (lambda a, b: lax.add(a, a), False)])
def test_code_that_branches_on_sizes_is_told_from_shape_rules(function, branches):
    jax.eval_shape(function, *watched_rows())
    assert any(Watched.askers) == branches


# JAX's source, as it shows in Python's stack.


def test_whole_tracebacks_show_the_function_that_failed():
    with tracing.whole_tracebacks(), pytest.raises(ValueError, match="size") as caught:
        jax.eval_shape(lambda r: jnp.squeeze(r, 0), ROW)
    codes = [frame.f_code for frame, _ in traceback.walk_tb(caught.tb)]
    assert next(code.co_name for code in codes if tracing.is_array_function(code)) == "squeeze"


def test_equations_keep_their_stack():
    def f(r):
        return lax.sin(r)

    [equation] = find(f, "sin")
    assert (f.__code__, f.__code__.co_firstlineno + 1) in tracing.stack_of(equation)


@pytest.mark.parametrize("key", [lambda r: r.shape[0], lambda r: r > 0], ids=["length", "mask"])
def test_indexing_fails_in_the_functions_that_are_listed(key):
    with tracing.whole_tracebacks(), pytest.raises(IndexError) as caught:
        jax.eval_shape(lambda r: r[key(r)], watched_rows()[0])
    codes = {frame.f_code for frame, _ in traceback.walk_tb(caught.tb)}
    assert tracing.get_item.__code__ in codes
    assert codes & {parser.__code__ for parser in tracing.INDEX_PARSERS}


# The parameters of primitives.


def test_composites_have_a_name_and_an_expansion():
    composites = find(lambda r: jnp.searchsorted(r, r), tracing.COMPOSITE)
    if not composites:
        pytest.skip("this JAX has no composites")
    assert tracing.name_of(composites[0]) == "searchsorted"
    assert not find(lambda r: tracing.expansion(composites[0])(r, r), tracing.COMPOSITE)


@pytest.mark.parametrize(
    "call",
    [jax.jit(jnp.positive), jax.checkpoint(jnp.positive), with_rule(lambda f: f.defjvps(None)), with_backward_rule],
)
def test_calls_hold_their_body(call):
    equation = jax.make_jaxpr(call)(ROW).eqns[0]
    body = internals.open_jaxpr(internals.body_of_call(equation.params))
    assert [x.aval.shape for x in body.invars] == [(3,)]


def test_scan_tells_constants_from_carries():
    [scan] = find(lambda r: lax.scan(lambda c, a: ((c[1] + a, c[0] * r.sum()), a), (0.0, 1.0), r), "scan")
    assert internals.scan_counts(scan.params) == (1, 2)


def test_cond_names_its_platforms():
    [by_platform] = find(lambda r: lax.platform_dependent(r, cpu=jnp.sin, default=jnp.cos), "cond")
    [by_value] = find(lambda r: lax.cond(r[0] > 0, jnp.sin, jnp.cos, r), "cond")
    assert internals.platforms_of_branches(by_platform.params) == [("cpu",), ("default",)]
    assert internals.platforms_of_branches(by_value.params) is None


def test_scatter_tells_apply_from_set():
    found = find(lambda r: r.at[jnp.array([0])].set(1).at[jnp.array([1])].apply(jnp.sin), "scatter")
    assert [internals.applies_a_function(scatter.params) for scatter in found] == [False, True]


def test_shardings_have_two_names():
    for equation in find(lambda r: r[:, None].reshape(1, 3) @ r, "broadcast_in_dim", "reshape", "dot_general"):
        names = [name for name in equation.params if "sharding" in name]
        assert len(names) == 1
        assert tracing.without_shardings(dict.fromkeys(names, "set")) == dict.fromkeys(names)


# JAX's own functions.


def bodies(function):
    return [internals.body_of_call(e.params) for e in find(function, "jit", "custom_jvp_call")]


def test_code_is_told_by_its_file():
    assert tracing.is_jax_code(bodies(jnp.sort)[0])
    assert not tracing.is_jax_code(bodies(jax.jit(lambda r: -r))[0])


@pytest.mark.parametrize("function", [jnp.median, jnp.nanmedian, lambda r: jnp.percentile(r, 30)])
def test_quantiles_are_recognised(function):
    assert any(map(tracing.is_quantile, bodies(function)))
    assert not any(map(tracing.is_quantile, bodies(jnp.sort)))


def test_softmax_is_recognised():
    with jax.softmax_custom_jvp(True):
        assert any(map(tracing.is_softmax, bodies(jax.nn.softmax)))
    assert not any(map(tracing.is_softmax, bodies(jax.nn.relu)))


@pytest.mark.parametrize(
    ("function", "expected"),
    [
        (jax.nn.relu, False),
        (jax.nn.softplus, False),
        (with_rule(lambda f: f.defjvps(lambda tangent, *_: tangent)), True),
        (with_rule(lambda f: f.defjvp(lambda xs, ts: (xs[0], ts[0]))), True),
        (with_backward_rule, True),
    ],
)
def test_a_users_derivative_is_told_from_those_of_jax(function, expected):
    calls = find(function, "custom_jvp_call", "custom_vjp_call")
    assert [tracing.has_users_derivative(call) for call in calls] == [expected]


# What checks need.


def test_a_lowering_rule_can_tell_what_program_it_is_in(cpus):
    seen, probe = [], Primitive("probe")
    probe.def_abstract_eval(lambda x: x)

    def lower(ctx, x):
        seen.append((internals.is_exporting(ctx), internals.is_on_one_device(ctx)))
        return [x]

    mlir.register_lowering(probe, lower)
    everywhere = jax.NamedSharding(jax.sharding.Mesh(cpus, "devices"), jax.P())
    jax.jit(probe.bind).lower(ROW)
    jax.export.export(jax.jit(probe.bind))(ROW)
    jax.jit(probe.bind, in_shardings=everywhere).lower(ROW)
    assert seen == [(False, True), (True, True), (False, False)]


def test_dead_code_is_removed_and_inputs_are_kept():
    jaxpr = internals.without_dead_code(jax.make_jaxpr(lambda a, b: (lax.sin(a), lax.cos(b))[0])(ROW, ROW).jaxpr)
    assert [equation.primitive.name for equation in jaxpr.eqns] == ["sin"]
    assert len(jaxpr.invars) == 2


@pytest.mark.parametrize("function", [lax.neg, jax.jit(lax.neg), jax.nn.relu])
def test_an_equation_can_be_bound_again(function):
    [equation], row = jax.make_jaxpr(function)(ROW).eqns, jnp.array([-1.0, 0.0, 2.0])
    [found] = internals.bind_again(equation, [row], equation.params)
    assert found.tolist() == function(row).tolist()


def test_a_shard_map_can_be_made_again(cpus):
    mesh, split = jax.sharding.Mesh(cpus[:3], "devices"), jax.P("devices")
    [equation] = find(jax.shard_map(jnp.cumsum, mesh=mesh, in_specs=split, out_specs=split), "shard_map")
    again = jax.shard_map(lambda r: (jnp.cumsum(r),), **internals.shard_map_options(equation.params))
    assert jax.jit(again)(jnp.ones(3))[0].tolist() == [1, 1, 1]


def test_an_interposer_sees_every_operation():
    class Counting(tracing.Interposer):
        count = 0

        def route(self, bind, operands, *, can_repeat):
            self.count += 1
            with set_current_trace(self.parent_trace):
                return bind(*operands)

    doubled = jax.custom_vjp(lambda r: r + r)
    doubled.defvjp(lambda r: (r + r, None), lambda _, g: (2 * g,))
    trace, row = Counting(), jnp.array([-1.0, 2.0])
    for function in (lax.neg, jax.jit(lax.neg), jax.nn.relu, doubled):
        before = trace.count
        with set_current_trace(trace):
            found = function(row)
        assert trace.count > before and found.tolist() == function(row).tolist()


def test_types_can_be_changed():
    assert jax.typeof(internals.weakly_typed(jnp.ones(()))).weak_type
    assert tracing.with_shape(jax.typeof(ROW), (4, 5)).shape == (4, 5)


def test_a_lowering_knows_whether_it_will_be_partitioned_and_can_forget_varying_axes(cpus):
    seen, primitive = [], jax.extend.core.Primitive("probe")
    primitive.def_abstract_eval(lambda x: x)

    def lower(ctx, x):
        with internals.without_varying_axes():
            seen.append((internals.is_partitioned(ctx), jax.config.check_vma))
        return [x]

    jax.interpreters.mlir.register_lowering(primitive, lower)
    mesh = jax.make_mesh((2, 2), ("a", "b"), (jax.sharding.AxisType.Auto,) * 2, devices=cpus)
    spec = jax.sharding.PartitionSpec("a")
    sharded = jax.device_put(jnp.ones(4), jax.sharding.NamedSharding(mesh, spec))
    jax.jit(primitive.bind).lower(jnp.ones(4))
    jax.jit(primitive.bind).lower(sharded)
    for names in ({"a"}, {"a", "b"}):
        jax.jit(jax.shard_map(primitive.bind, mesh=mesh, in_specs=spec, out_specs=spec, axis_names=names)).lower(
            sharded
        )
    assert seen == [(False, False), (True, False), (True, False), (False, False)]


def test_a_dimension_can_be_evaluated():
    a, b = jax.export.symbolic_shape("a, b")
    size = jax.core.min_dim(a * a // 3 + b % 4, 7 * b) + jax.core.max_dim(a, b)
    assert internals.evaluator(size)({"a": 5, "b": 6}) == 16


def test_the_context_of_a_trace_holds_jaxs_settings_and_ours():
    contexts = {internals.trace_context(), internals.trace_context()}
    for setting in (jax.enable_x64(True), jax.numpy_dtype_promotion("strict"), jrg.options(checks=False)):
        with setting:
            contexts.add(internals.trace_context())
    assert len(contexts) == 4


@pytest.mark.parametrize("flag", [False, True])
def test_an_array_can_be_put_on_a_device_weakly_typed(flag, cpus):
    x = internals.on_device(np.float32([1, 2]), flag, jax.sharding.make_single_device_sharding(cpus[1]), not flag)
    assert (x.tolist(), x.device, x.weak_type, x.committed) == ([1, 2], cpus[1], flag, not flag)


def test_a_linear_solve_holds_its_solver():
    traced = jax.make_jaxpr(lambda a, b: lax.custom_linear_solve(lambda x: a * x, b, lambda _, y: y / a))(2.0, 6.0)
    [equation] = traced.eqns
    given = dict(zip(traced.jaxpr.invars, [2.0, 6.0], strict=True))
    assert tracing.solver(equation.params)(*map(given.get, equation.invars)) == [3.0]


def test_gamma_is_drawn_from_a_key_for_each_element():
    draws = tracing.gamma_by_keys(jax.random.split(jax.random.key(0), 2000), jnp.full(2000, 3.0), False)
    assert (float(draws.mean()), float(draws.var())) == pytest.approx((3, 3), rel=0.15)


def test_unneeded_inputs_are_found():
    closed, needed = internals.with_needed_inputs(jax.make_jaxpr(lambda a, b: (a + 1, b * 2)[1])(1.0, 1.0))
    assert (list(needed), len(closed.eqns)) == ([False, True], 1)


def test_tracers_tell_their_trace():
    def outer(a, b):
        trace = find_top_trace(())
        assert tracing.belongs_to(a, trace)
        jax.jit(lambda c: found.append(tracing.belongs_to(c, trace) or internals.is_valid_in(c, trace)))(b)
        jax.jit(lambda: found.append(not internals.is_valid_in(a, find_top_trace(()))))()

    found = []
    jax.make_jaxpr(outer)(1.0, 2.0)
    assert found == [False, False]
