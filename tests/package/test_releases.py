"""What a release exported keeps working, and what it stored still opens."""

import json
import pickle
import re

import jax
import numpy as np
import pytest
from helpers import release_record
from helpers.paths import DATA, ROOT

import jaxmeta as jm

RELEASES = sorted(path.parent for path in DATA.glob("*/interface.json"))
PORTING_RELEASES = [folder for folder in RELEASES if folder.name != "7d9f348"]


@pytest.fixture(params=RELEASES, ids=lambda folder: folder.name)
def release(request):
    return request.param


@pytest.fixture(params=PORTING_RELEASES, ids=lambda folder: folder.name)
def porting_release(request):
    """A release that has `Rule`, `save`, `Quantized` and JSON version 2."""
    return request.param


def unpickled(release, name):
    return pickle.loads((release / f"{name}.pickle").read_bytes())


def stored(release, name):
    return json.loads((release / name).read_text())


needs_the_writers_jax = pytest.mark.skipif(
    jax.__version_info__ < (0, 10, 2), reason="JAX cannot unpickle a later JAX's PartitionSpec"
)


def test_each_release_is_on_record_and_in_the_changelog():
    names = {folder.name for folder in RELEASES}
    assert names >= {"7d9f348", "476cbce"}
    changelog = (ROOT / "CHANGELOG.md").read_text(encoding="utf-8")
    assert names == set(re.findall(r"\b[0-9a-f]{7}\b", changelog))
    assert re.search(r"^## (\S+)", changelog, re.MULTILINE)[1] == jm.__version__


def test_every_released_call_still_binds_as_it_did(release):
    today = release_record.interface()
    for name, released in stored(release, "interface.json").items():
        assert name in today
        if released is None:
            assert today[name] is None, name
            continue
        names = [parameter[0] for parameter in released]
        assert [p for p in today[name] if p[0] in names] == released, name
        for added, kind, default in (p for p in today[name] if p[0] not in names):
            assert (kind, default is None) == ("KEYWORD_ONLY", False), (name, added)


def test_every_released_flag_remains(release):
    today = release_record.flags()
    released = stored(release, "flags.json")
    assert released.keys() >= {"show", "diff"}
    for command, flags in released.items():
        assert flags
        assert set(flags) <= set(today[command])


def test_released_errors_keep_their_bases():
    assert issubclass(jm.MetaError, ValueError)
    assert issubclass(jm.MismatchError, jm.MetaError)
    assert issubclass(jm.ReadError, jm.MetaError)


def test_released_json_opens_and_is_written_byte_for_byte(release):
    metas, texts = release_record.metas(), stored(release, "texts.json")
    assert texts.keys() == metas.keys()
    for name, text in texts.items():
        assert jm.from_json(text) == metas[name], name
        assert jm.to_json(metas[name]) == text, name


@needs_the_writers_jax
def test_released_pickles_of_metas_open_whole(release):
    opened = pickle.loads((release / "values.pickle").read_bytes())
    metas = release_record.metas()
    texts = stored(release, "texts.json")
    del texts["key"]
    for name, text in texts.items():
        for value in (opened[name], pickle.loads(pickle.dumps(opened[name]))):
            assert (value, hash(value)) == (metas[name], hash(metas[name])), name
            assert jm.to_json(jax.tree.map(lambda leaf: leaf, value)) == text, name
    assert opened["tree"]["nested/1/a/1"].weak_type
    assert opened["graph"].operation("inner").outputs[0].quant == metas["quant"]
    assert not opened["quant"].scale.flags.writeable


def test_a_released_pickle_of_a_key_opens_with_the_jax_that_wrote_it(release):
    pytest.importorskip("jax._src.random.prng")
    assert pickle.loads((release / "key.pickle").read_bytes()) == release_record.metas()["key"]


@needs_the_writers_jax
def test_a_pickle_made_with_another_ml_dtypes_leaves_bfloat16_usable(run_python, tmp_path):
    # Only the first release pickled dtypes as objects, and not by name.
    # ml_dtypes 0.5.0 gave its dtypes the flags 80, and later ones give them 64.
    today = (DATA / "7d9f348/values.pickle").read_bytes()
    older = today.replace(b"K\x02K\x02K@t", b"K\x02K\x02KPt")
    assert older != today
    (tmp_path / "older").write_bytes(older)
    code = (
        "import pathlib, pickle, sys, jaxmeta as jm;"
        "print(jm.ones(pickle.loads(pathlib.Path(sys.argv[1]).read_bytes())['plain']).sum())"
    )
    assert run_python("-c", code, tmp_path / "older") == "6\n"


