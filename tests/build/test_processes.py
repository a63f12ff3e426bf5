from helpers.processes import run_in_two_processes


def test_two_processes_each_hold_their_own_shards():
    assert run_in_two_processes("two_processes.py") == [("done\n", 0)] * 2


def test_the_data_of_two_processes_makes_one_array_or_fails_in_both():
    assert run_in_two_processes("two_processes_batches.py") == [("done\n", 0)] * 2
