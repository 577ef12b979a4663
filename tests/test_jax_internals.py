"""One test for each thing that `jragged._core.jax_internals` assumes. A failure here means that JAX has changed."""

import jax
import jax.numpy as jnp
import pytest
from jax import lax
from jax.extend.core import subjaxprs

from jragged._core import jax_internals as internals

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
    assert internals.expression_of(n) == "n"
    assert internals.expression_of(2 * n**2 - 1) == ("Sub", ("Mult", 2, ("Pow", "n", 2)), 1)
    assert internals.expression_of(3 - n) == ("Add", ("USub", "n"), 3)
    assert internals.expression_of(n // 2) == ("floordiv", "n", 2)
    assert internals.expression_of(n % m) == ("mod", "n", "m")
    assert internals.expression_of(jax.core.min_dim(n, 3)) == ("min", "n", 3)
    assert internals.expression_of(jax.core.max_dim(n, m)) == ("max", "n", "m")


# The parameters of primitives.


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
        assert internals.without_shardings(dict.fromkeys(names, "set")) == dict.fromkeys(names)


# JAX's own functions.


def bodies(function):
    return [internals.body_of_call(e.params) for e in find(function, "jit", "custom_jvp_call")]


def test_code_is_told_by_its_file():
    assert internals.is_jax_code(bodies(jnp.sort)[0])
    assert not internals.is_jax_code(bodies(jax.jit(lambda r: -r))[0])


@pytest.mark.parametrize("function", [jnp.median, jnp.nanmedian, lambda r: jnp.percentile(r, 30)])
def test_quantiles_are_recognised(function):
    assert any(map(internals.is_quantile, bodies(function)))
    assert not any(map(internals.is_quantile, bodies(jnp.sort)))


def test_softmax_is_recognised():
    with jax.softmax_custom_jvp(True):
        assert any(map(internals.is_softmax, bodies(jax.nn.softmax)))
    assert not any(map(internals.is_softmax, bodies(jax.nn.relu)))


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
    assert [internals.has_users_derivative(call) for call in calls] == [expected]