@needs_the_writers_jax
def test_released_pickles_of_reports_open_whole(release):
    opened = pickle.loads((release / "values.pickle").read_bytes())
    today = release_record.reports()
    assert type(opened["diff"]) is jm.Diff
    assert opened["diff"] == opened["error"].diff == today["diff"]
    assert opened["mismatch"] == today["mismatch"]
    assert type(opened["error"]) is jm.MismatchError
    assert f"{opened['diff']}\n" == f"{opened['error']}\n" == (release / "diff.txt").read_text()


def test_released_json_of_version_2_opens_and_is_written_byte_for_byte(porting_release):
    metas, texts = release_record.version_2_metas(), stored(porting_release, "texts2.json")
    assert texts.keys() == metas.keys()
    for name, text in texts.items():
        assert json.loads(text)["version"] == 2, name
        assert jm.from_json(text) == metas[name], name
        assert jm.to_json(metas[name]) == text, name


def test_released_pickles_of_bounds_and_flops_open_whole(porting_release):
    opened, metas = unpickled(porting_release, "metas"), release_record.version_2_metas()
    texts = stored(porting_release, "texts2.json")
    for name, meta in metas.items():
        assert (opened[name], hash(opened[name])) == (meta, hash(meta)), name
        assert jm.to_json(opened[name]) == texts[name], name
    assert opened["widest_bounds"].bounds == (2**63 + 1, 2**64 - 1)
    assert opened["array_bounds"].bounds[0].tolist() == [[-np.inf, 0], [1, 2]]
    assert not opened["array_bounds"].bounds[0].flags.writeable
    assert opened["counted_graph"].flops == "8*n"


def test_a_released_pickle_of_a_key_opens_with_any_jax(porting_release):
    assert unpickled(porting_release, "key") == jm.describe(jax.random.key(0))


def test_released_pickles_of_rules_open_whole_and_load(porting_release):
    opened, rules = unpickled(porting_release, "rules"), release_record.rules()
    assert opened == rules
    assert list(map(hash, opened.values())) == list(map(hash, rules.values()))
    assert (opened["affine"].scale, opened["affine"].offset) == (-0.5, 1)
    model, used = release_record.port()
    used = [opened[kind] for kind, rule in rules.items() if rule in used]
    loaded = jm.load(model, porting_release / "shards", rules=used)
    assert as_stored(loaded) == as_stored(model)


def test_released_pickles_of_quantized_open_whole(porting_release):
    opened, today = unpickled(porting_release, "containers"), release_record.containers()
    for name, container in today.items():
        assert type(opened[name]) is jm.Quantized
        assert opened[name].meta == container.meta, name
        assert jax.tree.structure(opened[name]) == jax.tree.structure(container), name
    for name, real in release_record.REAL_VALUES.items():
        assert opened[name].dequantize().tolist() == real, name
    assert opened["tree"] == jm.describe(today)


def test_released_pickles_of_newer_reports_open_whole(porting_release):
    opened = unpickled(porting_release, "reports")
    expected = {
        "values": [("ids", "values")],
        "port": [("b", "missing"), ("odd", "extra"), ("w", "shape")],
    }
    for name, faults in expected.items():
        assert sorted(mismatch[:2] for mismatch in opened[name]) == faults
        rows = [line.split()[:2] for line in str(opened[name]).splitlines()]
        assert set(faults) <= set(map(tuple, rows))


@pytest.mark.parametrize("built_in", [KeyError, ImportError, FileExistsError, OSError])
def test_released_pickles_of_errors_keep_both_their_bases(porting_release, built_in):
    error = unpickled(porting_release, "errors")[built_in.__name__]
    assert isinstance(error, jm.MetaError)
    assert isinstance(error, built_in)
    assert str(error) == f"a {built_in.__name__}"


def stored_port():
    """The tensors of `shards`, worked out from the model with NumPy alone."""
    model, _ = release_record.port()
    return {
        "h.0.w": model["w"][0].T,
        "h.1.w": model["w"][1].T,
        "h.2.w": model["w"][2].T,
        "gate": model["mlp"][:, :3].T,
        "up": model["mlp"][:, 3:].T,
        "qk": np.hstack([model["q"].reshape(3, 4), model["k"].reshape(3, 2)]).T,
        "embed": model["embed"][:4],
        "norm": (model["norm"] - 1) / -0.5,
        "layer.bias": model["layer"]["bias"],
    }


