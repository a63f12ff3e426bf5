"""Small checkpoints whose tensors all hold one number, which tells the save that they are from."""

import json

import numpy as np
import safetensors.numpy

import jaxmeta as jm

SINGLE, INDEX = "model.safetensors", "model.safetensors.index.json"


def arrays_of(version):
    return {name: np.full(4, version, "f4") for name in "abc"}


def save(version, path, files=1, **options):
    jm.save(arrays_of(version), path, max_file_bytes=(4 - files) * 16, **options)


def version_of(arrays):
    (version,) = set(np.concatenate([arrays[name] for name in "abc"]).tolist())
    return version


def loaded_version(path):
    return version_of(jm.load(arrays_of(0), path, xp=np))


def files_in(folder):
    paths = [path for path in folder.rglob("*") if path.is_file()]
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in paths}


def version_for_transformers(files):
    """It takes the single file if there is one, and else the index. `None` if there is neither."""
    if SINGLE in files:
        return version_of(safetensors.numpy.load(files[SINGLE]))
    if INDEX not in files:
        return None
    shards = json.loads(files[INDEX])["weight_map"]
    return version_of({key: safetensors.numpy.load(files[shards[key]])[key] for key in shards})
