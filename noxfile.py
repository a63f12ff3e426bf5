"""Plain `nox` runs the default sessions, on the Python that runs it. .ci/run adds the others."""

import os
import shutil
import sys
import tempfile
from pathlib import Path

import nox

ROOT = Path(__file__).parent
PYPROJECT = nox.project.load_toml(ROOT / "pyproject.toml")
TEST = nox.project.dependency_groups(PYPROJECT, "test")
DOCS = nox.project.dependency_groups(PYPROJECT, "docs")
BENCHMARKS = nox.project.dependency_groups(PYPROJECT, "benchmarks")
LOWEST = [requirement.replace(">=", "==") for requirement in PYPROJECT["project"]["dependencies"]]
REQUIRED = ["aiohttp", "dm_env", "einops", "equinox", "flax", "fsspec", "gguf", "gymnasium"]
REQUIRED += ["msgpack", "onnx", "optax", "orbax.checkpoint"]
TPU_SETTINGS = {
    "JAX_PLATFORMS": "cpu",
    "TPU_SKIP_MDS_QUERY": "1",
    "TPU_WORKER_HOSTNAMES": "localhost",
    "TPU_ACCELERATOR_TYPE": "v5litepod-8",
    "TPU_LOG_DIR": "disabled",
}

# Python then compiles only the modules that are used, and each of them once.
os.environ["PIP_COMPILE"] = "0"
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)


def run_tests(session, *arguments, require=()):
    """Runs pytest, which fails rather than skips if a module in `require` is missing."""
    required = [f"--require={module}" for module in require]
    session.run("pytest", *required, *arguments, *session.posargs)


@nox.session
def lint(session):
    """ruff, on everything."""
    session.install("ruff")
    session.run("ruff", "check", ".")
    session.run("ruff", "format", "--check", ".")


@nox.session
def types(session):
    """mypy, strictly, on the source, and on a user's file against the installed package."""
    session.install(".[hypothesis]", "mypy")
    session.run("mypy")
    session.run("mypy", "tests/typing/user.py")


@nox.session
def tests(session):
    """The tests and every example in the docs, on the newest JAX that this Python can have."""
    session.install(".", *TEST)
    run_tests(session, "-n", "auto", require=REQUIRED)


@nox.session(default=False)
def oldest(session):
    """The same on the lowest version of every dependency that pyproject.toml allows."""
    # The lowest NumPy was never built for later Pythons.
    is_late = sys.version_info >= (3, 13)
    session.install(".", *TEST, *(x for x in LOWEST if not (is_late and x.startswith("numpy"))))
    # This is about interfaces, so it spends less on examples than `tests` does. XLA's optimizer
    # stays on: without it, some processors give other bits than users get.
    session.env["JAXMETA_EXAMPLES"] = "5"
    slow = [
        "tests/package/test_examples.py",
        "tests/package/test_command_line.py",
        "tests/files/test_hub.py",
        "tests/files/test_remote.py",
        "tests/port/test_sinks.py",
        "tests/package/test_training_guide.py",
        "tests/trace/test_port_table.py",
    ]
    ignored = [f"--ignore={path}" for path in slow]
    run_tests(session, "-n", "auto", *ignored, require=[*REQUIRED, "flax.nnx"])


@nox.session(default=False)
def wheel(session):
    """The wheel runs the example outside the checkout, and a git URL installs."""
    folder = Path(session.create_tmp()).resolve()
    session.install("pip")
    session.run("python", "-m", "pip", "wheel", "--quiet", "--no-deps", "-w", folder, ".")
    (built,) = folder.glob("jaxmeta-*.whl")
    session.install(f"{built}[examples]")
    with tempfile.TemporaryDirectory() as outside, session.chdir(outside):
        shutil.copytree(ROOT / "examples", "examples")
        session.run("python", "examples/train_lm.py", "--steps", "20")
        if (ROOT / ".git").exists():
            session.install("--force-reinstall", "--no-deps", f"git+{ROOT.as_uri()}")
        session.run(
            "python", "-c", "import jaxmeta as jm; print(jm.ones(jm.TensorMeta((2,), 'bf16')))"
        )


@nox.session(default=False)
def docs(session):
    """The manual as a site. A broken link, an unlisted page or an undocumented name fails it."""
    session.install(".", *DOCS)
    # From scratch, since Sphinx would not repeat a warning about a page that has not changed.
    shutil.rmtree(ROOT / "build/site", ignore_errors=True)
    session.run("sphinx-build", "--fail-on-warning", "--conf-dir", "docs", ".", "build/site")


@nox.session(default=False)
def torch(session):
    """The tests that need PyTorch, whose usual build takes gigabytes."""
    session.install("pip")
    # By pip under any backend, since its settings may point at the small build for CPUs.
    session.run("python", "-m", "pip", "install", "torch==2.13.0")
    libraries = ["diffusers", "peft", "transformers"]
    session.install(".", *TEST, *libraries)
    run_tests(session, "-n", "auto", "-m", "torch", require=[*libraries, "torch"])


@nox.session(default=False)
def tensorflow(session):
    """The tests of the TensorFlow reader, whose extra is large."""
    session.install(".[tensorflow]", "hypothesis", "pytest")
    run_tests(session, "tests/files/test_tensorflow.py", require=["tensorflow"])


@nox.session(default=False)
def tpu(session):
    """Compiles the constructors with the real TPU compiler. It needs Linux, and no TPU."""
    session.install(".[tpu]", "hypothesis", "optax", "pytest")
    # libtpu may ask a cloud's metadata host about its machine, so it gets no network.
    unshare = ["unshare", "-n" if os.geteuid() == 0 else "-rn"]
    session.run(*unshare, "pytest", "tests/build/tpu_compile.py", env=TPU_SETTINGS, external=True)


@nox.session(default=False)
def gpu(session):
    """The tests and the benchmarks on an NVIDIA GPU. It fails if there is none."""
    session.run("nvidia-smi", "--list-gpus", external=True)
    session.install(".[cuda]", *TEST, *BENCHMARKS, "cupy-cuda13x", "torch")
    run_tests(session, "--gpu", require=["torch"])
    run_benchmarks(session)


@nox.session(default=False)
def benchmarks(session):
    """Every benchmark, or those named after `--`."""
    session.install(".", *BENCHMARKS)
    run_benchmarks(session, session.posargs)


def run_benchmarks(session, names=()):
    for script in sorted((ROOT / "benchmarks").glob("*.py")):
        if script.stem not in ("harness", "slow_stores") and (not names or script.stem in names):
            session.run("python", script)
