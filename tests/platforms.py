"""Runs on the CPU what the XLA kernels and the checks do on another platform."""

import contextlib
from unittest import mock

import jax
from jax import lax
from jax.interpreters import mlir

import jragged as jrg
from jragged._checks import deferred
from jragged._core import kernel_sets


@contextlib.contextmanager
def as_on(platform, kernels="xla"):
    """Inside the `with` block, every kernel of a set is lowered in its form for `"gpu"` or `"tpu"`."""

    def moved(entry):
        return entry._replace(
            supports=lambda call: entry.supports(call._replace(platform=platform)),
            lower=lambda ctx, call, xs: entry.lower(ctx, call._replace(platform=platform), xs),
        )

    table = {kernel: moved(entry) for kernel, entry in kernel_sets.SETS[kernels].table.items()}
    name = f"{kernels} as on {platform}"
    with (
        mock.patch.dict(kernel_sets.SETS, {name: kernel_sets.KernelSet(name, table)}),
        mock.patch.object(lax, "platform_dependent", lambda *operands, default, **_: default(*operands)),
        jrg.options(kernels=name),
    ):
        try:
            yield
        finally:
            deferred.take()  # It would be raised in another test.


def text_for(platform, traced):
    """A callback asks for its platform's backend, which is not here. It is given that of the CPU."""
    backend = jax.devices("cpu")[0].client
    with mock.patch.object(
        mlir.ModuleContext, "get_backend", lambda self, optional=False: None if optional else backend
    ):
        return traced.lower(lowering_platforms=(platform,)).as_text()
