"""`save`."""

import dataclasses
import hashlib
import json
import math
import os
import warnings
from collections.abc import Iterable, Mapping

from ..._files.journal import SUFFIX
from ..._meta.arrays import is_concrete
from ..._meta.errors import MetaError, locating, printable
from ..._meta.processes import Team
from ..._meta.shapes import as_int
from ..._meta.tree import TreeMeta
from ..._meta.types import PyTree
from ..in_memory import current_value
from ..moving.progress import require_progress
from ..rules.rule import Rule, parsed_rules
from ..user_tree import UserTree, flatten_arrays
from .destination import Destination
from .layout import as_metadata
from .like import Like, open_like
from .names import FileNames, as_stem
from .padding import warn_of_dropped_padding
from .plan import SavePlan, plan_save
from .schedule import schedule_saving
from .shards import held_by_one
from .stems import ADAPTERS, MODEL, choose_stem
from .storing import store


def save(
    arrays: PyTree,
    path: str | os.PathLike[str],
    *,
    rules: Iterable[Rule] = (),
    like: TreeMeta | str | os.PathLike[str] | None = None,
    name: str | None = None,
    decode: bool | None = None,
    max_file_bytes: int = 5 * 10**9,
    metadata: Mapping[str, str] | None = None,
    overwrite: bool = False,
    progress: bool | None = None,
) -> None:
    """Writes plain safetensors, by the rules that `load` takes, run backwards.

    Whenever it stops, the old checkpoint or the new one is whole. Where the arrays span several
    processes, each must make the call, and the files are dealt among them in a folder they share.

    Args:
        arrays: A tree or mapping of JAX, NumPy or PyTorch arrays. A PRNG key is its uint32 data.
        path: One file if it ends in `.safetensors`, or else a folder as Hugging Face lays it out.
            It is local, or any URL that fsspec writes.
        rules: How the stored tensors relate to the model's. A tensor that no `Rule` matches is
            saved under its own keys, joined by dots.
        like: A checkpoint whose names, dtypes and unpadded sizes this one is to have. Its path
            makes a revision, which also has its files' stem, the tensors and rows that the rules
            leave out, and the small files beside it. What `read` gave for it brings none of those.
        name: The stem of a folder's files, such as `"adapter_model"`. `None` is that of `like`'s
            files, or else `"model"`. Over a peft or diffusers folder with the same tensors, it is
            that folder's.
        decode: `True` makes a revision in floats of a quantized `like`, with a config that says so.
        max_file_bytes: The most bytes of tensors in one of a folder's files.
        metadata: Text for each file's header, which `read(path, metadata=True)` gives back.
        overwrite: Whether weights that exist are replaced, and files that a revision brings.
        progress: Whether to show a bar. `None` shows one for long work, in a terminal or notebook.

    Returns:
        Nothing.

    Raises:
        MismatchError: The arrays do not fit the rules or `like`. It lists every fault.
        MetaError: Weights exist, safetensors lacks a dtype, a value does not fit its stored dtype,
            or tied or repeated copies differ. So too if the folder's own tool would still open
            older weights. A failure of the disk or the store, or another save to the same path, is
            an `OSError` too.

    >>> rules = [jm.Rule("h.{l}.weight", "kernels", "o i -> l i o")]
    >>> jm.save({"kernels": jnp.ones((2, 3, 4))}, "tuned", rules=rules)
    >>> print(jm.read("tuned")["h/1/weight"])
    h.1.weight: float32[4,3]
    """
    require_progress(progress)
    if not isinstance(overwrite, bool):
        raise TypeError(f"overwrite is a bool, found {overwrite!r}")
    destination = Destination(path)
    tree = _with_current_values(flatten_arrays(arrays))
    team = Team(array.sharding for array in tree.values.values() if is_concrete(array))
    in_one_process = held_by_one(tree.values, team)

    with team.in_step(), destination.writing():
        limit: float = _as_byte_count(max_file_bytes)
        original = open_like(like, decode)
        names = _wanted_names(destination, name, original)
        if suffix := destination.misleading_suffix:
            message = (
                f"{destination.address} will be a folder of safetensors, and no {suffix} file; "
                f"for one file, end the path in {SUFFIX}"
            )
            warnings.warn(printable(message), stacklevel=2)
        if destination.is_one_file or names.stem in ADAPTERS:
            limit = math.inf
        parsed, header_text = parsed_rules(rules), as_metadata(metadata, original.metadata)
        plan = plan_save(tree, parsed, original, limit, header_text, in_one_process)
        single = names.single
        if team.is_leader:
            single = _single_in(destination, names, plan, original, is_given=name is not None)
    if not team.all_agree(json.dumps([plan.digest, names.single])):
        raise MetaError("the processes were given different tensors, rules or options to save")
    names = FileNames(json.loads(team.from_leader(json.dumps(single))))

    with team.in_step():
        if names.stem in ADAPTERS and len(plan.files) > 1:
            plan = plan_save(tree, parsed, original, math.inf, header_text, in_one_process)
        scheduled = schedule_saving(plan, team)
    _require_same_values(plan, team)
    warn_of_dropped_padding(plan, team)
    beside = {} if destination.is_one_file else original.beside
    store(plan, scheduled, team, destination, names, beside, overwrite=overwrite, progress=progress)


def _wanted_names(destination: Destination, name: str | None, original: Like) -> FileNames:
    if destination.file_name is None:
        if name is None:
            with locating("the stem of like's files will not do, so pass name="):
                return FileNames(as_stem(original.stem or MODEL) + SUFFIX)
        return FileNames(as_stem(name) + SUFFIX)
    names = FileNames(destination.file_name)
    if name is not None and as_stem(name) != names.stem:
        raise MetaError(
            f"name is for a folder's files, and {printable(destination.address)} is one file; "
            "leave out name, or give the folder's path"
        )
    return names


def _single_in(
    destination: Destination, wanted: FileNames, plan: SavePlan, original: Like, *, is_given: bool
) -> str:
    """The name of the single file, after a look at what the destination holds."""
    destination.require_right_kind()
    if destination.is_one_file:
        return wanted.single
    keys = frozenset(tensor.key for file in plan.files for tensor in file.tensors)
    stem = choose_stem(destination.sink, wanted.stem, keys, original.beside, is_given=is_given)
    return stem + SUFFIX


def _with_current_values(tree: UserTree) -> UserTree:
    values = {path: current_value(array) for path, array in tree.values.items()}
    return dataclasses.replace(tree, values=values)


def _as_byte_count(max_file_bytes: object) -> int:
    # People write 5e9.
    if isinstance(max_file_bytes, float) and max_file_bytes.is_integer():
        max_file_bytes = int(max_file_bytes)
    count = as_int(max_file_bytes, "max_file_bytes is an int")
    if count < 1:
        raise MetaError(f"max_file_bytes is positive, found {count}")
    return count


def _require_same_values(plan: SavePlan, team: Team) -> None:
    """An array that each process has for itself, such as a step count, is saved from only one."""
    if team.is_alone:
        return
    digests = {}
    with team.in_step():
        for position, array in plan.arrays.items():
            if array.is_whole_here:
                digests[plan.match.model.paths[position]] = array.digest()
    if team.all_agree(hashlib.sha256("".join(digests.values()).encode()).hexdigest()):
        return
    for path, digest in digests.items():
        if not team.all_agree(digest):
            raise MetaError(printable(f"the processes hold different values for {path}"))
