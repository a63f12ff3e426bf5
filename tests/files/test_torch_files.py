import argparse
import concurrent.futures
import io
import sys
import threading
import types
import warnings
import zipfile
from pathlib import Path

import jax
import numpy as np
import pytest
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

import jaxmeta as jm
from jaxmeta.__main__ import main
from jaxmeta._files.formats.preloaded import PreloadedTensor
from jaxmeta._files.opening import open_path


def rezip(path, change=lambda name, data: data, compression=zipfile.ZIP_STORED):
    with zipfile.ZipFile(path) as archive:
        members = {name: archive.read(name) for name in archive.namelist()}
    with zipfile.ZipFile(path, "w", compression) as archive:
        for name, data in reversed(members.items()):
            archive.writestr(name, change(name, data))


def views(torch):
    base = torch.arange(192.0).reshape(8, 24)
    return {
        "base": base,
        "tied": base,
        "rows": base[4:],
        "turned": base.T,
        "stepped": base[::2, 1::3],
        "permuted": base.reshape(4, 6, 8).bfloat16().permute(2, 0, 1),
        "expanded": base[1].expand(4, 24),
        "mask": (base > 50).T,
        "conjugate": (base * 1j).conj(),
        "negated": (base * 1j).conj().imag,
        "parameter": torch.nn.Parameter(base + 1),
    }


@pytest.mark.parametrize("kind", ["zip", "legacy", "rezipped", "compressed"])
def test_views_and_shared_storage_load_into_shards(torch, tmp_path, monkeypatch, auto_mesh, kind):
    monkeypatch.setattr("jaxmeta._files.formats.strided._WINDOW_BYTES", 100)
    tensors, path = views(torch), tmp_path / "no_suffix"
    torch.save(tensors, path, _use_new_zipfile_serialization=kind != "legacy")
    if kind in ("rezipped", "compressed"):
        path = path.rename(tmp_path / "m.pth")
        rezip(path, compression=zipfile.ZIP_DEFLATED * (kind == "compressed"))
    assert not jm.diff(tensors, jm.read(path))
    sharding = NamedSharding(auto_mesh, P("data", "model"))
    loaded = jm.load(jm.read(path).map(lambda meta: meta.replace(sharding=sharding)), path)
    assert {key: x.tolist() for key, x in loaded.items()} == {
        key: x.tolist() for key, x in tensors.items()
    }
    held = {x.key for x in open_path(path).tensors if isinstance(x.data, PreloadedTensor)}
    assert held == ({"conjugate", "negated"} if "zip" in kind else tensors.keys())


def test_a_training_checkpoint_gives_its_tensors_and_numbers(torch, tmp_path, capsys):
    def save(name, width):
        state = {
            "model": torch.nn.Sequential(torch.nn.Linear(2, width)).state_dict(),
            "optimizer": {"state": {0: {"step": torch.tensor(4.0)}}, "betas": (0.9, 0.99)},
            "epoch": 3,
            "empty": torch.ones(0, 2),
            "eighths": torch.ones(2).to(torch.float8_e4m3fn),
        }
        others = {"name": "run", "best": None, "dtype": torch.float16, "seed": 2**100}
        torch.save(state | others, tmp_path / name)
        return state, str(tmp_path / name)

    (state, path), (_, wider) = save("a.ckpt", 3), save("b.bin", 4)
    metas = jm.read(path)
    assert not jm.diff(state, metas)
    loaded = jm.load(metas, path)
    assert loaded["model"][0]["weight"].tolist() == state["model"]["0.weight"].tolist()
    assert (loaded["epoch"], loaded["eighths"].tolist()) == (3, [1, 1])
    assert jm.load(state, path, xp=np)["optimizer"]["betas"] == (0.9, 0.99)
    assert [main(["diff", path, x]) for x in (path, wider)] == [0, 1]
    assert "expected [3,2], found [4,2]" in capsys.readouterr().out


def test_a_lone_tensor_in_the_other_byte_order(torch, tmp_path):
    def swap(name, data):
        if name.endswith("data/0"):
            return np.frombuffer(data, "f4").byteswap().tobytes()
        return b"big" if name.endswith("byteorder") else data

    torch.save(torch.arange(3.0), path := tmp_path / "m.pt")
    rezip(path, swap)
    assert jm.load(jm.read(path), path).tolist() == [0, 1, 2]


@pytest.mark.parametrize("is_zip", [True, False])
def test_quantized_tensors_keep_their_scales(torch, tmp_path, is_zip):
    real, scales = torch.arange(6.0).reshape(2, 3), torch.tensor([0.5, 0.25])
    with warnings.catch_warnings(action="ignore"):
        tensors = {
            "whole": torch.quantize_per_tensor(real, 0.5, 3, torch.quint8),
            "rows": torch.quantize_per_channel(real, scales, torch.tensor([1, 2]), 0, torch.qint8),
        }
        torch.save(tensors, path := tmp_path / "m.pt", _use_new_zipfile_serialization=is_zip)
    metas = jm.read(path)
    codes = jm.load(metas, path)
    for key in tensors:
        assert jm.dequantize(metas[key], codes[key]).tolist() == real.tolist()


