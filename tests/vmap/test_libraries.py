"""Modules from Equinox and Flax, unchanged, against a loop over the rows."""

import jax
import jax.numpy as jnp
import pytest
from row_oracle import WIDTH, Case, check, ragged

import jragged as jrg

pytestmark = pytest.mark.newest_jax

KEY = jax.random.key(0)


@pytest.fixture
def eqx():
    return pytest.importorskip("equinox", exc_type=ImportError)


def equinox_case(eqx, model, f, **options):
    params, rest = eqx.partition(model, eqx.is_inexact_array)
    return Case(lambda params, *rows: f(eqx.combine(params, rest), *rows), params=params, **options)


def test_equinox_mlp_with_layer_norm_and_max_pooling(eqx):
    # Straight after LayerNorm, plain JAX's gradient of max is NaN in unoptimised code, which rounds it in two ways.
    model = eqx.nn.Sequential([eqx.nn.MLP(WIDTH, 6, 8, 1, key=KEY), eqx.nn.LayerNorm(6), eqx.nn.Linear(6, 3, key=KEY)])
    check(equinox_case(eqx, model, lambda model, row: jax.vmap(model)(row).max(0), least=1))


def test_equinox_multihead_attention(eqx):
    model = eqx.nn.MultiheadAttention(2, WIDTH, use_output_bias=True, key=KEY)
    check(equinox_case(eqx, model, lambda model, row: model(row, row, row), vanishes=True))
    assert "jragged_attention" in str(jax.make_jaxpr(jrg.vmap(lambda row: model(row, row, row)))(ragged([2], WIDTH)))


def test_equinox_cross_attention_with_dropout(eqx):
    model = eqx.nn.MultiheadAttention(2, WIDTH, dropout_p=0.3, key=KEY)
    check(equinox_case(eqx, model, lambda model, a, b, key: model(a, b, b, key=key), kinds="mok", least=1), eager=False)


def test_equinox_gru(eqx):
    def encode(cell, row):
        return jax.lax.scan(lambda state, x: (cell(x, state),) * 2, jnp.zeros(3), row)

    check(equinox_case(eqx, eqx.nn.GRUCell(WIDTH, 3, key=KEY), encode))


def test_equinox_convolution(eqx):
    model = eqx.nn.Conv1d(WIDTH, 3, 3, padding=1, key=KEY)
    check(equinox_case(eqx, model, lambda model, row: model(row.T).T, least=1))


def test_flax_transformer_block():
    nn = pytest.importorskip("flax.linen", exc_type=ImportError)

    class Block(nn.Module):
        @nn.compact
        def __call__(self, row):
            row = row + nn.MultiHeadDotProductAttention(2)(nn.LayerNorm()(row))
            return nn.Dense(2)(nn.gelu(nn.Conv(3, (3,))(row))).mean(0)

    params = jax.jit(Block().init)(KEY, jnp.ones((2, WIDTH)))
    check(Case(Block().apply, least=1, params=params), eager=False)
