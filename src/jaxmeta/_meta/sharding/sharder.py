"""Choosing each tensor's partition spec and its memory."""

import itertools
from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import Any, TypeAlias

from jax.sharding import AbstractMesh, Mesh, NamedSharding, PartitionSpec

from ..described import Described, MetaT
from ..dtypes import STRING, packed_bytes
from ..errors import MetaError, format_bytes, suggestions
from ..flax_boxes import Annotation
from ..paths import as_strings, matches
from ..placement import (
    SpecEntry,
    Splits,
    as_memory_kind,
    count_ways,
    entries_of,
    even_splits,
    format_mesh,
    format_spec,
    is_abstract,
    is_unconstrained,
    memory_kind_of,
    require_whole_values,
    spec_of,
    splits_of,
)
from ..quant import QuantValues, map_values, scale_splits
from ..shapes import as_int, format_shape, has_rank, ranked
from ..types import PyTree
from ..value import altered
from .likeness import Original, Originals, inherited
from .logical import Axes, LogicalAxisRules, Translation

Rules: TypeAlias = Iterable[tuple[str, PartitionSpec]] | Mapping[str, PartitionSpec]
MAX_REPLICATED = 2**22


class Sharder:
    """One call of `shard`, with its arguments validated."""

    def __init__(
        self,
        mesh: Mesh | AbstractMesh,
        rules: Rules,
        axes: Axes | None,
        fsdp: str | Sequence[str] | None,
        max_replicated: int,
        like: PyTree,
        uneven: str,
        memory_kind: str | None,
    ) -> None:
        if not isinstance(mesh, Mesh | AbstractMesh):
            raise TypeError(f"expected a Mesh or an AbstractMesh, found {mesh!r}")
        if uneven not in ("error", "replicate"):
            raise MetaError(f'uneven is "error" or "replicate", found {uneven!r}')
        self.mesh = mesh
        self.drops_uneven = uneven == "replicate"
        self.rules = _as_rules(rules)
        self.logical = LogicalAxisRules(axes)
        # Pairs are often shared between meshes, so only a dict must keep to this mesh's axes.
        if not self.logical.is_ordered:
            for rule in self.logical.rules:
                self._require_mesh_axes(rule.mesh_axes)
        self.fsdp = as_strings(fsdp or ())
        self._require_mesh_axes(self.fsdp)
        self.max_replicated = as_int(max_replicated, "max_replicated is a number of bytes")
        self.originals = None if like is None else Originals(like)
        self.memory_kind = None if memory_kind is None else as_memory_kind(memory_kind)
        # A model's layers share their metas, so most results can be reused.
        self._results: dict[Hashable, Any] = {}

    def require_used(
        self, paths: Sequence[str], metas: Sequence[Described], annotations: Iterable[Annotation]
    ) -> None:
        """Refuses an argument that applies nowhere, as a typo would leave tensors whole."""
        example = f", such as {paths[0]!r}" if paths else ""
        for glob, _ in self.rules:
            if not any(matches(glob, path) for path in paths):
                raise MetaError(
                    f"the rule {glob!r} matches no tensor; a glob must match a whole path"
                    + (suggestions(glob, paths[:1000]) or example)
                )
        is_all_scalars = all(meta.shape == () for meta in metas)
        if self.originals and not is_all_scalars and not any(map(self.originals.find, paths)):
            raise MetaError(
                f"like matches no tensor; one of its paths must be the end of a path here{example}"
            )
        if self.logical.rules and not self.logical.is_ordered:
            self._require_names_used(metas, annotations)

    def _require_names_used(
        self, metas: Sequence[Described], annotations: Iterable[Annotation]
    ) -> None:
        known: set[str] = set()
        for meta in metas:
            for dim in meta.shape or ():
                if isinstance(dim, str):
                    known.add(dim)
        for _, spec in self.rules:
            known.update(*_names_in(spec))
        for annotation in annotations:
            known.update(*_names_in(annotation.names))
        for rule in self.logical.rules:
            if known.isdisjoint(rule.spellings):
                raise MetaError(
                    f"axes names {rule.spellings[-1]!r}, which no dim is called; "
                    f"shard before binding{suggestions(str(rule.spellings[0]), known)}"
                )

    def apply(
        self,
        path: str,
        meta: MetaT,
        annotation: Annotation | None = None,
        alias: str | None = None,
    ) -> MetaT:
        """`meta` with its sharding."""
        spellings = (path,) if alias is None else (path, alias)
        spec = self._first_match(spellings)
        original = None
        if spec is None and self.originals:
            original = self.originals.find(*spellings)
        key = id(meta), id(spec), annotation, original
        if key not in self._results:
            self._results[key] = self._shard(meta, spec, original, annotation)
        sharded: MetaT = self._results[key]
        return sharded

    def _first_match(self, spellings: Sequence[str]) -> PartitionSpec | None:
        for glob, spec in self.rules:
            for path in spellings:
                if matches(glob, path):
                    return spec
        return None

    def _shard(
        self,
        meta: MetaT,
        spec: PartitionSpec | None,
        original: Original | None,
        annotation: Annotation | None,
    ) -> MetaT:
        """`spec` is that of the rule that matched, if one did."""
        if meta.dtype is STRING:
            return meta
        if spec is not None:
            require_whole_values(spec)
            translation = self._by_rule(meta, spec)
        else:
            require_whole_values(meta.sharding)
            translation = self._by_names(meta, annotation, has_original=original is not None)
        splits = translation.splits
        if original is not None:
            splits = inherited(meta.storage_shape, original)
        self._require_mesh_axes(_all_axes(splits))
        if self.drops_uneven:
            splits = even_splits(self.mesh, splits, meta.storage_shape)
        is_replicated_by_rule = spec is not None and not splits_of(spec)
        if self.fsdp and not is_replicated_by_rule:
            splits = self._with_fsdp(meta, splits, translation.whole)

        def shard_described(values: QuantValues) -> QuantValues:
            if not isinstance(values, Described):
                return values
            return self._placed(values, scale_splits(meta, values.shape, self.mesh, splits))

        if meta.quant is None:
            return self._placed(meta, splits)
        return self._placed(meta, splits, quant=map_values(meta.quant, shard_described))

    def _by_rule(self, meta: Described, spec: PartitionSpec) -> Translation:
        translation = self.logical.translate(splits_of(spec), self.mesh.axis_names)
        if not self.logical.is_ordered:
            self._require_mesh_axes(translation.unknown)
        if has_rank(meta.shape) and len(spec) > len(meta.storage_shape or ()):
            raise MetaError(f"the rule's {format_spec(spec)} has more entries than {meta} has dims")
        return translation

    def _by_names(
        self, meta: Described, annotation: Annotation | None, *, has_original: bool
    ) -> Translation:
        """By the annotation, or else by the named dims, or else as the meta is split already."""
        own_splits: Splits = ()
        if isinstance(meta.sharding, NamedSharding):
            own_splits = splits_of(meta.sharding.spec)
        if annotation is not None:
            is_sharded = bool(own_splits) or is_abstract(meta.sharding)
            translation = self._by_annotation(meta, annotation, is_sharded, has_original)
            if translation is not None:
                return translation
        shape = meta.shape or ()
        names: list[tuple[str, ...]] = []
        has_rule = False
        for axis, dim in enumerate(shape):
            if not isinstance(dim, str):
                names.append(())
                continue
            names.append((dim,))
            if dim in self.logical.names:
                has_rule = True
                if not has_rank(shape[: axis + 1]):
                    raise MetaError(
                        f"a spec cannot reach the dims after ... in {format_shape(shape)}"
                    )
        if not has_rule:
            return Translation(own_splits)
        return self.logical.translate(tuple(names))

    def _by_annotation(
        self, meta: Described, annotation: Annotation, is_sharded: bool, has_original: bool
    ) -> Translation | None:
        """The splits that a Flax annotation gives, or `None` if it does not apply."""
        shape = meta.shape or ()
        # A factored moment has its weight's annotation, with names for dims that it lacks.
        if len(annotation.names) > len(shape):
            return None
        names = _names_in(annotation.names)
        if is_sharded and self.logical.names.isdisjoint(_all_axes(names)):
            return None
        translation = self.logical.translate(names, self.mesh.axis_names, annotation.rules)
        # As in Flax, a short annotation names the first dims. But two names for three dims may as
        # well be those of one layer in a stack, whose first dim `vmap` has added.
        if len(annotation.names) in (1, len(shape)) or not annotation.may_be_stacked:
            return translation
        if any(translation.splits) and not has_original:
            raise MetaError(
                f"the annotation {annotation.names} does not tell which dims of "
                f"{format_shape(shape)} it names; give it an entry for each, as nnx.vmap "
                'does with transform_metadata={nnx.PARTITION_NAME: "layers"}'
            )
        return None

    def _with_fsdp(self, meta: Described, splits: Splits, whole: frozenset[int]) -> Splits:
        """`splits`, with the unused `fsdp` axes on the largest unsplit dim that they divide."""
        used = _all_axes(splits)
        free = tuple(axis for axis in self.fsdp if axis not in used)
        if not free:
            return splits
        # The inner dim of a blocked layout stays whole.
        shape = ranked(meta.storage_shape)[: meta.ndim]
        new_splits = list(splits_of(splits, len(shape)))
        ways = count_ways(self.mesh, free)
        best_axis = None
        best_size = 0
        for axis, size in enumerate(shape):
            if new_splits[axis] or axis in whole:
                continue
            if not isinstance(size, int):
                raise MetaError(
                    f"fsdp cannot tell the largest dim of {format_shape(meta.shape)}; "
                    "shard with axes=, bind, and then shard with fsdp="
                )
            if size > best_size and size % ways == 0:
                best_axis = axis
                best_size = size
        if best_axis is not None:
            new_splits[best_axis] = free
        elif _least_bytes(meta) > self.max_replicated:
            raise MetaError(
                f"fsdp cannot split {altered(meta, name=None)} {ways} ways, and its "
                f"{format_bytes(_least_bytes(meta))} exceed max_replicated; pad a dim, "
                "give it the rule P(), or raise max_replicated"
            )
        return tuple(new_splits)

    def _placed(self, meta: MetaT, splits: Splits, **fields: object) -> MetaT:
        kind = self.memory_kind or memory_kind_of(meta.sharding)
        try:
            sharding = NamedSharding(
                self.mesh, spec_of(splits), memory_kind=None if kind == "device" else kind
            )
        except ValueError as error:
            raise MetaError(f"these devices have no {kind} memory: {error}") from None
        placed = meta.replace(sharding=sharding, **fields)
        if self.drops_uneven and not meta.is_static:
            return altered(placed, _drops_uneven=True)
        return placed

    def _require_mesh_axes(self, axes: Sequence[str]) -> None:
        """Refuses an axis that the mesh lacks, or that is named twice."""
        for axis in axes:
            if axis not in self.mesh.axis_names:
                raise MetaError(f"{format_mesh(self.mesh)} has no axis {axis!r}")
            if axes.count(axis) > 1:
                raise MetaError(
                    f"mesh axis {axis!r} cannot split a tensor twice; choose with a rule"
                )


def _as_rules(rules: Rules) -> list[tuple[str, PartitionSpec]]:
    if isinstance(rules, Mapping):
        rules = rules.items()
    pairs = list(rules)
    for pair in pairs:
        is_pair = isinstance(pair, Sequence) and len(pair) == 2
        if not is_pair or not isinstance(pair[1], PartitionSpec):
            raise TypeError(f'a rule is a pair such as ("*/kernel", P("model")), found {pair!r}')
    return pairs


def _all_axes(splits: Splits) -> list[str]:
    return list(itertools.chain.from_iterable(splits))


def _least_bytes(meta: Described) -> int:
    """The tensor's bytes, with each unbound dim as 1."""
    if meta.dtype is None:
        return 0
    if meta.is_static:
        return meta.nbytes
    count = 1
    for dim in meta.storage_shape or ():
        if isinstance(dim, int):
            count *= dim
    return packed_bytes(count, meta.dtype)


def _names_in(spec: Iterable[SpecEntry]) -> Splits:
    """Each dim's names. An unconstrained dim has none."""
    entries = []
    for entry in entries_of(spec):
        entries.append(None if is_unconstrained(entry) else entry)
    return splits_of(entries)
