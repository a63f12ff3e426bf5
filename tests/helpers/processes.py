"""Starts Python processes that import the jaxmeta under test."""

import contextlib
import os
import socket
import subprocess
import sys
from pathlib import Path

import jaxmeta
from helpers.paths import SCRIPTS


def python_environment(**variables):
    """The environment for a child process that imports the jaxmeta under test."""
    return {**os.environ, "PYTHONPATH": str(Path(jaxmeta.__file__).parent.parent), **variables}


def run_in_two_processes(script, *arguments):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    # gRPC would send even loopback traffic through a proxy.
    environment = python_environment(JAX_PLATFORMS="cpu", no_grpc_proxy="127.0.0.1")
    with contextlib.ExitStack() as stack:
        workers = []
        for index in range(2):
            command = [sys.executable, SCRIPTS / script, str(port), str(index), *arguments]
            worker = subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, text=True)
            workers.append(stack.enter_context(worker))
            stack.callback(worker.kill)
        return [(worker.communicate(timeout=180)[0][-5:], worker.returncode) for worker in workers]
