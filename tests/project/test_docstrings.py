"""Every public name has an example, and every example runs."""

import doctest

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jragged as jrg


def public_objects():
    found = {}
    for name in jrg.__all__:
        value = getattr(jrg, name)
        if hasattr(value, "__all__"):
            found.update({f"{name}.{inner}": getattr(value, inner) for inner in value.__all__})
        else:
            found[name] = value
    found.update({f"Ragged.{name}": value for name, value in vars(jrg.Ragged).items() if not name.startswith("_")})
    return found


@pytest.mark.parametrize("name", public_objects())
def test_example(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = {"jax": jax, "jnp": jnp, "np": np, "jrg": jrg}
    test = doctest.DocTestParser().get_doctest(public_objects()[name].__doc__ or "", names, name, None, 0)
    assert test.examples, f"{name} has no example"
    assert doctest.DocTestRunner(optionflags=doctest.ELLIPSIS).run(test).failed == 0
