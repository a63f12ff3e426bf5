"""`load`: the five stages, from a path to arrays."""

from collections.abc import Iterable, Mapping, Sequence
from types import ModuleType
from typing import overload

import jax
import numpy as np

from .._build.resolving import DeviceOption, library_of, sharding_for_unplaced
from .._build.shards import boxes_of
from .._files.deriving import ALONE, derive, warn_of_unused_adapters
from .._files.opening import AdapterOption, open_adapters, open_path, paths_in
from .._files.source import Source
from .._meta.arrays import LibraryArray
from .._meta.errors import MetaError, unreadable
from .._meta.flat import FlatTree
from .._meta.placement import find_device
from .._meta.processes import Team
from .._meta.settings import is_tracing
from .._meta.tensor import TensorMeta
from .._meta.types import PyTree
from .fresh.making import make_fresh
from .fresh.plan import InitOption, plan_fresh, require_init
from .hyperparameters import hyperparameters_of, warn_of_changes
from .in_memory import open_arrays
from .matching.match import Allowed, Match, match_for_loading
from .moving.downloads import download_files
from .moving.execute import execute
from .moving.loader import Loader
from .moving.progress import require_progress
from .moving.schedule import schedule
from .rules.rule import ParsedRule, Rule, parsed_rules
from .scalars import (
    loaded_flags,
    with_all_digits,
    with_flag_rules_used,
    with_stored_flags,
    with_stored_numbers,
)
from .schemes import with_scheme_faults
from .targets import targets_of
from .twin_values import require_equal_twins
from .user_tree import UserTree, flatten_tree


@overload
def load(
    metas: TensorMeta,
    source: object,
    *,
    rules: Iterable[Rule] = (),
    subset: bool = False,
    decode: bool | None = None,
    adapter: AdapterOption = None,
    init: InitOption = None,
    cast: bool = True,
    device: DeviceOption = None,
    xp: None = None,
    progress: bool | None = None,
) -> jax.Array: ...
@overload
def load(
    metas: object,
    source: object,
    *,
    rules: Iterable[Rule] = (),
    subset: bool = False,
    decode: bool | None = None,
    adapter: AdapterOption = None,
    init: InitOption = None,
    cast: bool = True,
    device: DeviceOption = None,
    xp: ModuleType | None = None,
    progress: bool | None = None,
) -> PyTree: ...
def load(
    metas: PyTree,
    source: object,
    *,
    rules: Iterable[Rule] = (),
    subset: bool = False,
    decode: bool | None = None,
    adapter: AdapterOption = None,
    init: InitOption = None,
    cast: bool = True,
    device: DeviceOption = None,
    xp: ModuleType | None = None,
    progress: bool | None = None,
) -> PyTree:
    """Reads weights straight into their shards, once the headers are seen to fit the model.

    Floats are cast to floats, rounding, and integers to integers. Where the arrays span several
    processes, each must make the call, and reads only its own part.

    Args:
        metas: The model: a meta, or a tree of metas and arrays. Named and unknown dims, and an
            unknown dtype, are taken from the file.
        source: Whatever `read` takes, which is a path or a list or dict of paths. Or a tree or
            mapping of JAX, NumPy or PyTorch arrays.
        rules: How the stored tensors relate to the model's. A tensor that no `Rule` matches is
            looked for under its own path.
        subset: Whether stored tensors may go unused, without a rule that leaves them out.
        decode: With `True`, a quantized or weight-normed weight is one tensor of floats. With
            `False`, tensors are as they are stored. So they are with `None`, which refuses to take
            such a weight's values for the weight while its scale goes unread.
        adapter: The path of a PEFT LoRA adapter, or a list of them, to merge after decoding.
        init: The values of what `Rule(None, glob)` leaves out, and of the new rows of a rule with
            `grow=True`: a number, a tree of arrays like `metas`, or a function of no arguments that
            returns one. A function runs under `jit`, for only the arrays needed, in their shards.
        cast: Whether a dtype may change. `False` is for an exact resume.
        device: A `Device`, a `Sharding` or a name such as `"gpu:1"`. It overrides the metas' own.
        xp: `numpy` or `torch`, for that library's arrays in place of JAX's.
        progress: Whether to show a bar. `None` shows one for long work, in a terminal or notebook.

    Returns:
        Arrays that own their memory, in the structure of `metas`. Where a rule leaves a tensor
        out and there is no `init`, it is the array that `metas` held there, or `None`. A Python
        number or bool stays one, with the stored value. If that changes a hyperparameter, such as
        the rate of an Equinox `Dropout`, there is a warning.

    Raises:
        MismatchError: The headers or `init` do not fit. It lists every fault, and no weight has
            been read.
        ReadError: The source cannot be read, or changed meanwhile.
        MetaError: A value does not fit its dtype, or an array cannot be built or placed.

    >>> np.savez("model.npz", **{"dense.weight": np.ones((3, 2), "float32")})
    >>> model = {"dense": {"kernel": jm.TensorMeta((2, 3), "bfloat16")}}
    >>> rules = [jm.Rule("{*p}.weight", "{*p}/kernel", "o i -> i o")]
    >>> print(jm.describe(jm.load(model, "model.npz", rules=rules)["dense"]["kernel"]))
    bfloat16[2,3]
    """
    model = flatten_tree(metas)
    hyperparameters = hyperparameters_of(model)
    library = library_of(xp)
    require_progress(progress)
    if not isinstance(decode, bool | None):
        raise TypeError(f"decode is True, False or None, found {decode!r}")
    if not isinstance(cast, bool):
        raise TypeError(f"cast is a bool, found {cast!r}")
    require_init(init)
    allowed = Allowed(subset=subset, unscaled=decode is not None, cast=cast)
    if is_tracing():
        raise MetaError("load reads files and places arrays, so call it outside jit")
    team = _team_for(model, device) if library == "jax" else Team([])

    with team.in_step():
        parsed = parsed_rules(rules)
        opened = open_sources(source)
        if adapter is None:
            warn_of_unused_adapters(opened)
        derived = derive(opened, open_adapters(adapter), decode=decode)
        model, matched = match_tree(model, derived, parsed, allowed)
        _require_loadable(matched, derived)
        fresh = plan_fresh(init, model, matched, may_cast=cast)
        targets = targets_of(matched, fresh.metas, model.numbers, library, device)
        boxes = {at: boxes_of(target) for at, target in targets.items()}
        require_equal_twins(matched, boxes)
        scheduled = schedule(matched, boxes)
    with team.in_step():
        loader = Loader(matched, targets, make_fresh(fresh, targets))
        # The hub draws bars of its own, which are done before ours appears.
        download_files(scheduled)
        arrays = execute(scheduled, loader, progress)
    flags = loaded_flags(model, derived, parsed)
    return _rebuild(model, matched, arrays, flags, hyperparameters)


