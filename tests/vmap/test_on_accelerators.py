"""What a row function becomes on a GPU or TPU. The programs are lowered, or run on the CPU in those forms."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from platforms import as_on, text_for
from row_oracle import Case, assert_close, check, quick_jit, ragged

import jragged as jrg
from jragged._kernels.along import lanes

BRANCHES = re.compile(r"stablehlo\.(?:case|if)\b")


def with_many_checks(w, r):
    """Checks at the top, in a loop, and in a branch."""
    total = lax.fori_loop(0, 2, lambda i, total: total + w * r[i], r[-1])
    return lax.cond(total > 0, lambda: r * r[2], lambda: r * total)


def pairs_and_scans(w, r):
    attended = jax.nn.softmax(r @ w @ r.T) @ r
    nearest = ((attended[:, None] - r[None]) ** 2).sum(-1).min(1)
    return lax.scan(lambda c, a: (jnp.tanh(c + a), None), 0.0, nearest)[0]


def test_a_gpu_waits_once_for_all_the_checks_of_a_call():
    x = ragged((3, 4))
    mapped = jrg.vmap(with_many_checks, (None, 0), max_length=4)
    assert len(BRANCHES.findall(text_for("cuda", jax.jit(mapped).trace(1.0, x)))) == 1
    assert not BRANCHES.search(text_for("cuda", jax.jit(jrg.checked(mapped)).trace(1.0, x)))


def test_a_check_inside_a_loop_raises_poisons_or_is_returned():
    x, text = jrg.asarray([[1.0, 2.0, 3.0], [-4.0]]), "position 1 of row 1, where that axis has 1 items"
    mapped = jrg.vmap(with_many_checks, (None, 0))
    assert text in quick_jit(jrg.checked(mapped))(1.0, x)[0].get()
    with as_on("gpu"), pytest.raises(Exception, match=text):
        quick_jit(mapped)(1.0, x).values.block_until_ready()
    with as_on("tpu"):
        slope, rows = quick_jit(lambda w, x: (jax.grad(lambda w: mapped(w, x).sum())(w), mapped(w, x)))(1.0, x)
    assert np.isnan(slope)
    with pytest.raises(IndexError, match="f reads or writes position"):
        rows.tolist()


def test_poison_passes_through_a_row_function():
    with as_on("tpu"):
        sums = quick_jit(lambda x: jrg.vmap(jnp.sum)(x.with_capacity(4)))(ragged((3, 4)))
    assert np.isnan(sums).all()


def equations(jaxpr):
    yield from jaxpr.eqns
    for inner in jax.extend.core.subjaxprs(jaxpr):
        yield from equations(inner)


def test_max_length_reaches_the_kernels_and_leaves_no_branch():
    def loss(w, x):
        return jrg.vmap(pairs_and_scans, (None, 0), max_length=5)(w, x).sum()

    traced = jax.jit(jrg.checked(jax.grad(loss))).trace(jnp.eye(2), ragged((5, 0, 3) * 9, 2))
    kernels = [e.params for e in equations(traced.jaxpr.jaxpr) if re.search("pairs|attention", e.primitive.name)]
    assert {params["job"].max_length if "job" in params else params["max_length"] for params in kernels} == {5}
    assert not BRANCHES.search(text_for("cuda", traced))


def test_bounded_tiles_match_a_loop():
    with as_on("gpu"):
        case = Case(lambda p, r: jnp.tanh(jnp.concatenate([r, r]) @ p["w"] @ r.T).sum(1))
        check(case, (9, 0, 1), eager=False, max_length=9)


def test_an_accelerator_gets_more_lanes_than_a_cpu(monkeypatch):
    monkeypatch.setattr(lanes, "_LANES_ON_CPU", 4)
    mapped = jax.jit(jrg.vmap(lambda r: lax.scan(lambda c, a: (c / 2 + a, None), 0.0, r)[0]))
    x = jrg.from_lengths(jnp.ones(432), np.full(216, 2))
    assert_close(mapped(x), [1.5] * 216)
    # The widest loop has 27 lanes, and so 16 steps.
    assert ["tensor<16x27xf32>" in text_for(platform, mapped.trace(x)) for platform in ("cpu", "cuda")] == [False, True]


def attend(r, first=None, second=None):
    return jnp.matmul(jax.nn.softmax(jnp.matmul(r, r.T, precision=first)), r, precision=second)


PRODUCTS = {
    "over the length": lambda r: jnp.matmul(r.T, r, precision="highest"),
    "a matrix for each row": lambda r: jnp.matmul(r, r.sum(0)[:, None] * jnp.ones((2, 2)), precision="highest"),
    "pairs": lambda r: jnp.matmul(jnp.tanh(r[:, :1] - r[:, :1].T), r, precision="highest"),
    "scores": lambda r: attend(r, first="highest"),
    "weights": lambda r: attend(r, first="default", second="highest"),
    "by default": jax.default_matmul_precision("highest")(attend),
}


@pytest.mark.parametrize("name", PRODUCTS)
def test_precision_reaches_every_product(name):
    def loss(values, x):
        return (jrg.vmap(PRODUCTS[name])(x.with_values(values)) ** 2).sum()

    x = ragged((3, 1), 2)
    dots = re.findall(r"stablehlo\.dot_general.*", text_for("cuda", jax.jit(jax.grad(loss)).trace(x.values, x)))
    assert dots
    assert all("[HIGHEST, HIGHEST]" in dot for dot in dots)


def test_an_algorithm_reaches_the_kernel():
    mapped = jrg.vmap(lambda r: jnp.matmul(r.T, r, precision="TF32_TF32_F32"))
    assert "lhs_precision_type = tf32" in text_for("cuda", jax.jit(mapped).trace(ragged((30, 10), 2)))


@pytest.mark.parametrize("reverse", [False, True])
@pytest.mark.parametrize("lengths", [(4, 5, 5, 0, 3, 5, 1, 2), (1, 5, 5, 5, 5, 4), (5, 0, 5, 5)])
def test_a_scan_hands_the_carry_of_a_divided_row_to_the_next_lane(lengths, reverse):
    def scan(p, r):
        last, each = lax.scan(lambda c, a: (jnp.tanh(c @ p["w"] + a), c * a), r.sum(0), r, reverse=reverse)
        return each + last

    check(Case(scan), lengths, eager=False, max_length=5)
