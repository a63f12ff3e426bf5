"""Orbax: an item's folder, a step's, or a manager's root."""

import re
from pathlib import Path
from typing import Any

from jax.sharding import AbstractMesh, NamedSharding

from .._meta.dtypes import as_dtype
from .._meta.errors import ReadError, import_extra
from .._meta.paths import join
from .._meta.placement import spec_of
from .._meta.tensor import TensorMeta
from .._meta.tree import TreeMeta, as_tree
from .json.parsing import parse_file
from .json.schema import MAX_LENGTH, MAX_NESTING
from .opening import reading, require_file
from .stored import Contents, Options

_TREE_FILE, _STEP_FILE = "_METADATA", "_CHECKPOINT_METADATA"
_UNFINISHED = ".orbax-checkpoint-tmp"
_STEP_NAME = re.compile(r"(?:.*_)?(\d+)")
_PYTHON_TYPES = {"int64": int, "float64": float, "complex128": complex}


def read_folder(folder: Path, _: Options) -> Contents | None:
    tree = _read_tree(folder)
    return None if tree is None else Contents.described(tree)


def _read_tree(folder: Path) -> TreeMeta | None:
    """The tree, or `None` if this is no folder of Orbax's. Several items make a dict of them."""
    if (folder / _TREE_FILE).exists():
        _require_finished(folder)
        return as_tree(_read_item(folder))
    children = sorted(child for child in folder.iterdir() if child.is_dir())
    steps = {
        int(step[1]): c
        for c in children
        if (step := _STEP_NAME.fullmatch(c.name)) and _is_checkpoint(c)
    }
    is_root = not (folder / _STEP_FILE).exists()
    if is_root and (steps or any(_UNFINISHED in child.name for child in children)):
        latest = next(
            (steps[n] for n in sorted(steps, reverse=True) if _is_finished(steps[n])), None
        )
        if latest is None:
            raise ReadError("it holds no finished step")
        return _read_tree(latest)
    items = [child for child in children if (child / _TREE_FILE).exists()]
    if not items:
        if is_root:
            return None
        raise ReadError(f"{folder.name} holds no item with a {_TREE_FILE} file, so no arrays")
    for each in (folder, *items):
        _require_finished(each)
    trees = {item.name: _read_item(item) for item in items}
    return as_tree(trees if len(trees) > 1 else trees[items[0].name])


def _is_checkpoint(folder: Path) -> bool:
    has_own = (folder / _STEP_FILE).exists() or (folder / _TREE_FILE).exists()
    return has_own or any(folder.glob(f"*/{_TREE_FILE}"))


def _is_finished(folder: Path) -> bool:
    """Orbax renames a finished folder or, where it cannot rename, records the time."""
    record = folder / _STEP_FILE
    if _UNFINISHED in folder.resolve().name or not record.exists():
        return _UNFINISHED not in folder.resolve().name
    with reading(record):
        fields = parse_file(record)
    return isinstance(fields, dict) and fields.get("commit_timestamp_nsecs", 0) is not None


def _require_finished(folder: Path) -> None:
    if not _is_finished(folder):
        raise ReadError("its saving has not finished")


def _read_item(folder: Path) -> Any:
    with reading(folder / _TREE_FILE):
        require_file(folder / _TREE_FILE, MAX_LENGTH)
    orbax = import_extra("orbax.checkpoint", "orbax")
    from etils import epath

    try:
        # Left to its default, this option makes Orbax start a JAX backend.
        handler = orbax.PyTreeCheckpointHandler(enable_pinned_host_transfer=False)
        return _convert(handler.metadata(epath.Path(folder.resolve())).tree, "", 0)
    except ReadError:
        raise
    except Exception as error:  # Orbax passes on whatever a damaged file makes its parts raise.
        cause = f"{type(error).__name__}: {error}".split(" [")[0]
        raise ReadError(
            f"Orbax cannot read {folder.name}, which may be damaged: {cause:.300}"
        ) from error


def _convert(node: Any, path: str, depth: int) -> Any:
    if depth > MAX_NESTING:
        raise ReadError(f"it nests over {MAX_NESTING} deep")
    if isinstance(node, dict):
        children = {key: _convert(x, join(path, str(key)), depth + 1) for key, x in node.items()}
        # This is how an NNX Variable is stored.
        is_variable = list(children) == ["value"] and isinstance(children["value"], TensorMeta)
        return children["value"] if is_variable and depth else children
    if isinstance(node, list | tuple):
        return [_convert(x, join(path, str(index)), depth + 1) for index, x in enumerate(node)]
    return None if node is None else _meta(node, path)


def _meta(stored: Any, name: str) -> TensorMeta:
    kind = type(stored).__name__
    if kind == "StringMetadata":
        return TensorMeta((), "string", name=name)
    if not hasattr(stored, "shape"):
        return TensorMeta(None, None, name=name)
    if kind == "ScalarMetadata" and (python_type := _PYTHON_TYPES.get(str(stored.dtype))):
        return TensorMeta((), as_dtype(python_type), name=name, weak_type=True)
    return TensorMeta(stored.shape, stored.dtype, name=name, sharding=_sharding(stored.sharding))


def _sharding(stored: Any) -> NamedSharding | None:
    if not hasattr(stored, "partition_spec"):
        return None
    mesh = AbstractMesh(tuple(map(int, stored.shape)), tuple(stored.axis_names), stored.axis_types)
    splits = [
        (axes,) if isinstance(axes, str) else tuple(axes or ()) for axes in stored.partition_spec
    ]
    return NamedSharding(mesh, spec_of(splits))
