import numpy as np
from helpers.processes import run_in_two_processes
from safetensors.numpy import save_file


def test_two_processes_each_load_and_save_their_own_part(tmp_path):
    random = np.random.default_rng(0)
    stored = {f"h.{layer}.w": random.random((128, 64), "f4") for layer in range(4)}
    save_file(stored, tmp_path / "source.safetensors")
    assert run_in_two_processes("two_processes_porting.py", tmp_path) == [("done\n", 0)] * 2


def test_each_file_has_one_writer_to_which_its_tensors_come(tmp_path):
    assert run_in_two_processes("processes_saving.py", tmp_path) == [("done\n", 0)] * 2
