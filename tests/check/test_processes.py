from helpers.processes import run_in_two_processes


def test_two_processes_check_together_and_neither_waits():
    assert run_in_two_processes("processes_checking.py") == [("done\n", 0)] * 2
