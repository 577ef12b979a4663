"""Pickles that a release made keep loading."""

import pickle
from pathlib import Path

import jragged as jrg

FILES = Path(__file__).with_name("files")


def test_a_pickle_of_the_first_release_loads():
    found = pickle.loads((FILES / "version_1.pickle").read_bytes())
    assert (found["rows"].tolist(), found["rows"].capacity) == ([[1.5, 2.0], [], [3.0]], 5)
    assert found["records"].tolist() == [[{"a": 1, "b": [2, 3]}], []]
    assert found["stack"].tolist() == [[[1], [2, 3]], [[], [4]]]
    assert len(found["functions"]) > 100
    assert [name for name, function in found["functions"].items() if function is not getattr(jrg, name)] == []


def test_new_pickles_name_no_file_that_could_move():
    data = pickle.dumps((jrg.softmax, jrg.asarray([[1]])), protocol=0)
    assert b"jragged\nsoftmax" in data and b"jragged._ragged\nwrap" in data
