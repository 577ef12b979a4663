"""A fixture that runs a test as it is, and again with every call fused, however small its arrays."""

import pytest

from jragged._vmap import mapping

_FUSED = pytest.param("fused", marks=[pytest.mark.thorough, pytest.mark.newest_jax])


@pytest.fixture(params=["unfused", _FUSED])
def fusing(request, monkeypatch):
    if request.param == "fused":
        monkeypatch.setattr(mapping, "FUSED_FROM", 0)