def test_tensors_without_plain_values_are_described_and_not_loaded(torch, tmp_path):
    with warnings.catch_warnings(action="ignore"):
        tensors = {"sparse": torch.eye(2).to_sparse(), "meta": torch.ones(2, 2, device="meta")}
    torch.save(tensors | {"w": torch.ones(2, 2)}, path := tmp_path / "m.pt")
    metas = jm.read(path)
    for key in tensors:
        assert metas[key].shape == (2, 2)
        with pytest.raises(jm.ReadError, match=f"m.pt: '{key}' .*{key}"):
            jm.load({key: metas[key]}, path, subset=True)
    assert jm.load({"w": metas["w"]}, path, subset=True)["w"].sum() == 4


@pytest.mark.parametrize("is_zip", [True, False])
def test_what_the_safe_loader_refuses_is_not_run(torch, tmp_path, monkeypatch, is_zip):
    class Marker:
        def __reduce__(self):
            return Path.touch, (tmp_path / "unpickled",)

    monkeypatch.setenv("TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD", "1")
    path = tmp_path / "m.pt"
    for content, protocol, cause in (Marker(), 2, "it calls for"), ({"a": 1}, 4, "pickle_protocol"):
        torch.save(content, path, pickle_protocol=protocol, _use_new_zipfile_serialization=is_zip)
        with pytest.raises(jm.ReadError, match=f"safe loader refuses it: .*{cause}") as caught:
            jm.read(path)
        assert "weights_only" not in str(caught.value)
    assert not (tmp_path / "unpickled").exists()


@pytest.mark.parametrize("is_zip", [True, False])
def test_a_refusal_names_the_classes_that_are_not_allowed(torch, tmp_path, is_zip):
    path = tmp_path / "m.pt"
    layers = [torch.nn.Linear(1, 1), torch.nn.ReLU(), torch.nn.Tanh(), argparse.Namespace()]
    torch.save(layers, path, _use_new_zipfile_serialization=is_zip)
    names = r"argparse.Namespace, \S+ReLU, \S+Tanh and 1 more"
    with pytest.raises(jm.ReadError, match=f"it calls for {names}; save only tensors"):
        jm.read(path)


def test_a_refusal_for_another_cause_quotes_the_unpickler(torch, tmp_path):
    torch.save([], path := tmp_path / "m.pt")
    appends_to_a_dict = b"\x80\x02}K\x01a."
    rezip(path, lambda name, data: appends_to_a_dict if name.endswith("data.pkl") else data)
    with pytest.raises(jm.ReadError, match="refuses it: Can only append to lists") as caught:
        jm.read(path)
    assert "weights_only" not in str(caught.value)


def test_a_tensor_from_xla_is_loaded_without_mapping(torch, tmp_path):
    class FromXla:
        def __reduce__(self):
            rebuild = torch._utils._rebuild_device_tensor_from_cpu_tensor
            return rebuild, (torch.arange(3.0), torch.float32, "xla:0", False)

    torch.save({"w": FromXla()}, path := tmp_path / "m.pt")
    assert jm.load(jm.read(path), path)["w"].tolist() == [0, 1, 2]


def test_a_file_that_cannot_be_mapped_is_read_whole(torch, tmp_path, monkeypatch):
    def refuse(*args):
        raise RuntimeError("No such device")

    torch.save({"w": torch.arange(3.0)}, path := tmp_path / "m.pt")
    monkeypatch.setattr(torch.UntypedStorage, "from_file", refuse)
    assert jm.load(jm.read(path), path)["w"].tolist() == [0, 1, 2]


def test_a_damaged_archive_is_not_read_whole(torch, tmp_path, monkeypatch):
    def load(*args, mmap, **options):
        assert mmap, "the whole file is being read"
        return real_load(*args, mmap=mmap, **options)

    torch.save(torch.ones(9), path := tmp_path / "m.pt")
    rezip(path, lambda name, data: data.replace(b"K\x09\x85", b"K\x0a\x85"))
    real_load = torch.load
    monkeypatch.setattr(torch, "load", load)
    with pytest.raises(jm.ReadError, match="header is wrong: RuntimeError"):
        jm.read(path)


