"""`save`."""

import collections
import contextlib
import functools
import hashlib
import math
import os
import secrets
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import jax

from ..._files.source import Source
from ..._meta.arrays import is_concrete
from ..._meta.errors import MetaError, located
from ..._meta.paths import flatten_with_paths
from ..._meta.placement import volume
from ..._meta.shapes import as_int
from ..._meta.tree import TreeMeta
from ..._meta.value import is_value
from ..in_memory import entries_in, require_values, shards_of, values_in, view_with_numbers
from ..matching.match import match_for_saving
from ..moving.chunks import Chunk, chunks_of
from ..moving.waves import Part, copies_in, in_waves, parts_of
from ..moving.workers import Job, Workers, require_progress, working
from ..processes import Team
from ..rules.rule import Rule, parsed_rules
from .destination import Destination, sync
from .layout import as_metadata, lay_out
from .writing import Slot, differs, gather, read_back, write


def save(
    arrays: Any,
    path: str | os.PathLike[str],
    *,
    rules: Iterable[Rule] = (),
    like: TreeMeta | None = None,
    max_file_bytes: int = 5 * 10**9,
    metadata: Mapping[str, str] | None = None,
    overwrite: bool = False,
    progress: bool | None = None,
) -> None:
    """Writes plain safetensors, by the rules that `load` takes, run backwards.

    Whenever it stops, the old checkpoint or the new one is whole. Where the arrays span several
    processes, each must make the call, and writes its own part to a folder that they share.

    Args:
        arrays: A tree or mapping of JAX, NumPy or PyTorch arrays. A PRNG key is its uint32 data.
        path: One file if it ends in `.safetensors`, or else a folder as Hugging Face lays it out.
        rules: How the stored tensors relate to the model's. A tensor that no `Rule` matches is
            saved under its own keys, joined by dots.
        like: What `read` gave for a checkpoint, whose names, dtypes and unpadded sizes this one is
            to have.
        max_file_bytes: The most bytes of tensors in one of a folder's files.
        metadata: Text for each file's header.
        overwrite: Whether weights that exist are replaced. Other files are never touched.
        progress: Whether to show a bar. `None` shows one for long work, in a terminal or notebook.

    Returns:
        Nothing.

    Raises:
        MismatchError: The arrays do not fit the rules or `like`. It lists every fault.
        MetaError: Weights exist, safetensors lacks a dtype, a value does not fit its stored dtype,
            or tied or repeated copies differ. A failure of the disk is an `OSError` too.

    >>> rules = [jm.Rule("h.{l}.weight", "kernels", "o i -> l i o")]
    >>> jm.save({"kernels": jnp.ones((2, 3, 4))}, "tuned", rules=rules)
    >>> print(jm.read("tuned")["h/1/weight"])
    h.1.weight: float32[4,3]
    """
    require_progress(progress)
    if not isinstance(overwrite, bool):
        raise TypeError(f"overwrite is a bool, found {overwrite!r}")
    if isinstance(arrays, Mapping) and jax.tree_util.all_leaves([arrays]):
        arrays = dict(arrays)
    saver = _Saver(arrays, Destination(path, overwrite=overwrite))
    team = saver.team

    def step(work: Callable[[], str | None], *, leads: bool = False) -> list[str]:
        def guarded() -> str | None:
            with saver.destination.writing():
                return work() if team.is_leader or not leads else None

        return team.step(guarded)

    plans = step(lambda: saver.plan(rules, like, max_file_bytes, metadata))
    if len({plan.partition(" ")[2] for plan in plans}) > 1:
        raise MetaError("the processes were given different tensors, rules or options to save")
    saver.token = plans[0].partition(" ")[0]
    try:
        step(lambda: saver.destination.prepare(saver.token, saver.files), leads=True)
        step(lambda: saver.write(progress))
        step(saver.verify)
        step(lambda: saver.destination.commit(saver.token, saver.files), leads=True)
    except BaseException:
        with contextlib.suppress(OSError):
            saver.destination.sweep()
        raise


