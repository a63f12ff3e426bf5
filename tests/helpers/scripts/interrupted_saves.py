"""Stops a save before each thing that it does to a file: python interrupted_saves.py FOLDER

A save is refused, or it is killed in a fork of this process, which starts no JAX backend.
"""

import collections
import contextlib
import itertools
import json
import os
import shutil
import signal
import sys
from pathlib import Path

sys.path.append(str(Path(__file__).parents[2]))
from helpers.saves import files_in, loaded_version, save, version_for_transformers

import jaxmeta as jm

EVENTS = {"open", "os.mkdir", "os.rename", "os.link", "os.remove", "os.rmdir", "os.listdir"}
# A kill loses nothing that was written, so there is no need to wait for the disk.
os.fsync = lambda _: None


def kill():
    os.kill(os.getpid(), signal.SIGKILL)


def refuse():
    raise OSError(28, "No space left on device")


def save_as(version, folder, files, **options):
    if files == "file":
        save(version, folder / "model.safetensors", **options)
    else:
        save(version, folder, files, **options)


def hook(event, arguments):
    if event not in EVENTS or not armed:
        return
    steps, step, fault = armed
    # The folder is the same before and after it is read, so a kill there would show nothing new.
    is_look = event == "os.listdir" or (event == "open" and not arguments[2] & os.O_CREAT)
    if not (is_look and fault is kill) and next(steps) == step:
        fault()


def is_stopped(folder, files, step, fault):
    if fault is kill and (child := os.fork()):
        return os.waitpid(child, 0)[1] != 0
    steps = itertools.count()
    armed[:] = steps, step, fault
    with contextlib.suppress(jm.MetaError):
        save_as(2, folder, files, overwrite=True)
    armed.clear()
    if fault is kill:
        os._exit(0)
    return next(steps) > step


armed = []
sys.addaudithook(hook)
counts = collections.defaultdict(collections.Counter)
for old, new in [(None, 1), (None, 2), ("file", "file"), (1, 2), (2, 1), (2, 2)]:
    for fault in (kill, refuse):
        folder = Path(sys.argv[1], f"{old}-{new}-{fault.__name__}")
        for step in itertools.count():
            shutil.rmtree(folder, ignore_errors=True)
            if old:
                save_as(1, folder, old)
            if not is_stopped(folder, new, step, fault):
                break
            version = version_for_transformers(files_in(folder))
            if old or version:
                assert loaded_version(folder) == version
            counts[folder.name]["new" if version == 2 else "old"] += 1
            # The next save needs leave to replace only a whole checkpoint, and clears the rest.
            save_as(3, folder, new, overwrite=version is not None)
            assert loaded_version(folder) == 3
            assert len(os.listdir(folder)) == (3 if new == 2 else 1), os.listdir(folder)
print(json.dumps(counts))
