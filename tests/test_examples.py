import re

import pytest
from conftest import ROOT

EXAMPLES = ROOT / "examples"


def test_the_language_model_learns_with_one_trace(run_python, tmp_path):
    pytest.importorskip("optax")
    (tmp_path / "text.txt").write_text("the quick brown fox jumps. " * 100)
    output = run_python(EXAMPLES / "train_lm.py", tmp_path / "text.txt", "--steps", 40)
    first, last = map(float, re.search(r"loss (\S+) -> (\S+);", output).groups())
    assert last < first / 4
    assert "traces of the step: 1\n" in output
    assert "quick brown" in output
