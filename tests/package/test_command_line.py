import os
import subprocess
import sys

import numpy as np
import pytest
from helpers.paths import DATA
from helpers.processes import python_environment
from safetensors.numpy import save_file

import jaxmeta as jm
from jaxmeta.__main__ import main

GRAPH = str(DATA / "version1.json")
LONG_NAME = "żółw[red]\x1b[2J" + "x" * 300


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    save_file({"h.0.w": np.ones((1024, 4), "f4"), "h.1.w": np.ones((3,), "f4")}, "a.safetensors")
    save_file({"g.0.w": np.ones((1024, 4), "f2"), "g.1.w": np.ones((3,), "f4")}, "b.safetensors")


@pytest.fixture
def run(capsys):
    def run(*arguments):
        status = main(arguments)
        output = capsys.readouterr()
        return status, output.err if status == 2 else output.out

    return run


def test_show_prints_a_table_or_json(run):
    assert run("show", "a.safetensors") == (0, f"{jm.summary(jm.read('a.safetensors'))}\n")
    assert "h/*" in run("show", "a.safetensors", "--depth", "1")[1]
    assert jm.from_json(run("show", "a.safetensors", "--json")[1]) == jm.read("a.safetensors")


def test_show_folds_and_sorts(run):
    layer = {"b": np.zeros(2, "int8"), "w": np.zeros(8, "int8")}
    jm.save({"h": [layer] * 12}, "deep.safetensors")
    rows = run("show", "deep.safetensors", "--fold", "--sort", "bytes")[1].splitlines()
    assert [row.split()[0] for row in rows[2:4]] == ["h/{0..11}/w", "h/{0..11}/b"]


def test_fsdp_gives_the_bytes_per_device(run):
    text = run("show", "a.safetensors", "--fsdp", "8")[1]
    assert next(line for line in text.splitlines() if line.startswith("total")).endswith("2.0 KiB")
    assert "replicated: h/1/w (12 B)" in text


def test_a_graph_shows_its_ends_and_its_operations(run):
    assert run("show", GRAPH)[1].startswith("input x: bfloat16[batch,2*seq + 1,?,...]\n")
    assert "Loop" in run("show", GRAPH, "--ops")[1]
    assert jm.from_json(run("show", GRAPH, "--json")[1]) == jm.read_graph(GRAPH)


@pytest.mark.parametrize(
    ("options", "status"),
    [
        ("", 1),
        ("--rename g=h", 1),
        ("--rename g=h --ignore dtype", 0),
        ("--rename g=h --skip */0/*", 0),
        ("--ignore missing,extra", 0),
        ("--ignore missing --subset --strict", 0),
        ("--rename g.0=h.0 --skip h.0.* --skip ?.1.w", 0),
    ],
)
def test_diff_takes_diffs_options(run, options, status):
    found, text = run("diff", "a.safetensors", "b.safetensors", *options.split())
    assert (found, text == "no differences\n") == (status, not status)


@pytest.mark.parametrize(
    "line",
    [
        "show absent",
        "show a.safetensors --ops",
        "show a.safetensors --depth -1",
        "show a.safetensors --fold --json",
        "show a.safetensors --sort bytes --json",
        "show a.safetensors --fsdp 0",
        "show a.safetensors --fsdp 99999999999 --json",
        "show a.safetensors --signature x",
        "diff a.safetensors absent",
        "diff a.safetensors b.safetensors --ignore shapes",
        "diff a.safetensors b.safetensors --rename g",
    ],
)
def test_a_mistake_is_one_line_and_status_2(run, line):
    status, text = run(*line.split())
    assert (status, text.count("\n"), text[:9]) == (2, 1, "jaxmeta: ")


def test_a_pipe_gets_whole_plain_names_and_no_backend_starts(run_python):
    save_file({LONG_NAME: np.ones(8)}, "c.safetensors")
    settings = {"JAX_PLATFORMS": "none", "PYTHONIOENCODING": "ascii", "COLUMNS": "40"}
    text = run_python("-m", "jaxmeta", "show", "c.safetensors", "--fsdp", 4, **settings)
    assert "[red]\\x1b[2J" + "x" * 300 in text
    assert "\x1b" not in text
    assert "key<fry>" in run_python("-m", "jaxmeta", "show", GRAPH, **settings)


def test_a_terminal_gets_a_progress_bar_and_a_closed_pipe_no_traceback():
    pty = pytest.importorskip("pty")
    os.mkdir("shards")
    for index in (1, 2):
        save_file({f"w{index}": np.ones(1)}, f"shards/m-0000{index}-of-00002.safetensors")
    screen, terminal = pty.openpty()
    command = [sys.executable, "-m", "jaxmeta", "show", "shards"]
    environment = python_environment(TERM="xterm")
    with subprocess.Popen(
        command, stdout=subprocess.PIPE, stderr=terminal, env=environment
    ) as process:
        process.stdout.close()
    shown = os.read(screen, 2**16)
    os.close(screen)
    os.close(terminal)
    assert process.returncode == 0
    assert b"reading shards" in shown
    assert b"Error" not in shown


def test_rename_strips_a_prefix(run):
    save_file({"model.h.0.w": np.ones((1024, 4), "f4")}, "c.safetensors")
    assert (
        run("diff", "a.safetensors", "c.safetensors", "--rename", "model.=", "--skip", "h/1/*")[0]
        == 0
    )


def test_what_was_not_compared_is_said(capsys):
    np.save("objects.npy", np.array([None]))
    np.savez("empty.npz")
    for name, warning in [("objects.npy", "no dtype for 1"), ("empty.npz", "nothing was compared")]:
        assert main(["diff", name, name]) == 0
        assert warning in capsys.readouterr().err


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="it needs a full device")
def test_a_failed_write_is_not_taken_for_a_difference():
    command = [sys.executable, "-m", "jaxmeta", "diff", "a.safetensors", "a.safetensors"]
    with open("/dev/full", "w") as full:
        done = subprocess.run(
            command, stdout=full, stderr=subprocess.PIPE, env=python_environment()
        )
    assert (done.returncode, done.stderr.count(b"\n")) == (2, 1)
