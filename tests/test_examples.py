"""The programs in examples/ run, and compute what they claim."""

import importlib.util
import re
import sys
from pathlib import Path

import jax
import numpy as np
import pytest

import jragged as jrg


def example(name, *packages):
    for package in packages:
        pytest.importorskip(package)
    if name not in sys.modules:
        spec = importlib.util.spec_from_file_location(name, Path(__file__).parents[1] / "examples" / f"{name}.py")
        sys.modules[name] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(sys.modules[name])
    return sys.modules[name]


@pytest.fixture(autouse=True)
def _default_promotion():
    with jax.numpy_rank_promotion("allow"):
        yield


def test_quickstart_agrees_with_padding_in_less_memory(capsys, monkeypatch):
    quickstart = example("quickstart")
    monkeypatch.setattr(quickstart, "topics", {"some": "\n\n".join(quickstart.topics.values())[:20_000]})
    quickstart.main([])
    output = capsys.readouterr().out
    (ours, our_loss), (theirs, their_loss) = np.array(re.findall(r"([\d.]+) MB +([\d.]+)", output), float)
    assert f"the {jrg.kernels()} kernels" in output and ours < theirs and our_loss == pytest.approx(their_loss, 1e-4)
    assert float(re.search(r"differ by (\S+)", output)[1]) < 1e-4


@pytest.mark.parametrize(("text", "message"), [(None, "cannot read"), ("Just one.", "fewer than two sentences")])
def test_quickstart_explains_a_bad_file(tmp_path, capsys, text, message):
    path = tmp_path / "text"
    if text:
        path.write_text(text)
    with pytest.raises(SystemExit):
        example("quickstart").main([str(path)])
    assert message in capsys.readouterr().err


def test_graph_attention_learns(tmp_path, capsys, monkeypatch):
    gat = example("graph_attention", "optax", "pyarrow", "tqdm")
    monkeypatch.setattr(gat, "OPTIMIZER", gat.optax.adam(0.03))  # The paper's needs hundreds of epochs.
    table, path = gat.generate(), str(tmp_path / "graph.parquet")
    gat.pq.write_table(table, path)
    gat.main([path, "--epochs", "40"])
    assert float(re.search(r"test accuracy: ([\d.]+)%", capsys.readouterr().out)[1]) > 70  # Chance is 25.
    gat.pq.write_table(table.drop_columns("label"), path)
    with pytest.raises(SystemExit):
        gat.main([path])
    assert "['label'] are missing" in capsys.readouterr().err


def test_sentence_embeddings_match_the_onnx_export():
    minilm = example("sentence_embeddings", "huggingface_hub", "safetensors", "tokenizers", "tqdm", "onnxruntime")
    sentences = [*minilm.SENTENCES, "", "Ünïcödé, 漢字 and 🙂.", "So it goes on and on. " * 60]
    try:
        export = minilm.hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")
        for name in ("model.safetensors", "tokenizer.json", "sentence_bert_config.json"):
            minilm.hf_hub_download(minilm.MODEL, name)
    except Exception as error:
        pytest.skip(f"MiniLM cannot be downloaded from Hugging Face: {error}")
    rows = minilm.tokenize(sentences)
    assert (len(rows[-3]), len(rows[-1]), rows[-1][-1]) == (2, 256, 102)
    found = minilm.embed(minilm.load_params(), rows, capacity=288)

    session = sys.modules["onnxruntime"].InferenceSession(export)
    for row, vector in zip(rows, found, strict=True):
        ids = np.array([row])
        feed = {"input_ids": ids, "attention_mask": np.ones_like(ids), "token_type_ids": np.zeros_like(ids)}
        mean = session.run(None, feed)[0][0].mean(0)
        np.testing.assert_allclose(vector, mean / np.linalg.norm(mean), rtol=0, atol=1e-4)