def test_tensors_in_an_object_that_the_user_allows_are_seen(torch, tmp_path):
    torch.save({"args": argparse.Namespace(w=torch.ones(2))}, path := tmp_path / "m.pt")
    with pytest.raises(jm.ReadError, match="calls for argparse.Namespace"):
        jm.read(path)
    with torch.serialization.safe_globals([argparse.Namespace]):
        assert jm.read(path)["args/w"].shape == (2,)


@pytest.mark.parametrize("is_zip", [True, False])
def test_truncation_is_refused(torch, tmp_path, is_zip):
    torch.save(torch.ones(99), path := tmp_path / "m.pt", _use_new_zipfile_serialization=is_zip)
    whole = path.read_bytes()
    for size in range(len(whole) - 1, 20, -23):
        path.write_bytes(whole[:size])
        with pytest.raises(jm.ReadError, match="m.pt: .*(truncated|refuses)"):
            jm.read(path)


@pytest.mark.parametrize("compression", [zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED])
@pytest.mark.parametrize(
    "lie",
    [
        lambda name, data: data[:-4] if name.endswith("data/0") else data,
        lambda name, data: b"" if name.endswith("data/0") else data,
        lambda name, data: data.replace(b"K\x09\x85", b"K\x0a\x85"),
    ],
    ids=["short storage", "empty storage", "long shape"],
)
def test_a_header_that_lies_is_refused(torch, tmp_path, lie, compression):
    torch.save([torch.ones(9), torch.ones(3)], path := tmp_path / "m.pt")
    rezip(path, lie, compression)
    with pytest.raises(jm.ReadError, match="m.pt: .*header is wrong"):
        jm.read(path)


def test_containers_without_end_are_refused(torch, tmp_path, monkeypatch):
    monkeypatch.setattr("jaxmeta._files.formats.leaves.MAX_VALUES", 1000)
    endless, doubled = [], []
    endless.append(endless)
    for _ in range(50):
        doubled = [doubled, doubled]
    for content, cause in (endless, "nests over 64"), (doubled, "over 1,000 values"):
        torch.save(content, tmp_path / "m.pt")
        with pytest.raises(jm.ReadError, match=cause):
            jm.read(tmp_path / "m.pt")


@pytest.mark.parametrize(
    ("members", "cause"),
    [
        (["m/data.pkl"], r"PyTorch 2.10 or later, found 2.9.1\+cpu"),
        (["m/data.pkl", "m/constants.pkl"], "TorchScript"),
        (["m/other"], "no data.pkl"),
        ([], "Git LFS pointer"),
    ],
)
def test_refusals_that_come_before_any_unpickling(tmp_path, monkeypatch, members, cause):
    monkeypatch.setitem(sys.modules, "torch", types.SimpleNamespace(__version__="2.9.1+cpu"))
    with zipfile.ZipFile(path := tmp_path / "m.pt", "w") as archive:
        for name in members:
            archive.writestr(name, b"")
    if not members:
        path.write_bytes(b"version https://git-lfs")
    with pytest.raises(jm.MetaError, match=cause):
        jm.read(path)


def test_third_party_files_load_as_pytorch_reads_them(torch, third_party):
    folder = third_party[0].parent / "checkpoints/torch"
    with pytest.raises(jm.ReadError, match="pickle_protocol"):
        jm.read(refused := folder / "tensor_float32_proto4_zip.pt")
    paths = set(folder.iterdir()) - {refused}
    assert paths
    for path in paths:
        saved = torch.load(path, weights_only=True)
        assert not jm.diff(saved, jm.read(path))
        assert not jm.diff(jm.read(path), jm.load(jm.read(path), path, xp=np))
        same = jax.tree.map(
            lambda a, b: torch.equal(a, b) if torch.is_tensor(a) else a == b,
            saved,
            jm.load(saved, path, xp=torch),
        )
        assert jax.tree.all(same), path


def test_a_view_of_odd_sizes_is_read_in_unequal_halves(torch, tmp_path, monkeypatch):
    monkeypatch.setattr("jaxmeta._files.formats.strided._WINDOW_BYTES", 16)
    turned = torch.arange(35.0).reshape(5, 7).T
    torch.save({"w": turned}, tmp_path / "m.pt")
    assert jm.load(jm.read(tmp_path / "m.pt"), tmp_path / "m.pt")["w"].tolist() == turned.tolist()


def test_storages_that_pytorch_did_not_map_are_not_looked_for_in_the_file(
    torch, tmp_path, monkeypatch
):
    tensors = {f"w{n}": torch.full((2,), n) for n in range(20)}
    torch.save(tensors, tmp_path / "m.pt")
    load = torch.load
    monkeypatch.setattr(
        torch, "load", lambda path, **options: load(path, **options | {"mmap": False})
    )
    assert all(isinstance(x.data, PreloadedTensor) for x in open_path(tmp_path / "m.pt").tensors)


