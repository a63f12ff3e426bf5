"""Any part of a stored tensor is read as NumPy would slice the whole."""

import contextlib
import itertools
import json
import os
import struct
import time
import types

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import jaxmeta as jm
from jaxmeta._files.opening import open_path
from jaxmeta._meta.dtypes import BY_SAFETENSORS


def read_part(path, key, box):
    (entry,) = (entry for entry in open_path(path).tensors if entry.key == key)
    out = np.empty([stop - start for start, stop in box], entry.meta.dtype)
    with entry.data.open() as read:
        read(box, out)
    return out


def boxes_in(shape):
    ends = [st.lists(st.integers(0, size), min_size=2, max_size=2).map(sorted) for size in shape]
    return st.tuples(*(pair.map(tuple) for pair in ends))


@pytest.mark.parametrize("code", BY_SAFETENSORS)
@given(box=boxes_in((3, 4, 5)))
def test_a_part_of_any_safetensors_dtype(tmp_path_factory, code, box):
    meta = jm.TensorMeta((3, 4, 5), BY_SAFETENSORS[code])
    data = np.random.default_rng(0).integers(2 if code == "BOOL" else 256, size=meta.nbytes)
    data = data.astype(np.uint8).tobytes()
    header = {
        "z": {"dtype": "U8", "shape": [3], "data_offsets": [0, 3]},
        "x": {"dtype": code, "shape": [3, 4, 5], "data_offsets": [3, 3 + len(data)]},
    }
    text = json.dumps(header).encode()
    path = tmp_path_factory.getbasetemp() / "part.safetensors"
    path.write_bytes(struct.pack("<Q", len(text)) + text + b"abc" + data)
    expected = jm.from_data(meta, data, xp=np)[tuple(slice(*ends) for ends in box)]
    assert read_part(path, "x", box).tobytes() == expected.tobytes()


@pytest.mark.parametrize("save", [np.save, np.savez, np.savez_compressed])
@given(
    box=boxes_in((3, 4, 5)),
    order=st.sampled_from("CF"),
    dtype=st.sampled_from(["<i4", ">f8", ">c8"]),
)
def test_a_part_of_numpys_files(tmp_path_factory, save, box, order, dtype):
    whole = np.arange(60).reshape(3, 4, 5).astype(dtype, order=order)
    path = tmp_path_factory.getbasetemp() / ("part.npy" if save is np.save else "part.npz")
    save(path, whole)
    found = read_part(path, "" if save is np.save else "arr_0", box)
    np.testing.assert_array_equal(found, whole[tuple(slice(*ends) for ends in box)])


@pytest.mark.parametrize("name", ["m.npz", "compressed.npz", "m.safetensors", "m.msgpack"])
def test_tensors_that_are_open_together_keep_their_own_places(tmp_path, name):
    whole = dict(zip("abc", np.arange(3 * 2**15, dtype="int32").reshape(3, -1), strict=True))
    path = tmp_path / name
    if name.endswith("npz"):
        (np.savez if name == "m.npz" else np.savez_compressed)(path, **whole)
    elif name.endswith("msgpack"):
        path.write_bytes(pytest.importorskip("flax.serialization").msgpack_serialize(whole))
    else:
        jm.save(whole, path)
    with contextlib.ExitStack() as stack:
        reads = {x.key: stack.enter_context(x.data.open()) for x in open_path(path).tensors}
        assert reads.keys() == whole.keys()
        for start, (key, read) in itertools.product((0, 10_000, 20_000, 5), reads.items()):
            out = np.empty(100, "int32")
            read(((start, start + 100),), out)
            np.testing.assert_array_equal(out, whole[key][start : start + 100])


def test_a_file_that_changed_since_its_header_is_refused(tmp_path):
    np.save(tmp_path / "x.npy", np.ones(4))
    (entry,) = open_path(tmp_path / "x.npy").tensors
    np.save(tmp_path / "x.npy", np.zeros(4))
    os.utime(tmp_path / "x.npy", ns=(0, 0))
    with pytest.raises(jm.ReadError, match="x.npy: it changed"), entry.data.open() as read:
        read(((0, 4),), np.empty(4))


def test_a_bool_that_is_neither_0_nor_1_is_refused(tmp_path):
    np.save(tmp_path / "x.npy", np.uint8([0, 1, 2]).view(bool))
    with pytest.raises(jm.ReadError, match="x.npy: .*bool"):
        read_part(tmp_path / "x.npy", "", ((0, 3),))


@pytest.fixture
def opened(tmp_path):
    """The path of a file whose header has been read, and a function that reads its values."""
    path = tmp_path / "x.npy"
    np.save(path, np.ones(4))
    time.sleep(0.03)  # The file system's clock must tick.
    (entry,) = open_path(path).tensors

    def read_values():
        out = np.empty(4)
        with entry.data.open() as read:
            read(((0, 4),), out)
        return out.tolist()

    return path, read_values


@pytest.mark.parametrize("name", ["x.npy", "other.npy"])
def test_a_file_that_is_replaced_with_the_same_size_and_time_is_refused(opened, name):
    path, read_values = opened
    before = path.stat()
    np.save(path.with_name(name), np.zeros(4))
    os.utime(path.with_name(name), ns=(before.st_atime_ns, before.st_mtime_ns))
    path.with_name(name).replace(path)
    with pytest.raises(jm.ReadError, match="x.npy: it changed"):
        read_values()


@pytest.mark.parametrize("change", [lambda x: x.chmod(0o400), lambda x: os.link(x, f"{x}.twin")])
def test_a_new_mode_or_link_is_no_change(opened, change):
    path, read_values = opened
    change(path)
    assert read_values() == [1] * 4


def test_a_mount_may_give_a_file_another_number(opened, monkeypatch):
    path, read_values = opened
    status = path.stat()
    fields = {name: getattr(status, name) for name in dir(status) if name.startswith("st_")}
    with monkeypatch.context() as patch:
        patch.setattr(os, "fstat", lambda _: types.SimpleNamespace(**fields | {"st_ino": 1}))
        assert read_values() == [1] * 4
