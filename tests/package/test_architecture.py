"""What docs/architecture.md says of the source."""

import ast
import graphlib
import re
from pathlib import Path

import numpy as np

import jaxmeta as jm
from jaxmeta._files.formats import registry
from jaxmeta._files.source import Source, StoredTensor

SOURCE = Path(jm.__file__).parent
TREES = {
    path.relative_to(SOURCE).with_suffix("").parts: ast.parse(path.read_text(encoding="utf-8"))
    for path in SOURCE.rglob("*.py")
}
# The rooms that each may import, besides `_meta`.
ROOMS = {
    "_meta": set(),
    "_check": set(),
    "_files": set(),
    "_show": set(),
    "_trace": set(),
    "_quant": {"_check"},
    "_build": {"_check", "_quant"},
    "_port": {"_build", "_check", "_files"},
}


def imports_of(module):
    """The files that one imports, anywhere in it: in a function, or only for its types."""
    for node in ast.walk(TREES[module]):
        if isinstance(node, ast.ImportFrom) and node.level:
            base = (*module[: -node.level], *filter(None, (node.module or "").split(".")))
            for name in node.names:
                yield (*base, name.name) if (*base, name.name) in TREES else base


def test_no_files_import_each_other_in_a_cycle():
    graph = {module: set(imports_of(module)) for module in TREES}
    assert ("_meta", "sharding", "sharder") in graph["_meta", "tensor"]
    assert set(graphlib.TopologicalSorter(graph).static_order()) == TREES.keys()


def test_imports_point_toward_the_values():
    for module in (module for module in TREES if len(module) > 1):
        room = module[0]
        assert {other[0] for other in imports_of(module)} <= ROOMS[room] | {room, "_meta"}, module


def test_the_source_imports_itself_only_by_relative_imports():
    # The two tests above follow no others.
    for module, tree in TREES.items():
        for node in ast.walk(tree):
            if isinstance(node, ast.Import | ast.ImportFrom):
                assert not re.match(r"(from|import) jaxmeta\b", ast.unparse(node)), module


def test_only_public_jax_is_used():
    assert not [module for module, tree in TREES.items() if "jax._src" in ast.unparse(tree)]


def test_no_other_room_reaches_into_a_meta():
    classes = (jm.TensorMeta, jm.TreeMeta, jm.QuantParams, jm.OperationMeta, jm.GraphMeta)
    members = {name for cls in classes for name in (*dir(cls), *cls.__dataclass_fields__)}
    private = {name for name in members if name.startswith("_") and not name.endswith("__")}
    assert "_flat" in private
    for module, tree in TREES.items():
        used = {
            node.attr
            for node in ast.walk(tree)
            if isinstance(node, ast.Attribute) and getattr(node.value, "id", "") != "self"
        }
        assert module[0] == "_meta" or not used & private, module


def test_a_format_is_one_function_and_one_entry(tmp_path, monkeypatch):
    def read_lengths(path, _):
        lines = (line.split() for line in path.read_text().splitlines())
        return Source([StoredTensor(key, jm.TensorMeta((int(n),), "int8")) for key, n in lines])

    entry = registry.Format("lengths", ("*.len",), read_local=read_lengths, counts_in_folder=True)
    for module in ("choosing", "formats.registry"):
        monkeypatch.setattr(f"jaxmeta._files.{module}.FORMATS", [*registry.FORMATS, entry])
    (tmp_path / "model.len").write_text("h.0.w 3\n")
    for path in (tmp_path / "model.len", tmp_path):
        assert not jm.diff({"h": [{"w": np.zeros(3, "int8")}]}, jm.read(path))
