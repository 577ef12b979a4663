"""Pins every released name and signature. Run this file as a script to record the additions of a release."""

import inspect
import re
from pathlib import Path

import jax.numpy as jnp

import jragged as jrg

PINNED = Path(__file__).parents[1] / "released" / "signatures.txt"


def describe(name, value):
    """The lines for one public object: parameters with their kinds and defaults, but not their annotations."""
    if inspect.ismodule(value):
        return [line for inner in value.__all__ for line in describe(f"{name}.{inner}", getattr(value, inner))]
    if inspect.isclass(value):
        members = {key: member for key, member in vars(value).items() if callable(member) or not key.startswith("_")}
        public = [key for key in members if key.startswith("__") or not key.startswith("_") or key == "_repr_html_"]
        return [name, *(line for key in public for line in describe(f"{name}.{key}", members[key]))]
    if not callable(value) or name.endswith("__"):
        return [name]
    signature = inspect.signature(value)
    bare = [parameter.replace(annotation=parameter.empty) for parameter in signature.parameters.values()]
    return [f"{name}{signature.replace(parameters=bare, return_annotation=signature.empty)}"]


def current():
    import jragged.testing

    selection = jrg.asarray(jnp.zeros((1, 1))).at[0]
    lines = [line for name in jrg.__all__ for line in describe(name, getattr(jrg, name))]
    lines += describe("testing", jragged.testing)
    lines += [describe(f"Ragged.at[].{name}", getattr(selection, name))[0] for name in ("set", "add", "min", "max")]
    return sorted(set(lines) - {"Ragged.__annotate_func__"})


def is_kept(released, now):
    """Whether `now` is the line `released`, but for optional arguments at its end, and required ones now optional."""
    start = re.sub(r"(?<=[ (])(\w+)(?=,|$)", r"\1(=None)?", re.escape(released[:-1]))
    return now == released or re.fullmatch(start + r"(, \*|, \w+=[^,]+)*\)", now) is not None


def test_released_signatures_are_kept():
    lines = current()
    assert [line for line in PINNED.read_text().splitlines() if not any(is_kept(line, now) for now in lines)] == []
    assert not is_kept("f(x)", "f(x, y)")
    assert not is_kept("f(x=None)", "f(x)")


if __name__ == "__main__":
    PINNED.write_text("\n".join(current()) + "\n")
