"""Every Python block of the README and the manual runs, top to bottom, in one namespace a page."""

import ast
import doctest
import re
import runpy
import sys
import textwrap
import types
from pathlib import Path

import jax
import pytest

import jragged as jrg

ROOT = Path(__file__).parents[2]
PAGES = [*ROOT.glob("README.md"), *ROOT.glob("CONTRIBUTING.md"), *sorted(ROOT.glob("docs/*.md"))]
BLOCK = re.compile(r"^( *)```(?:python|py|pycon)\b[^\n]*\n(.*?)^\1```", re.MULTILINE | re.DOTALL)
PEERS = {
    "awkward",
    "equinox",
    "flax",
    "grain",
    "optax",
    "orbax",
    "pandas",
    "polars",
    "pyarrow",
    "safetensors",
    "scipy",
    "torch",
}


def skip_without_peers(code):
    """Skips the rest of the page if `code` imports a peer that is absent, or that does not support this JAX."""
    for node in ast.walk(ast.parse(code)):
        if not isinstance(node, (ast.Import, ast.ImportFrom)):
            continue
        modules = [alias.name for alias in node.names] if isinstance(node, ast.Import) else [node.module]
        if modules[0].split(".")[0] not in PEERS:
            continue
        try:
            exec(ast.unparse(node), {})
        except ImportError as error:
            pytest.skip(f"the rest of this page needs `{ast.unparse(node)}`, which fails: {error}")


def run_page(page, names):
    text = page.read_text(encoding="utf-8")
    for block in BLOCK.finditer(text):
        line, code = text.count("\n", 0, block.start(2)), textwrap.dedent(block[2])
        if re.search(r"^>>>", code, re.MULTILINE):
            test = doctest.DocTestParser().get_doctest(code, {}, page.name, str(page), line)
            skip_without_peers("".join(example.source for example in test.examples))
            test.globs, report = names, []
            runner = doctest.DocTestRunner(verbose=False, optionflags=doctest.ELLIPSIS | doctest.NORMALIZE_WHITESPACE)
            assert not runner.run(test, out=report.append, clear_globs=False).failed, "".join(report)
        else:
            skip_without_peers(code)
            # The blank lines make a traceback point into the page.
            exec(compile("\n" * line + code, str(page), "exec"), names)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_page(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    # Dataclasses and pickle look a class's module up by name.
    module = types.ModuleType("page")
    monkeypatch.setitem(sys.modules, "page", module)
    with jax.numpy_rank_promotion("allow"):
        run_page(page, vars(module))


@pytest.mark.parametrize(("block", "error"), [("1 / (x - 1)", ZeroDivisionError), (">>> x\n2", AssertionError)])
def test_a_wrong_block_fails(tmp_path, block, error):
    page = tmp_path / "page.md"
    page.write_text("```python\n>>> x = 1\n```\n\n- Item\n\n" + textwrap.indent(f"```python\n{block}\n```", "  "))
    with pytest.raises(error):
        run_page(page, {})


@pytest.mark.parametrize("prompt", ["", ">>> "])
def test_a_peer_that_will_not_import_is_a_skip(tmp_path, monkeypatch, prompt):
    monkeypatch.setitem(sys.modules, "flax", None)
    page = tmp_path / "page.md"
    page.write_text(f"```python\n{prompt}from flax import nnx\n```")
    with pytest.raises(pytest.skip.Exception, match="from flax import nnx"):
        run_page(page, {})


def test_the_reference_lists_every_public_name():
    fill = runpy.run_path(str(ROOT / "docs" / "reference.py"))["on_page_markdown"]
    page = fill((ROOT / "docs" / "api.md").read_text(encoding="utf-8"))
    listed = re.findall(r"^::: jragged\.(\S+)$", page, re.MULTILINE)
    public = []
    for name in jrg.__all__:
        inner = getattr(getattr(jrg, name), "__all__", None)
        public += [name] if inner is None else [f"{name}.{member}" for member in inner]
    assert sorted(listed) == sorted(public)


@pytest.mark.parametrize("page", [*PAGES, *ROOT.glob("benchmarks/*.md")], ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    prose = re.sub(r"```.*?```|`[^`\n]*`", "", page.read_text(encoding="utf-8"), flags=re.DOTALL)
    targets = [target for target in re.findall(r"\]\(([^)#\s]+)[^)]*\)", prose) if ":" not in target]
    assert [target for target in targets if not (page.parent / target).exists()] == []
