"""What docs/architecture.md says of the source."""

import ast
import collections
import graphlib
import re
from pathlib import Path

import numpy as np

import jaxmeta as jm
from jaxmeta._files.formats import registry
from jaxmeta._files.source import Source, StoredTensor

SOURCE = Path(jm.__file__).parent
TEXTS = {
    path.relative_to(SOURCE).with_suffix("").parts: path.read_text(encoding="utf-8")
    for path in SOURCE.rglob("*.py")
}
TREES = {module: ast.parse(text) for module, text in TEXTS.items()}
# The rooms that each may import, besides `_meta`.
ROOMS = {
    "_meta": set(),
    "_check": set(),
    "_files": set(),
    "_show": set(),
    "_trace": {"_build", "_check", "_files", "_port", "_show"},
    "_quant": {"_check"},
    "_build": {"_check", "_quant"},
    "_port": {"_build", "_check", "_files", "_quant"},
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


def any_per_thousand_lines(texts):
    """How often the word `Any` occurs, imports included, in 1,000 lines that are not blank."""
    text = "\n".join(texts)
    lines = [line for line in text.splitlines() if line.strip()]
    return 1000 * len(re.findall(r"\bAny\b", text)) / len(lines)


def test_any_is_rare():
    example = "from typing import Any\n\nx: dict[Any, Any]\ny: AnyStr\n\nz = any(x)\n"
    assert any_per_thousand_lines([example]) == 750
    assert any_per_thousand_lines(TEXTS.values()) < 25


def classes_in(trees):
    return [node for tree in trees for node in ast.walk(tree) if isinstance(node, ast.ClassDef)]


def repeated_class_names(trees):
    counts = collections.Counter(cls.name for cls in classes_in(trees))
    return sorted(name for name, count in counts.items() if count > 1)


def test_a_name_belongs_to_one_class():
    example = ["class Gap: ...\nclass Slot: ...", "def f():\n    class Gap: ..."]
    assert repeated_class_names(map(ast.parse, example)) == ["Gap"]
    assert repeated_class_names(TREES.values()) == []


def attributes_set_by(code):
    """The attributes of `self` that a method or a class sets, as a frozen class does too."""
    names = set()
    for node in ast.walk(code):
        if isinstance(node, ast.Attribute | ast.Subscript) and isinstance(node.ctx, ast.Store):
            target = r"self\.(\w+)|(?:vars\(self\)|self\.__dict__)\['(\w+)'\]"
            if match := re.fullmatch(target, ast.unparse(node)):
                names.add(match[1] or match[2])
        elif isinstance(node, ast.Call):
            if ast.unparse(node.func) in ("vars(self).update", "self.__dict__.update"):
                names.update(keyword.arg for keyword in node.keywords if keyword.arg)
            elif match := re.match(
                r"(?:setattr|object\.__setattr__)\(self, '(\w+)'", ast.unparse(node)
            ):
                names.add(match[1])
    return names


def initial_attributes(cls, classes):
    """What a new instance has: from `__init__`, a dataclass's field, a default or a base class."""
    is_dataclass = any("dataclass" in ast.unparse(decorator) for decorator in cls.decorator_list)
    names = set()
    for node in cls.body:
        if isinstance(node, ast.FunctionDef) and node.name in ("__init__", "__post_init__"):
            names |= attributes_set_by(node)
        elif isinstance(node, ast.AnnAssign) and (node.value or is_dataclass):
            names.add(ast.unparse(node.target))
        elif isinstance(node, ast.Assign):
            names.update(map(ast.unparse, node.targets))
    bases = {ast.unparse(base).partition("[")[0] for base in cls.bases}
    for other in classes:
        if other.name in bases and other is not cls:
            names |= initial_attributes(other, classes)
    return names


def late_attributes(trees):
    classes, late = classes_in(trees), []
    for cls in classes:
        for name in attributes_set_by(cls) - initial_attributes(cls, classes):
            late.append(f"{cls.name}.{name}")
    return sorted(late)


LATE_EXAMPLE = """
class Base:
    def __init__(self):
        self.inherited = 0

class Saver(Base):
    only_declared: int
    default = None

    def __init__(self):
        self.early = 0

    def plan(self):
        self.early, self.unpacked = self.inherited, self.default = 1, 2
        self.only_declared = 3
        vars(self)["stored"] = 4
        vars(self).update(updated=5)
        object.__setattr__(self, "frozen", 6)
"""


def test_no_attribute_is_first_set_outside_init():
    late = ["frozen", "only_declared", "stored", "unpacked", "updated"]
    assert late_attributes([ast.parse(LATE_EXAMPLE)]) == [f"Saver.{name}" for name in late]
    assert late_attributes(TREES.values()) == []


def files_that_know_flaxs_value_key(texts):
    return [module for module, text in texts.items() if re.search(r"/value\b", text)]


def test_one_file_knows_flaxs_value_key():
    example = {"knows": 'path.removesuffix("/value")', "does_not": "# See docs/values.md."}
    assert files_that_know_flaxs_value_key(example) == ["knows"]
    assert files_that_know_flaxs_value_key(TEXTS) == [("_meta", "spellings")]
