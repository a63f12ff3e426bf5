"""`load`."""

import collections
import functools
import os
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, overload

import jax

from .._build.casting import cast_checked
from .._build.data.from_data import require_stored_range
from .._build.memory import require_room
from .._build.placing import Library, Target
from .._build.resolving import library_of, resolve
from .._build.shards import Assembly, aligned
from .._files.encodings.registry import derive
from .._files.errors import reading
from .._files.opening import open_path
from .._files.source import Source, StoredTensor
from .._meta.dtypes import traits
from .._meta.errors import MetaError, ReadError, located, locating
from .._meta.placement import find_device, volume
from .._meta.settings import is_tracing
from .._meta.tensor import TensorMeta
from .._meta.tree import flat_view
from .._meta.value import altered
from .in_memory import NUMBERS, entries_in, values_in, view_with_numbers
from .matching.match import match_for_loading
from .moving.chunks import Chunk, chunks_of, in_batches
from .moving.converting import changes_values, transfer
from .moving.waves import Part, copies_in, in_waves, parts_of
from .moving.workers import Job, Workers, require_progress, working
from .processes import Team
from .rules.rule import Rule, parsed_rules
from .rules.views import array_view


@overload
def load(
    metas: TensorMeta,
    source: Any,
    *,
    rules: Iterable[Rule] = (),
    subset: bool = False,
    device: Any = None,
    xp: None = None,
    progress: bool | None = None,
) -> jax.Array: ...
@overload
def load(
    metas: object,
    source: Any,
    *,
    rules: Iterable[Rule] = (),
    subset: bool = False,
    device: Any = None,
    xp: Any = None,
    progress: bool | None = None,
) -> Any: ...
def load(
    metas: Any,
    source: Any,
    *,
    rules: Iterable[Rule] = (),
    subset: bool = False,
    device: Any = None,
    xp: Any = None,
    progress: bool | None = None,
) -> Any:
    """Reads weights straight into their shards, once the headers are seen to fit the model.

    Floats are cast to floats, rounding, and integers to integers. Where the arrays span several
    processes, each must make the call, and reads only its own part.

    Args:
        metas: The model: a meta, or a tree of metas and arrays. Named and unknown dims, and an
            unknown dtype, are taken from the file.
        source: Any path that `read` takes, or a tree or mapping of JAX, NumPy or PyTorch arrays.
        rules: How the stored tensors relate to the model's. A tensor that no `Rule` matches is
            looked for under its own path.
        subset: Whether stored tensors may go unused, without a rule that leaves them out.
        device: A `Device`, a `Sharding` or a name such as `"gpu:1"`. It overrides the metas' own.
        xp: `numpy` or `torch`, for that library's arrays in place of JAX's.
        progress: Whether to show a bar. `None` shows one for long work, in a terminal or notebook.

    Returns:
        Arrays that own their memory, in the structure of `metas`. Where a rule leaves a tensor
        out, it is the array that `metas` held there, or `None`. A Python number stays one.

    Raises:
        MismatchError: The headers do not fit. It lists every fault, and no weight has been read.
        ReadError: The source cannot be read, or changed meanwhile.
        MetaError: A value does not fit its dtype, or an array cannot be built or placed.

    >>> np.savez("model.npz", **{"dense.weight": np.ones((3, 2), "float32")})
    >>> model = {"dense": {"kernel": jm.TensorMeta((2, 3), "bfloat16")}}
    >>> rules = [jm.Rule("{*p}.weight", "{*p}/kernel", "o i -> i o")]
    >>> print(jm.describe(jm.load(model, "model.npz", rules=rules)["dense"]["kernel"]))
    bfloat16[2,3]
    """
    flat, library = flat_view(metas), library_of(xp)
    require_progress(progress)
    if is_tracing():
        raise MetaError("load reads files and places arrays, so call it outside jit")
    override = find_device(device) if library == "jax" else None
    team = Team(override or meta.sharding for meta in flat.metas if library == "jax")
    loader = _Loader(library, device)
    team.step(lambda: loader.plan(metas, source, rules, subset=subset))
    team.step(lambda: loader.read(progress))
    flat, arrays = loader.flat, list[Any]()
    held = values_in(metas, flat) if None in loader.assemblies else loader.assemblies
    for meta, assembly, own in zip(flat.metas, loader.assemblies, held, strict=True):
        array: Any = assembly.array if assembly else own
        arrays.append(array.item() if assembly and _is_number(meta) else array)
    return flat.rebuild(arrays)


def _is_number(meta: TensorMeta) -> bool:
    return meta.weak_type and any(meta is number for number in NUMBERS.values())


