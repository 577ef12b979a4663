"""Every notebook runs from top to bottom in a fresh kernel, and is stored with small outputs that name no path.

Run this file as a script to store fresh outputs, in all notebooks or in those that you name.
"""

import json
import os
import re
import sys
import tempfile
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[2]
NOTEBOOKS = sorted((ROOT / "notebooks").glob("*.ipynb"))
PATH = re.compile(r"(?<![\w<.:/])/[\w.-]+/[\w.-]|\b[A-Z]:\\|site-packages")
# Plots of 72 dots an inch keep the files small.
KERNEL_OPTIONS = ["--InlineBackend.rc={'figure.dpi': 72}"]


def executed(path, folder):
    """The notebook with fresh outputs. Its kernel imports this copy of jragged and finds one device, as a reader's."""
    nbclient, nbformat, *_ = map(pytest.importorskip, ["nbclient", "nbformat", "ipykernel", "matplotlib"])
    environment = {name: value for name, value in os.environ.items() if name != "MPLBACKEND"}
    environment["PYTHONPATH"] = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
    flags = os.environ.get("XLA_FLAGS", "").split()
    environment["XLA_FLAGS"] = " ".join(flag for flag in flags if "device_count" not in flag)
    notebook = nbformat.read(path, as_version=4)
    client = nbclient.NotebookClient(
        notebook, timeout=600, record_timing=False, coalesce_streams=True, extra_arguments=KERNEL_OPTIONS
    )
    client.execute(cwd=folder, env=environment)
    notebook.metadata.language_info = {"name": "python"}
    return notebook


def require_clean_outputs(cells):
    outputs = [output for cell in cells for output in cell.get("outputs", [])]
    assert any("image/png" in output.get("data", {}) for output in outputs)
    for output in outputs:
        texts = [output.get("text", ""), *(part for kind, part in output.get("data", {}).items() if "text" in kind)]
        text = "".join(map("".join, texts))
        assert output["output_type"] != "error" and "Warning" not in text and not PATH.search(text), text


@pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)
def test_the_stored_outputs_are_those_of_one_clean_run(path):
    cells = json.loads(path.read_text(encoding="utf-8"))["cells"]
    counts = [cell["execution_count"] for cell in cells if cell["cell_type"] == "code"]
    assert counts == list(range(1, len(counts) + 1))
    assert path.stat().st_size < 150_000
    require_clean_outputs(cells)


def test_the_pattern_finds_a_path():
    assert PATH.search("saved in /home/me/x") and PATH.search(r"C:\Users") and not PATH.search("</td></tr> 5/8")


@pytest.mark.slow
@pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)
def test_notebook_runs_and_plots(path, tmp_path):
    if path.stem.endswith("time_series"):
        pytest.importorskip("optimistix")
        pytest.importorskip("numpyro")
    require_clean_outputs(executed(path, tmp_path).cells)


if __name__ == "__main__":
    import nbformat

    for path in sys.argv[1:] or NOTEBOOKS:
        with tempfile.TemporaryDirectory() as folder:
            nbformat.write(executed(path, folder), path)
