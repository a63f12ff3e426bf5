import contextlib
import socket
import subprocess
import sys

from conftest import ROOT, python_environment


def test_two_processes_each_hold_their_own_shards():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    # gRPC would send even loopback traffic through a proxy.
    environment = python_environment(JAX_PLATFORMS="cpu", no_grpc_proxy="127.0.0.1")
    with contextlib.ExitStack() as stack:
        workers = []
        for index in range(2):
            command = [sys.executable, ROOT / "tests/two_processes.py", str(port), str(index)]
            worker = subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, text=True)
            workers.append(stack.enter_context(worker))
            stack.callback(worker.kill)
        for worker in workers:
            assert worker.communicate(timeout=120)[0].endswith("done\n")
            assert worker.returncode == 0
