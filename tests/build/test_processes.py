from helpers.processes import run_in_two_processes


def test_two_processes_each_hold_their_own_shards():
    assert run_in_two_processes("two_processes.py") == [("done\n", 0)] * 2