class _Saver:
    def __init__(self, arrays: Any, destination: Destination) -> None:
        self.arrays, self.destination, self.token = arrays, destination, ""
        self.flat = view_with_numbers(arrays)
        self.values = [
            x[...] if isinstance(x, jax.Ref) else x for x in values_in(arrays, self.flat)
        ]
        self.team = Team(x.sharding for x in self.values if is_concrete(x))

    def plan(self, rules: Iterable[Rule], like: Any, max_file_bytes: Any, metadata: Any) -> str:
        """Gives a name for the hidden folder, and a digest that all processes must agree on."""
        if isinstance(like, str | os.PathLike):
            raise TypeError(f"like is a TreeMeta; write like=jm.read({os.fspath(like)!r})")
        is_whole = isinstance(max_file_bytes, float) and max_file_bytes.is_integer()
        limit = as_int(
            int(max_file_bytes) if is_whole else max_file_bytes, "max_file_bytes is an int"
        )
        if limit < 1:
            raise MetaError(f"max_file_bytes is positive, found {limit}")
        dotted: dict[str, str] = {}
        flatten_with_paths(
            self.arrays,
            is_value,
            on_end=lambda keys, _: dotted.update({"/".join(keys): ".".join(keys)}),
        )
        places, leaves, _ = flatten_with_paths(self.arrays, lambda x: x is None or is_value(x))
        self.match = match_for_saving(
            self.flat,
            None if like is None else Source(entries_in(like)),
            parsed_rules(rules),
            own_keys=[dotted.get(path, path) for path in self.flat.paths],
            empty_paths=[path for path, leaf in zip(places, leaves, strict=True) if leaf is None],
        )
        self.match.require()
        self.flat.each(_require_array, self.values, self.match.metas)
        entries = {tensor.key: tensor for tensor in self.match.tensors()}
        if not entries:
            raise MetaError("there is no tensor to save")
        self.entries = {entry.key: entry for entry in entries.values()}
        self.files = lay_out(
            entries.values(),
            math.inf if self.destination.is_one_file else limit,
            as_metadata(metadata),
        )
        self.replaces = bool(self.destination.existing())
        digest = hashlib.sha256(b"".join(file.header for file in self.files)).hexdigest()
        return f"{secrets.token_hex(4)} {digest}"

    def write(self, progress: bool | None) -> None:
        self._find_parts()
        # Arrays that every process has for itself are written by one, and checked by all.
        own = [
            [x for x in parts if self.team.is_leader or not self._is_local(x.position)]
            for parts in self.sets
        ]
        with working("saving", sum(x.nbytes for parts in own for x in parts), progress) as workers:
            self._each_chunk(own, self._write_chunk, workers)
        for file in self.files if self.replaces else ():
            sync(self.destination.staging(self.token) / file.name)

    def verify(self) -> None:
        """Tied and repeated copies were all written to one place, so each must be what is there."""
        shared = [
            [x for x in parts if self._is_local(x.position) or x.group in self.sharing]
            for parts in self.sets
        ]
        with working("checking", 0, progress=False) as workers:
            self._each_chunk(shared, self._verify_chunk, workers)

    def _is_local(self, position: int) -> bool:
        array = self.values[position]
        return not self.team.is_alone and (not is_concrete(array) or array.is_fully_addressable)

    def _find_parts(self) -> None:
        groups, metas = self.match.uses, self.match.metas
        self.shards = {
            at: shards_of(self.values[at], firsts_only=True) for at, x in enumerate(metas) if x
        }
        self.sets = parts_of(groups, self.shards.__getitem__, lambda at: metas[at].dtype.itemsize)  # type: ignore[union-attr]
        self.users = collections.defaultdict(list)
        for group in groups:
            for entry in group.stored.values():
                self.users[entry.key].append(group)
        repeating = {
            x.group for parts in self.sets for x in parts if any(k.repeats for k in x.links)
        }
        self.sharing = repeating.union(*(users for users in self.users.values() if len(users) > 1))
        staging = self.destination.staging(self.token)
        self.slots = {
            key: Slot(self.entries[key], path, offset, self.users[key][0] in self.sharing)
            for file in self.files
            for path in [staging / file.name]
            for key, offset in file.offsets.items()
        }

    def _each_chunk(self, sets: list[list[Part]], do: Callable[..., int], workers: Workers) -> None:
        def take(part: Part) -> int:
            try:
                part.values = self.shards[part.position][part.box]()
            except MetaError as error:
                raise located(self.flat.paths[part.position], error) from None
            return 0

        def jobs(wave: list[Part]) -> Iterator[Job]:
            for entry, copies in copies_in(wave):
                for chunk in chunks_of(entry.meta, copies):
                    yield functools.partial(do, self.slots[entry.key], chunk, workers)

        for wave in in_waves(sets):
            workers.run(functools.partial(take, part) for part in wave)
            workers.run(jobs(wave))
            for part in wave:
                part.values = None

    def _write_chunk(self, slot: Slot, chunk: Chunk, workers: Workers) -> int:
        values = scratch = workers.scratch(chunk.shape, slot.entry.meta.dtype)
        nbytes = 0
        try:
            for copy in chunk.copies:
                values = gather(copy, chunk, scratch, is_only=len(chunk.copies) == 1)
                nbytes += volume(copy.block) * copy.part.values.itemsize
            write(slot, chunk, values)
        except MetaError as error:
            raise located(
                self.match.both_names(copy.part.position, slot.entry.key), error
            ) from None
        return nbytes

    def _verify_chunk(self, slot: Slot, chunk: Chunk, workers: Workers) -> int:
        written = workers.scratch(chunk.shape, slot.entry.meta.dtype)
        read_back(slot, chunk, written)
        for copy in chunk.copies:
            if differs(copy, chunk, written):
                raise located(slot.entry.key, self._divergence(slot, copy.part))
        return 0

    def _divergence(self, slot: Slot, part: Part) -> MetaError:
        paths = self.flat.paths
        if not slot.is_shared:
            return MetaError(f"the processes hold different values for {paths[part.position]}")
        users = (at for group in self.users[slot.entry.key] for at in group.model.values())
        names = " and ".join(list(dict.fromkeys(paths[at] for at in users))[:4])
        return MetaError(
            f"its tied or repeated copies in {names} have diverged; make them equal, "
            "or save them apart by other rules"
        )


def _require_array(_: str, meta: Any, array: Any, saved: Any) -> None:
    if saved is not None and array is None:
        raise MetaError(f"save takes arrays, and this only describes one: {meta}")
    if saved is not None:
        require_values(array)