def saved_bytes(torch, content, *, is_zip=True):
    torch.save(content, file := io.BytesIO(), _use_new_zipfile_serialization=is_zip)
    return file.getvalue()


@pytest.mark.parametrize("second_size", [4, 400])
def test_two_saves_into_one_file_give_the_first_or_are_refused(torch, tmp_path, second_size):
    path = tmp_path / "m.pt"
    for first_is_zip, second_is_zip in (False, False), (False, True), (True, False), (True, True):
        first = saved_bytes(torch, {"w": torch.ones(4)}, is_zip=first_is_zip)
        second = saved_bytes(torch, {"m": torch.full((second_size,), 9.0)}, is_zip=second_is_zip)
        path.write_bytes(first + second)
        if first_is_zip and second_is_zip:
            with pytest.raises(jm.ReadError, match="several archives|damaged"):
                jm.read(path)
        else:
            assert jm.load(jm.read(path), path)["w"].tolist() == [1] * 4


def test_bytes_may_follow_an_archive_and_not_precede_it(torch, tmp_path):
    archive = saved_bytes(torch, {"w": torch.ones(4)})
    (path := tmp_path / "m.pt").write_bytes(archive + b"signed" * 20)
    assert jm.load(jm.read(path), path)["w"].tolist() == [1] * 4
    for before in (b"#!/bin/sh\n", archive[:64]):
        path.write_bytes(before + archive)
        with pytest.raises(jm.ReadError, match="does not start as|several archives|damaged"):
            jm.read(path)


@pytest.mark.parametrize("copies", [1, 2, 3])
def test_of_a_storage_that_is_listed_twice_pytorchs_choice_counts(torch, tmp_path, copies):
    torch.save({"w": torch.ones(4)}, path := tmp_path / "m.pt")
    with zipfile.ZipFile(path, "a") as archive, warnings.catch_warnings(action="ignore"):
        for copy in range(copies):
            archive.writestr("m/data/0", np.full(4, 9 + copy, "float32").tobytes())
    expected = torch.load(path, weights_only=True)["w"].tolist()
    assert jm.load(jm.read(path), path)["w"].tolist() == expected


def test_reading_on_several_threads_changes_no_warning_filter(torch, tmp_path, monkeypatch):
    def load(*args, **options):
        both_are_loading.wait(timeout=60)
        seen.append(list(warnings.filters))
        return real_load(*args, **options)

    torch.save({"w": torch.ones(4)}, path := tmp_path / "m.pt")
    both_are_loading, real_load, seen = threading.Barrier(2), torch.load, []
    monkeypatch.setattr(torch, "load", load)
    before = list(warnings.filters)
    with concurrent.futures.ThreadPoolExecutor(2) as pool:
        list(pool.map(jm.read, [path] * 2))
    assert [*seen, warnings.filters] == [before] * 3


def test_pytorchs_own_warnings_fail_no_read(torch, tmp_path):
    torch.save({"w": torch.ones(4)}, path := tmp_path / "m.pt", pickle_protocol=3)
    before = list(warnings.filters)
    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        assert {metas["w"].shape for metas in pool.map(jm.read, [path] * 16)} == {(4,)}
    assert warnings.filters == before


@pytest.mark.parametrize("kind", ["zip", "legacy", "NumPy 1"])
def test_the_classes_that_a_refusal_lists_let_the_file_load(torch, tmp_path, kind):
    state = {
        "args": argparse.Namespace(rate=0.5),
        "f1": np.float32(0.25),
        "counts": np.arange(3, dtype="int16"),
        "name": np.str_("run"),
    }
    torch.save(state, path := tmp_path / "m.pth", _use_new_zipfile_serialization=kind != "legacy")
    if kind == "NumPy 1":
        rezip(path, lambda name, data: data.replace(b"numpy._core", b"numpy.core"))
    with pytest.raises(jm.ReadError, match="calls for argparse.Namespace.*safe_globals") as caught:
        jm.read(path)
    advice = str(caught.value).partition("inside: with ")[2]
    with eval(advice, {"torch": torch, "numpy": np, "argparse": argparse}):
        loaded = jm.load(jm.read(path), path)
    assert (loaded["args"]["rate"], loaded["f1"]) == (0.5, 0.25)
    assert loaded["counts"].tolist() == [0, 1, 2]


@pytest.mark.parametrize("name", [b"posix\ngetpid", b"a.b]);print([c\nd"])
def test_what_cannot_be_allowed_is_not_advised(torch, tmp_path, name):
    torch.save([], path := tmp_path / "m.pt")
    pickled = b"\x80\x02c" + name + b"\n."
    rezip(path, lambda member, data: pickled if member.endswith("data.pkl") else data)
    with pytest.raises(jm.ReadError, match="it calls for .*as a state_dict$"):
        jm.read(path)
