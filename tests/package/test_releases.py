"""What a release exported keeps working, and what it stored still opens."""

import json
import pickle

import jax
import pytest
from helpers import release_record
from helpers.paths import DATA

import jaxmeta as jm

RELEASES = sorted(path.parent for path in DATA.glob("*/interface.json"))


@pytest.fixture(params=RELEASES, ids=lambda folder: folder.name)
def release(request):
    return request.param


def stored(release, name):
    return json.loads((release / name).read_text())


needs_the_writers_jax = pytest.mark.skipif(
    jax.__version_info__ < (0, 10, 2), reason="JAX cannot unpickle a later JAX's PartitionSpec"
)


def test_the_first_release_is_on_record():
    assert "7d9f348" in [folder.name for folder in RELEASES]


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
    for command, flags in stored(release, "flags.json").items():
        assert flags
        assert set(flags) <= set(today[command])


def test_released_errors_keep_their_bases():
    assert issubclass(jm.MetaError, ValueError)
    assert issubclass(jm.MismatchError, jm.MetaError)
    assert issubclass(jm.ReadError, jm.MetaError)


def test_released_json_opens_and_is_written_byte_for_byte(release):
    metas = release_record.metas()
    for name, text in stored(release, "texts.json").items():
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
def test_a_pickle_made_with_another_ml_dtypes_leaves_bfloat16_usable(release, run_python, tmp_path):
    # ml_dtypes 0.5.0 gave its dtypes the flags 80, and later ones give them 64.
    today = (release / "values.pickle").read_bytes()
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
