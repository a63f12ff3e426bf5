import contextlib
import socket
import subprocess
import sys

import numpy as np
from conftest import ROOT, python_environment
from safetensors.numpy import save_file


def run_in_two_processes(script, *arguments):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    # gRPC would send even loopback traffic through a proxy.
    environment = python_environment(JAX_PLATFORMS="cpu", no_grpc_proxy="127.0.0.1")
    with contextlib.ExitStack() as stack:
        workers = []
        for index in range(2):
            command = [sys.executable, ROOT / "tests" / script, str(port), str(index), *arguments]
            worker = subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, text=True)
            workers.append(stack.enter_context(worker))
            stack.callback(worker.kill)
        return [(worker.communicate(timeout=180)[0][-5:], worker.returncode) for worker in workers]


def test_two_processes_each_hold_their_own_shards():
    assert run_in_two_processes("two_processes.py") == [("done\n", 0)] * 2


def test_two_processes_each_load_and_save_their_own_part(tmp_path):
    random = np.random.default_rng(0)
    stored = {f"h.{layer}.w": random.random((128, 64), "f4") for layer in range(4)}
    save_file(stored, tmp_path / "source.safetensors")
    assert run_in_two_processes("two_processes_porting.py", tmp_path) == [("done\n", 0)] * 2
