"""Imports run one way, with no cycle, and importing the package starts nothing."""

import ast
import graphlib
import inspect
import subprocess
import sys
from pathlib import Path

import jragged as jrg

ROOT = Path(jrg.__file__).parent
LAYERS = ["_core", "_checks", "_kernels", "_fuse", "_array", "_dispatch", "_ops", "_vmap"]
KERNEL_SETS = [path.parent.name for path in ROOT.glob("_kernels/*/__init__.py") if "register(" in path.read_text()]
TREES = {
    ".".join(path.relative_to(ROOT.parent).with_suffix("").parts).removesuffix(".__init__"): ast.parse(path.read_text())
    for path in ROOT.rglob("*.py")
}


def layer(module):
    """The place of a module's folder. All that are not listed are the last layer, and the package comes after it."""
    if module == "jragged":
        return len(LAYERS) + 1
    folder = module.split(".")[1]
    return LAYERS.index(folder) if folder in LAYERS else len(LAYERS)


def imports(tree):
    """Every dotted name that is imported, inside functions and for type checking too."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert node.level == 0, "imports are absolute"
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def own_imports(tree):
    """The package's modules that are imported. `import jragged`, which reaches them all, counts as the package."""
    return {name if name in TREES else name.rpartition(".")[0] for name in imports(tree) if name.startswith("jragged")}


GRAPH = {module: own_imports(tree) for module, tree in TREES.items()}


def test_no_module_imports_from_a_later_layer():
    assert [(module, used) for module in GRAPH for used in GRAPH[module] if layer(used) > layer(module)] == []


def test_there_is_no_cycle():
    assert len(list(graphlib.TopologicalSorter(GRAPH).static_order())) == len(TREES)


def test_nothing_outside_a_kernel_set_imports_from_it():
    assert "xla" in KERNEL_SETS
    for folder in (f"jragged._kernels.{name}" for name in KERNEL_SETS):
        users = {module for module, used in GRAPH.items() if any(name.startswith(folder) for name in used)}
        assert {module for module in users if not module.startswith(folder)} == {"jragged._kernels"}


def test_modules_are_found_by_name_in_three_places_only():
    """Such a lookup would hide a reference from the tests above."""
    ways = {"sys.modules", "importlib.import_module", "__import__"}
    users = {module for module, tree in TREES.items() if any(way in ast.unparse(tree) for way in ways)}
    assert users == {"jragged", "jragged._core.optional", "jragged._pickles"}


def test_every_declared_method_has_been_given_a_body():
    def is_empty(function):
        body = ast.parse("if True:\n" + inspect.getsource(function.__code__)).body[0].body[0]
        return isinstance(body, ast.FunctionDef) and all(
            isinstance(line, ast.Expr) and isinstance(line.value, ast.Constant) for line in body.body
        )

    members = {name: getattr(member, "fget", member) for name, member in vars(jrg.Ragged).items()}
    own = {
        name: f for name, f in members.items() if inspect.isfunction(f) and f.__code__.co_filename.endswith("ragged.py")
    }
    assert "sum" in own
    assert [name for name, function in own.items() if is_empty(function)] == []


def test_only_one_folder_imports_the_internals_of_jax():
    users = {module for module, tree in TREES.items() if any(n.startswith(("jax._", "jaxlib")) for n in imports(tree))}
    assert all(module.startswith("jragged._core.jax_internals") for module in users)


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
