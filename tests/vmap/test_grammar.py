"""Generated row functions against a Python loop, in value and gradient, eagerly and under jit."""

import pytest
from row_grammar import source, verdict


@pytest.mark.parametrize("seed", range(12))
@pytest.mark.thorough
def test_generated_function_matches_a_loop(seed):
    assert verdict(seed) == ("right", ""), source(seed)
