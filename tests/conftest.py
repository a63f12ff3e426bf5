import contextlib
import gc
import importlib.util
import json
import os
import subprocess
import sys
from pathlib import Path

import jax
import pytest
from helpers.meshes import MESHES, make_mesh
from helpers.paths import ROOT
from helpers.processes import python_environment
from hypothesis import HealthCheck, settings

# Some tests start a second JAX process, which needs its share of a GPU.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")

os.environ.setdefault("HF_HUB_OFFLINE", "0" if os.environ.get("JAXMETA_HUB") else "1")
jax.config.update("jax_num_cpu_devices", 8)
jax.config.update("jax_numpy_rank_promotion", "raise")

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=int(os.environ.get("JAXMETA_EXAMPLES", "16")),
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption(
        "--require",
        action="append",
        default=[],
        metavar="MODULE",
        help="fail, and do not skip, if this optional module is missing",
    )
    parser.addoption("--gpu", action="store_true", help="fail unless JAX runs on a GPU")


def pytest_configure(config):
    if config.getoption("--gpu") and jax.default_backend() != "gpu":
        raise pytest.UsageError(f"--gpu was given, but JAX runs on {jax.default_backend()}")
    for module in config.getoption("--require"):
        importlib.import_module(module)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if "torch" in item.fixturenames:
            item.add_marker("torch")


def pytest_collection_finish():
    # Otherwise Python's cycle collector keeps walking all that the test modules have imported.
    gc.collect()
    gc.freeze()


@pytest.fixture(params=MESHES)
def mesh(request):
    return make_mesh(*MESHES[request.param])


@pytest.fixture
def auto_mesh():
    return make_mesh(*MESHES["auto"])


@pytest.fixture
def explicit_mesh():
    return make_mesh(*MESHES["explicit"])


@pytest.fixture(params=[False, True], ids=["x32", "x64"])
def x64(request):
    with jax.enable_x64(request.param):
        yield request.param


@pytest.fixture
def torch():
    return pytest.importorskip("torch")


@pytest.fixture
def transformers(torch):
    torch.manual_seed(0)
    return pytest.importorskip("transformers")


@pytest.fixture(scope="session")
def llama():
    """The module examples/llama.py."""
    spec = importlib.util.spec_from_file_location("llama", ROOT / "examples/llama.py")
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


@pytest.fixture
def third_party():
    """The folder of third-party model files in JAXMETA_MODELS, and what each one holds."""
    if not os.environ.get("JAXMETA_MODELS"):
        pytest.skip("JAXMETA_MODELS names no folder of third-party files")
    folder = Path(os.environ["JAXMETA_MODELS"])
    return folder, json.loads((folder / "expected.json").read_text())


@pytest.fixture
def count_compiles():
    """A context that gives a list with an entry for each compilation inside it."""

    @contextlib.contextmanager
    def counting():
        compiles = []

        def listen(event, *_, **__):
            if event.endswith("backend_compile_duration"):
                compiles.append(event)

        jax.monitoring.register_event_duration_secs_listener(listen)
        try:
            yield compiles
        finally:
            jax.monitoring.unregister_event_duration_listener(listen)

    return counting


@pytest.fixture
def run_python():
    """Runs Python with these arguments in a fresh process, and gives what it printed."""

    def run(*arguments, **variables):
        done = subprocess.run(
            [sys.executable, *map(str, arguments)],
            env=python_environment(**variables),
            capture_output=True,
            text=True,
            timeout=300,
        )
        assert done.returncode == 0, done.stderr
        return done.stdout

    return run
