"""Stops a save before each thing that it does to a file: python interrupted_saves.py FOLDER

Each save is a fork of this process, which starts no JAX backend, and is killed or refused.
"""

import collections
import itertools
import json
import os
import signal
import sys
from pathlib import Path

import numpy as np
from safetensors.numpy import load_file

import jaxmeta as jm

EVENTS = {"open", "os.mkdir", "os.rename", "os.link", "os.remove", "os.rmdir"}
OLD, NEW = ({name: np.full(4, value, "f4") for name in "abc"} for value in (1, 2))


def kill():
    os.kill(os.getpid(), signal.SIGKILL)


def refuse():
    raise OSError(28, "No space left on device")


def save(arrays, folder, files):
    path = folder / "model.safetensors" if files == "file" else folder
    limit = 48 if files == "file" else (4 - files) * 16
    jm.save(arrays, path, max_file_bytes=limit, overwrite=True)


def is_stopped(folder, files, step, fault):
    if child := os.fork():
        return os.waitpid(child, 0)[1] != 0
    steps = itertools.count()

    def hook(event, _):
        if event in EVENTS and next(steps) == step:
            fault()

    sys.addaudithook(hook)
    try:
        save(NEW, folder, files)
    finally:
        os._exit(next(steps) > step)


def as_transformers_loads(folder):
    if (folder / "model.safetensors").exists():
        return load_file(folder / "model.safetensors")
    index = json.loads((folder / "model.safetensors.index.json").read_text())
    return {key: load_file(folder / shard)[key] for key, shard in index["weight_map"].items()}


def version_of(arrays):
    (value,) = set(np.concatenate([arrays[name] for name in "abc"]))
    return {1: "old", 2: "new"}[value]


counts = collections.defaultdict(collections.Counter)
for old, new in [("file", "file"), (1, 2), (2, 1), (2, 2), (2, 3)]:
    for fault in (kill, refuse):
        folder = Path(sys.argv[1], f"{old}-{new}-{fault.__name__}")
        for step in itertools.count():
            save(OLD, folder, old)
            assert len(os.listdir(folder)) == (3 if old == 2 else 1), os.listdir(folder)
            if not is_stopped(folder, new, step, fault):
                break
            version_of(as_transformers_loads(folder))
            counts[folder.name][version_of(jm.load(OLD, folder, xp=np))] += 1
print(json.dumps(counts))
