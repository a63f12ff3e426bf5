"""A new place is one class and one entry, as docs/architecture.md says."""

import contextlib
import io

import numpy as np
from helpers.ports import assert_same_bits

import jaxmeta as jm
from jaxmeta._files.places import registry
from jaxmeta._files.places.folder import Folder, Location
from jaxmeta._files.source import RANDOM


class BytesFile:
    access = RANDOM

    def __init__(self, path, content):
        self.path, self.size, self._content = path, len(content), content

    def read_range(self, offset, count):
        return self._content[offset : offset + count]

    def open(self):
        return contextlib.closing(io.BytesIO(self._content))


class DictFolder(Folder):
    def __init__(self, contents):
        self._contents = contents

    def names(self):
        return sorted(self._contents)

    def has(self, name):
        return name in self._contents

    def address_of(self, name):
        return f"dict:{name}"

    def file(self, name):
        return BytesFile(self.address_of(name), self._contents[name])


def test_shards_load_from_a_new_place(tmp_path, monkeypatch, auto_mesh):
    stored = {
        name: np.arange(64, dtype="float32").reshape(8, 8) * len(name) for name in ("a", "bb")
    }
    jm.save(stored, tmp_path, max_file_bytes=1)
    folder = DictFolder({file.name: file.read_bytes() for file in tmp_path.iterdir()})

    def locate(address):
        return Location(folder, None) if address == "dict:" else None

    monkeypatch.setattr(registry, "PLACES", [locate, *registry.PLACES])
    assert jm.read("dict:") == jm.read(tmp_path)
    assert_same_bits(jm.load(jm.describe(stored).shard(auto_mesh, fsdp="data"), "dict:"), stored)