def match_tree(
    model: UserTree, source: Source, rules: Sequence[ParsedRule], allowed: Allowed
) -> tuple[UserTree, Match]:
    """`load`'s verdict, and the model in which the scalars that are stored have become tensors."""
    model = with_stored_flags(with_stored_numbers(model, source, rules), source, rules)
    match = match_for_loading(model.flat, source, rules, allowed)
    return model, with_scheme_faults(with_flag_rules_used(match, model, rules))


def _team_for(model: UserTree, device: DeviceOption) -> Team:
    override = find_device(device)
    fallback = sharding_for_unplaced(model.flat)
    return Team(override or meta.sharding or fallback for meta in model.flat.metas)


def open_sources(source: object) -> dict[str | None, Source]:
    paths = paths_in(source)
    if paths is None:
        return {ALONE: open_arrays(source)}
    return {key: open_path(path) for key, path in paths.items()}


def _require_loadable(match: Match, source: Source) -> None:
    """The match must have no faults, and all its stored tensors must have values."""
    tensors = match.tensors()
    # A tensor that is out of reach has no shape, and would be reported as not fitting.
    for tensor in tensors:
        if tensor.key in source.out_of_reach:
            raise unreadable(source.address, source.out_of_reach[tensor.key])
    match.require()
    for tensor in tensors:
        if tensor.data is not None:
            continue
        if source.address is None:
            raise TypeError(f"source is a path or arrays, and only describes {tensor.key!r}")
        raise unreadable(source.address, f"it describes {tensor.key!r}, and holds no values for it")


def _rebuild(
    model: UserTree,
    match: Match,
    arrays: Mapping[int, LibraryArray],
    flags: Mapping[str, bool],
    hyperparameters: Mapping[str, object],
) -> PyTree:
    numbers = {}
    for position, array in arrays.items():
        if model.flat.paths[position] in model.numbers:
            numbers[position] = np.asarray(array).item()
    loaded: dict[int, object] = {**arrays, **with_all_digits(numbers, match)}
    # What `init` gave is the program's own.
    stored = {model.flat.paths[at]: loaded[at] for at in numbers if match.metas[at] is not None}
    warn_of_changes(hyperparameters, {**stored, **flags}, match)
    leaves = []
    for position, path in enumerate(model.flat.paths):
        leaves.append(loaded.get(position, model.values.get(path)))
    flat = model.flat
    with_flags = map(flags.get, flat.leaf_paths, flat.leaves)
    return FlatTree(flat.structure, with_flags, flat.leaf_paths).rebuild(leaves)
