"""Every op, and its gradient, lowers for GPU and TPU to plain StableHLO. Nothing here runs on one."""

import re

import jax
from op_table import OPS, ragged, random_rows
from sharded_ops import LAYERS, ONE_KEY, shared_operands, with_gradient

import jragged as jrg

CALLS = {**{op.name: lambda x, axis, shared, op=op: op.fn(x, axis) for op in OPS}, **LAYERS, **ONE_KEY}


def custom_calls(function, *platforms):
    traced = jax.jit(function).trace(ragged(random_rows()), shared_operands())
    text = traced.lower(lowering_platforms=platforms).as_text()
    assert not re.search(r"stablehlo\.(send|recv|infeed|outfeed)", text)
    return set(re.findall(r"custom_call @([\w.]+)", text))


def everything(x, shared):
    return {name: with_gradient(call, 1)(x, shared) for name, call in CALLS.items()}


def test_no_callback_and_no_ffi_call():
    # The default kernels, so that the native ones are seen to stay on the CPU.
    with jrg.options(checks=False):
        assert custom_calls(everything, "cuda", "rocm", "tpu") == set()


def test_the_search_finds_the_calls_that_checks_make():
    assert custom_calls(lambda x, shared: x[:, 0], "cpu")
