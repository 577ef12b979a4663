"""A module imports only from the layers above it, and importing the package starts nothing."""

import ast
import subprocess
import sys
from pathlib import Path

import jragged as jrg

ROOT = Path(jrg.__file__).parent
LAYERS = ["_core", "_kernels", "_ragged", "_ops"]


def layer(name):
    """The place of a module just below the package. All that are not listed are the last layer."""
    return LAYERS.index(name) if name in LAYERS else len(LAYERS)


def imports(node):
    """The dotted names that are imported at run time."""
    if isinstance(node, ast.Import):
        yield from (alias.name for alias in node.names)
    elif isinstance(node, ast.ImportFrom):
        assert node.level == 0, "imports are absolute"
        yield from (f"{node.module}.{alias.name}" for alias in node.names)
    elif not (isinstance(node, ast.If) and ast.unparse(node.test) == "TYPE_CHECKING"):
        for child in ast.iter_child_nodes(node):
            yield from imports(child)


def all_imports():
    return [
        (path.relative_to(ROOT), name) for path in ROOT.rglob("*.py") for name in imports(ast.parse(path.read_text()))
    ]


def test_no_module_imports_from_a_later_layer():
    wrong = set()
    for path, name in all_imports():
        package, inner, *_ = *name.split("."), ""
        if package == "jragged" and layer(inner) > layer(path.parts[0].removesuffix(".py")):
            wrong.add((str(path), name))
    # The methods of the class call the public functions.
    assert wrong == {("_ragged.py", "jragged")}


def test_only_the_public_api_of_jax_is_imported():
    assert [(path, name) for path, name in all_imports() if name.startswith(("jax._", "jaxlib"))] == []


def test_importing_starts_no_backend_and_loads_no_other_package():
    code = """
import sys, jax, jax.extend.core
before = set(sys.modules)
import jragged
loaded = {name.split(".")[0] for name in set(sys.modules) - before} - sys.stdlib_module_names
assert loaded <= {"jragged", "jax", "jaxlib", "numpy"}, loaded
# JAX refuses this once a backend has started.
jax.config.update("jax_num_cpu_devices", 3)
assert jax.device_count("cpu") == 3
"""
    subprocess.run([sys.executable, "-c", code], check=True, cwd=ROOT.parent)
