"""`nox` runs all that one Python can. With CI=true it also runs the heavy sessions."""

import os
import shutil
import tempfile
from pathlib import Path

import nox

IN_CI = os.environ.get("CI") == "true"
ROOT = Path(__file__).parent
PYPROJECT = nox.project.load_toml(ROOT / "pyproject.toml")
TEST = nox.project.dependency_groups(PYPROJECT, "test")
OLDEST_JAX = ("jax==0.10.0", "jaxlib==0.10.0")

nox.options.error_on_missing_interpreters = IN_CI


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


@nox.session(python="3.12" if IN_CI else None)
def types(session):
    """mypy, strictly, on the source."""
    session.install(".[hypothesis]", "mypy")
    session.run("mypy")


@nox.session(python="3.12" if IN_CI else None)
def tests(session):
    """The tests and every example in the docs, on the newest JAX that this Python can have."""
    session.install(".", *TEST)
    run_tests(
        session, "-n", "auto", require=["flax", "equinox", "optax", "onnx", "orbax.checkpoint"]
    )


@nox.session(python="3.11" if IN_CI else None)
def oldest(session):
    """The same on the oldest JAX. CI adds PyTorch, whose usual build takes gigabytes."""
    session.install(".", *TEST, *OLDEST_JAX, *(["torch==2.13.0"] if IN_CI else []))
    run_tests(session, "-n", "auto", require=["torch"] if IN_CI else [])


@nox.session
def wheel(session):
    """The wheel runs the example outside the checkout, and a git URL installs."""
    folder = Path(session.create_tmp()).resolve()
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
def benchmarks(session):
    """Every benchmark, or those named after `--`."""
    session.install(".", *nox.project.dependency_groups(PYPROJECT, "benchmarks"))
    run_benchmarks(session, session.posargs)


def run_benchmarks(session, names=()):
    for script in sorted((ROOT / "benchmarks").glob("*.py")):
        if script.stem != "harness" and (not names or script.stem in names):
            session.run("python", script)
