import numpy as np

import jaxmeta as jm
from jaxmeta.__main__ import main


def test_the_same_bytes_in_another_dtype_are_other_values(tmp_path, capsys):
    ones = np.ones(4, "float16")
    jm.save({"w": ones}, tmp_path / "a")
    jm.save({"w": ones.view("bfloat16")}, tmp_path / "b")
    command = ["diff", str(tmp_path / "a"), str(tmp_path / "b"), "--values", "--ignore", "dtype"]
    assert main(command) == 1
    assert "4 of 4 differ" in capsys.readouterr().out
