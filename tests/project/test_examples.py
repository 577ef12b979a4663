"""The programs in examples/ run, and compute what they claim."""

import importlib.util
import itertools
import re
import sys
from pathlib import Path

import jax
import numpy as np
import pytest

import jragged as jrg


def example(name, *packages):
    for package in packages:
        pytest.importorskip(package, exc_type=ImportError)
    if name not in sys.modules:
        spec = importlib.util.spec_from_file_location(name, Path(__file__).parents[2] / "examples" / f"{name}.py")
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


@pytest.mark.thorough
def test_recommender_steps_as_pytorch_does():
    recommender, torch = example("recommender", "tqdm"), pytest.importorskip("torch")
    users, params = recommender.make_users(12, 3000), recommender.initial(jax.random.key(0), 3000)
    theirs = {name: torch.tensor(np.asarray(array), requires_grad=True) for name, array in params.items()}
    optimizer = torch.optim.Adagrad(theirs.values(), recommender.RATE, initial_accumulator_value=1e-4)
    squares, table, bias = jax.tree.map(lambda x: 0 * x + 1e-4, params), theirs["table"], theirs["bias"]

    def their_loss(tags, history, slate, seconds):
        profile = table[tags].sum(0) / max(len(tags), 1)
        q, k, v = (
            x.reshape(-1, recommender.HEADS, recommender.DIM // recommender.HEADS).transpose(0, 1)
            for x in (profile + theirs["query"], table[history] @ theirs["keys"], table[history])
        )
        ages = torch.log1p(torch.tensor(seconds)).long().clamp(max=recommender.AGES - 1)
        interest = torch.nn.functional.scaled_dot_product_attention(q, k, v, bias[:, None, ages]).ravel()
        return -torch.log_softmax(table[slate] @ (profile + interest), 0)[0]

    [(batch, _)] = jrg.batches(users, 16, filler="empty")
    rows = list(zip(*(users[name].tolist() for name in (*recommender.IDS, "seconds")), strict=True))
    for _ in range(3):
        error, (params, squares, value) = recommender.step(params, squares, batch)
        error.throw()
        optimizer.zero_grad()
        (expected := torch.stack([their_loss(*row) for row in rows]).mean()).backward()
        optimizer.step()
        assert float(value) == pytest.approx(expected.item(), 1e-4)
    for name, array in params.items():
        np.testing.assert_allclose(array, theirs[name].detach(), atol=1e-4)

    def temporary_bytes(items):
        shapes = jax.eval_shape(lambda: recommender.initial(jax.random.key(0), items))
        return recommender.step.lower(shapes, shapes, batch).compile().memory_analysis().temp_size_in_bytes

    assert temporary_bytes(10**7) == temporary_bytes(10**6) < 10**7  # A million rows take 128 MB.


@pytest.mark.slow
def test_recommender_learns(capsys):
    example("recommender", "tqdm").main(["--items", "5000"])
    assert float(re.search(r"first for ([\d.]+)%", capsys.readouterr().out)[1]) > 60  # Chance is 11.


def language_model():
    lm = example("language_model", "flax.nnx", "optax", "huggingface_hub", "safetensors", "tokenizers", "tqdm")
    try:
        for name in ("model.safetensors", "tokenizer.json", "config.json"):
            lm.hf_hub_download(lm.MODEL, name)
    except Exception as error:
        pytest.skip(f"distilgpt2 cannot be downloaded from Hugging Face: {error}")
    return lm


@pytest.mark.slow
def test_language_model_matches_transformers():
    torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")
    lm = language_model()
    theirs, model = transformers.GPT2LMHeadModel.from_pretrained(lm.MODEL).eval(), lm.load_model()
    texts = [*lm.PROMPTS, "It", "The people of the United States " * 4, "Ünïcödé, 漢字 and"]
    prompts, counts = transformers.AutoTokenizer.from_pretrained(lm.MODEL)(texts)["input_ids"], [9, 3, 12, 1, 7, 5]

    hidden = jax.jit(lm.hidden_states)(model, jrg.asarray(prompts, capacity=64))
    for prompt, row in zip(prompts, hidden, strict=True):
        expected = theirs(torch.tensor([prompt])).logits[0].detach()
        np.testing.assert_allclose(model.logits(row), expected, rtol=0, atol=1e-3)

    found = lm.generate(model, prompts, counts, jax.random.key(0), top_p=0, nrows=2)
    for prompt, count, tokens in zip(prompts, counts, found, strict=True):
        expected = theirs.generate(torch.tensor([prompt]), max_new_tokens=count, do_sample=False, pad_token_id=lm.END)
        assert tokens == expected[0, len(prompt) :].tolist()


@pytest.mark.slow
def test_language_model_learns_and_decodes_with_one_compilation(capsys, monkeypatch, tmp_path):
    lm, traces, path = language_model(), [], tmp_path / "text"
    decode = lm._decode
    monkeypatch.setattr(lm, "_decode", lambda *operands, top_p: traces.append(top_p) or decode(*operands, top_p=top_p))
    path.write_text("A ragged array has rows.\n\nIts rows differ in length, as sentences do.", encoding="utf-8")
    lm.main(
        [str(path), "--steps", "4", "--capacity", "32", "--tokens", "4", *(f"--prompt={'so ' * n}" for n in range(18))]
    )
    first, last = map(float, re.search(r"from ([\d.]+) to ([\d.]+)", capsys.readouterr().out).groups())
    assert last < first - 0.3
    assert traces == [0.9]


def test_top_p_draws_from_the_likeliest_tokens():
    lm = example("language_model", "flax.nnx", "optax", "huggingface_hub", "safetensors", "tokenizers", "tqdm")
    logits = np.log(np.tile(np.float32([0.1, 0.5, 0.15, 0.25]), (3000, 1)))
    drawn = jax.jit(lm.sample, static_argnums=2)(jax.random.split(jax.random.key(0), 3000), logits, 0.7)
    np.testing.assert_allclose(np.bincount(drawn, minlength=4) / 3000, [0, 2 / 3, 0, 1 / 3], atol=0.03)


def adl_in_a_loop(event):
    """Queries 5, 7 and 8 for one event, or None where it is not selected."""

    def particles(kind):
        names = [name for name in event if name.startswith(kind)]
        return [
            dict(zip([n.split("_")[1] for n in names], x, strict=True), kind=kind)
            for x in zip(*map(event.get, names), strict=True)
        ]

    def mass(*pair):
        along = [x["pt"] * np.array([np.cos(x["phi"]), np.sin(x["phi"]), np.sinh(x["eta"])]) for x in pair]
        energy = sum(np.sqrt(p @ p + x["mass"] ** 2) for p, x in zip(along, pair, strict=True))
        return np.sqrt(max(energy**2 - sum(along) @ sum(along), 0))

    def is_near(a, b):
        return b["pt"] > 10 and np.hypot(a["eta"] - b["eta"], np.angle(np.exp(1j * (a["phi"] - b["phi"])))) < 0.4

    light = particles("Electron") + particles("Muon")
    pairs = [
        (a, b) for a, b in itertools.combinations(light, 2) if a["kind"] == b["kind"] and a["charge"] != b["charge"]
    ]
    fifth = event["MET_pt"] if any(a["kind"] == "Muon" and 60 < mass(a, b) < 120 for a, b in pairs) else None
    seventh = sum(jet["pt"] for jet in particles("Jet") if jet["pt"] > 30 and not any(is_near(jet, x) for x in light))
    if len(light) < 3 or not pairs:
        return fifth, seventh, None
    z = min(pairs, key=lambda pair: abs(mass(*pair) - 91.2))
    third = max((x for x in light if x not in z), key=lambda x: x["pt"])
    return fifth, seventh, np.sqrt(2 * third["pt"] * event["MET_pt"] * (1 - np.cos(third["phi"] - event["MET_phi"])))


def test_adl_queries_agree_with_a_loop():
    adl = example("adl_queries", "pyarrow")
    events = adl.generate(200)
    expected = zip(*map(adl_in_a_loop, jrg.to_arrow(events).to_pylist()), strict=True)
    for query, numbers in zip((adl.query_5, adl.query_7, adl.query_8), expected, strict=True):
        np.testing.assert_allclose(query(events), [x for x in numbers if x is not None], rtol=1e-3, atol=1e-2)


def test_adl_queries_on_real_events(data):
    adl = example("adl_queries", "pyarrow")
    events = jrg.from_arrow(pytest.importorskip("pyarrow.parquet").read_table(data / "cms_ttbar_2015.parquet"))
    found = [adl.query_3(events), adl.query_4(events), adl.query_6(events)[0]]
    assert [len(x) for x in found] == [132, 24, 88]
    np.testing.assert_allclose([x.sum() for x in found], [4630.984, 1431.535, 4142.990], rtol=1e-5)


def test_storms_agree_with_polars():
    storms, pl = example("storms", "pyarrow", "polars"), sys.modules["polars"]
    wind, leg = pl.col("wind").rolling_mean(3, min_samples=1), (pl.col("hour").diff() > 6).fill_null(False).cum_sum()
    lines = pl.from_arrow(storms.generate()).sort("name", "hour").with_columns(wind.over("name"), leg=leg.over("name"))
    grid = lines.group_by("name", "leg").agg(hour=pl.int_range(pl.min("hour"), pl.max("hour") + 1, 3)).explode("hour")
    expected = grid.join(lines, ["name", "leg", "hour"], "left").sort("name", "hour").interpolate()
    found = pl.from_arrow(storms.analyse(storms.generate()))
    assert found.drop("wind").rows() == expected.drop("wind").rows()
    np.testing.assert_allclose(found["wind"], expected["wind"], rtol=1e-5)