class _Loader:
    def __init__(self, library: Library, device: Any) -> None:
        self.library, self.device = library, device
        self.assemblies: list[Assembly | None] = []

    def plan(self, metas: Any, source: Any, rules: Iterable[Rule], *, subset: bool) -> None:
        parsed = parsed_rules(rules)
        if isinstance(source, str | os.PathLike):
            found = derive(open_path(source))
            entries, out_of_reach = found.tensors, found.out_of_reach
        else:
            entries, out_of_reach = entries_in(source), {}
        self.flat = view_with_numbers(metas, entries)
        self.match = match_for_loading(self.flat, Source(entries), parsed, subset=subset)
        used = self.match.tensors()
        for entry in used:
            if entry.key in out_of_reach:
                with reading(source):
                    raise ReadError(out_of_reach[entry.key])
        self.match.require()
        for entry in used:
            if entry.data is None:
                _refuse_description(source, entry)
        self.is_remote = any(entry.data.access.is_remote for entry in used)
        targets = self._targets()
        require_room(targets)
        self.assemblies = [target and Assembly(target) for target in targets]

    def _targets(self) -> list[Target | None]:
        """The metas as the file has settled them, and as `device` and `xp` would have them."""
        flat, settled = self.flat, self.match.metas
        wanted = [at for at, meta in enumerate(settled) if meta is not None]
        numbers = {at for at in wanted if _is_number(flat.metas[at])}
        wanted = [at for at in wanted if at not in numbers]
        chosen = flat.only(wanted)

        def final(_: str, meta: TensorMeta, held: Any) -> TensorMeta:
            if meta.is_static and meta.dtype is not None:
                return meta
            is_key = meta.dtype is not None and traits(meta.dtype).kind == "key"
            shape, dtype = (held.shape[:-1], meta.dtype) if is_key else (held.shape, held.dtype)
            return altered(meta, shape=shape, dtype=dtype, layout=None, quant=None)

        finals = chosen.with_metas(chosen.each(final, (settled[at] for at in wanted)))
        found = dict(zip(wanted, resolve(finals, "data", self.library, self.device), strict=True))
        found |= {at: Target((), flat.metas[at].dtype, "numpy") for at in numbers}
        return [found.get(at) for at in range(len(settled))]

    def read(self, progress: bool | None) -> None:
        assemblies: list[Any] = self.assemblies
        metas: list[Any] = list(self.match.metas)
        sets = parts_of(
            self.match.uses,
            lambda at: assemblies[at].boxes,
            lambda at: metas[at].dtype.itemsize,
        )
        in_transit: list[Any] = []
        nbytes = sum(x.nbytes for parts in sets for x in parts)
        with working("loading", nbytes, progress, is_remote=self.is_remote) as workers:
            for wave in in_waves(sets):
                for part in wave:
                    self._allocate(part, metas[part.position].dtype)
                workers.run(self._jobs(wave, workers))
                # One wave is read while the one before goes to its devices, and no more.
                jax.block_until_ready(in_transit)
                in_transit = self._place(wave)
        jax.block_until_ready(in_transit)
        for assembly in filter(None, self.assemblies):
            if assembly.array is None:  # It is all on other processes' devices.
                assembly.add({})

    def _allocate(self, part: Part, dtype: Any) -> None:
        is_padded = part.member[0] in part.group.rule.padded
        if is_padded:
            with locating(self.flat.paths[part.position]):
                cast_checked(0, dtype)
        part.values = aligned([stop - start for start, stop in part.box], dtype, zeroed=is_padded)

    def _jobs(self, wave: list[Part], workers: Workers) -> Iterator[Job]:
        for entry, copies in copies_in(wave):
            chunks = chunks_of(entry.meta, copies, entry.data.access.is_remote)
            is_sequential = entry.data.access.is_sequential
            for run in [list(chunks)] if is_sequential else in_batches(entry.meta, chunks):
                yield functools.partial(self._read_chunks, entry, run, workers)

    def _read_chunks(self, entry: Any, chunks: Sequence[Chunk], workers: Workers) -> int:
        nbytes, part = 0, chunks[0].copies[0].part
        try:
            with entry.data.open() as read:
                for chunk in chunks:
                    scratch = workers.scratch(chunk.shape, entry.meta.dtype)
                    for index, copy in enumerate(chunk.copies):
                        link, block, part = copy
                        source = array_view(scratch, chunk.box, link.stored, block)
                        target = array_view(part.values, part.box, link.model, block)
                        nbytes += volume(block) * target.itemsize
                        if len(chunk.copies) == 1 and _is_direct(
                            source, target, scratch, copy.rule
                        ):
                            read(chunk.box, target.reshape(scratch.shape))
                            continue
                        if not index:
                            read(chunk.box, scratch)
                        transfer(source, target, copy.rule, is_saving=False)
        except ReadError:
            raise
        except MetaError as error:
            raise located(self.match.both_names(part.position, entry.key), error) from None
        return nbytes

    def _place(self, wave: list[Part]) -> list[Any]:
        by_position: dict[int, Any] = collections.defaultdict(dict)
        for part in wave:
            by_position[part.position][part.box], part.values = part.values, None
        in_transit = []
        for at, parts in by_position.items():
            assembly: Any = self.assemblies[at]
            for values in parts.values() if self.flat.metas[at].quant else ():
                with locating(self.flat.paths[at]):
                    require_stored_range(self.flat.metas[at], values)
            in_transit += assembly.add(parts)
        return in_transit


def _is_direct(source: Any, target: Any, chunk: Any, rule: Rule) -> bool:
    """Whether a chunk can be read into its place as it is."""
    is_alike = source.flags.c_contiguous and target.flags.c_contiguous
    return (
        is_alike
        and source.size == chunk.size
        and not changes_values(source.dtype, target.dtype, rule)
    )


def _refuse_description(source: Any, entry: StoredTensor) -> None:
    if not isinstance(source, str | os.PathLike):
        raise TypeError(f"source is a path or arrays, and only describes {entry.key!r}")
    with reading(source):
        raise ReadError(f"it describes {entry.key!r}, and holds no values for it")