def packed(array):
    """An array's bytes in a file. Sub-byte elements are packed, the first in the lowest bits."""
    bits = {"float4": 4, "float6": 6}.get(array.dtype.name.partition("_")[0])
    if bits is None:
        return array.tobytes()
    each = np.unpackbits(array.reshape(-1, 1).view("uint8"), axis=1, bitorder="little")
    return np.packbits(each[:, :bits], bitorder="little").tobytes()


def as_stored(tree):
    """The dtype, shape and bytes that each leaf has in a file, by its dotted path."""
    tensors = {}
    for keys, leaf in jax.tree.leaves_with_path(tree):
        if isinstance(leaf, jax.Array) and jax.dtypes.issubdtype(leaf.dtype, jax.dtypes.prng_key):
            leaf = jax.random.key_data(leaf)
        array, path = np.asarray(leaf), jax.tree_util.keystr(keys, simple=True, separator=".")
        tensors[path] = array.dtype.name, array.shape, packed(array)
    return tensors


def parse_safetensors(path):
    """A file's metadata, and each tensor's dtype, shape and bytes, read without jaxmeta."""
    content = path.read_bytes()
    end = 8 + int.from_bytes(content[:8], "little")
    header, data = json.loads(content[8:end]), content[end:]
    metadata, tensors = header.pop("__metadata__"), {}
    for name, entry in header.items():
        dtype = release_record.CODES[entry["dtype"]]
        tensors[name] = dtype, tuple(entry["shape"]), data[slice(*entry["data_offsets"])]
    return metadata, tensors


CHECKPOINTS = {"state.safetensors": release_record.state, "shards": stored_port}


@pytest.mark.parametrize("name", CHECKPOINTS)
def test_a_released_checkpoint_holds_what_numpy_gives(porting_release, name):
    path, found = porting_release / name, {}
    files = sorted(path.glob("*.safetensors")) if path.is_dir() else [path]
    assert (len(files) > 1) == (name == "shards")
    for file in files:
        metadata, tensors = parse_safetensors(file)
        assert metadata == {"format": "pt", **release_record.METADATA}
        found |= tensors
    assert found == as_stored(CHECKPOINTS[name]())


@pytest.mark.parametrize("name", CHECKPOINTS)
def test_a_released_checkpoint_loads_whole_as_it_is_stored(porting_release, name):
    path = porting_release / name
    assert as_stored(jm.load(jm.read(path), path, xp=np)) == as_stored(CHECKPOINTS[name]())


def test_a_released_state_comes_back_with_its_keys_numbers_and_containers(porting_release):
    state = release_record.state()
    del state["dtypes"]  # JAX cannot hold them all.
    metas = jm.describe(state | {"step": 0, "rate": 0.0}, scalars=False)
    loaded = jm.load(metas, porting_release / "state.safetensors", subset=True)
    assert as_stored(loaded) == as_stored(state)
    assert (type(loaded["step"]), type(loaded["rate"])) == (int, float)
    assert (loaded["key"].dtype, loaded["keys"].dtype) == (state["key"].dtype, state["keys"].dtype)
    assert loaded["quantized"].dequantize().tolist() == release_record.REAL_VALUES["per_row"]


def test_released_shards_load_by_their_rules_onto_a_mesh(porting_release, auto_mesh):
    model, rules = release_record.port()
    metas = jm.describe(model).shard(auto_mesh, fsdp="model")
    loaded = jm.load(metas, porting_release / "shards", rules=rules)
    assert loaded["layer"].pop("count") is None
    del model["layer"]["count"]
    assert as_stored(loaded) == as_stored(model)
    assert not loaded["w"].is_fully_replicated


def test_save_writes_the_files_and_tensors_that_the_release_did(porting_release, tmp_path):
    def contents(folder):
        files = [folder / "state.safetensors", *folder.glob("shards/*.safetensors")]
        index = (folder / "shards/model.safetensors.index.json").read_text()
        parsed = {file.name: parse_safetensors(file) for file in files}
        for metadata, _ in parsed.values():
            metadata.pop("__jaxmeta__", None)  # A release that has no notes passes over them.
        return json.loads(index), parsed

    release_record.save_checkpoints(tmp_path)
    assert contents(tmp_path) == contents(porting_release)
