"""Choosing each tensor's partition spec and its memory."""

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, TypeVar

from jax.sharding import AbstractMesh, Mesh, NamedSharding, PartitionSpec

from ..boxes import Annotation
from ..described import Described
from ..dtypes import STRING, packed_bytes
from ..errors import MetaError, format_bytes, suggestions
from ..paths import as_strings, matches
from ..placement import (
    Splits,
    as_memory_kind,
    even_splits,
    format_mesh,
    format_spec,
    is_abstract,
    memory_kind_of,
    require_whole_values,
    spec_of,
    splits_of,
)
from ..quant import map_values, scale_splits
from ..shapes import as_int, format_shape, has_rank, ranked
from ..value import altered
from .likeness import Original, Originals, inherited
from .logical import Axes, Table, Translation

Meta = TypeVar("Meta", bound=Described)
Rules = Iterable[tuple[str, PartitionSpec]] | Mapping[str, PartitionSpec]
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
        like: Any,
        uneven: str,
        memory_kind: str | None,
    ) -> None:
        if not isinstance(mesh, Mesh | AbstractMesh):
            raise TypeError(f"expected a Mesh or an AbstractMesh, found {mesh!r}")
        if uneven not in ("error", "replicate"):
            raise MetaError(f'uneven is "error" or "replicate", found {uneven!r}')
        self.mesh, self.drops_uneven = mesh, uneven == "replicate"
        self.rules = list(rules.items() if isinstance(rules, Mapping) else rules)
        for rule in self.rules:
            if (
                not isinstance(rule, Sequence)
                or len(rule) != 2
                or not isinstance(rule[1], PartitionSpec)
            ):
                raise TypeError(
                    f'a rule is a pair such as ("*/kernel", P("model")), found {rule!r}'
                )
        self.table = Table(axes)
        for _, mesh_axes in () if self.table.is_ranked else self.table.pairs:
            self._mesh_axes(mesh_axes)
        self.fsdp = self._mesh_axes(fsdp or ())
        self.max_replicated = as_int(max_replicated, "max_replicated is a number of bytes")
        self.originals = None if like is None else Originals(like)
        self.memory_kind = None if memory_kind is None else as_memory_kind(memory_kind)
        self._done: dict[Any, Any] = {}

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
            raise MetaError(f"no path of like's is the end of a path here{example}")
        if self.table.is_ranked or not self.table.pairs:
            return
        known = {dim for meta in metas for dim in meta.shape or () if isinstance(dim, str)}
        specs = [*(spec for _, spec in self.rules), *(x.names for x in annotations)]
        known.update(name for spec in specs for entry in _names_in(spec) for name in entry)
        for spellings, _ in self.table.pairs:
            if known.isdisjoint(spellings):
                raise MetaError(
                    f"axes names {spellings[-1]!r}, which no dim is called; shard before binding"
                    + suggestions(str(spellings[0]), known)
                )

    def apply(
        self,
        path: str,
        meta: Meta,
        annotation: Annotation | None = None,
        alias: str | None = None,
    ) -> Meta:
        paths = (path,) if alias is None else (path, alias)
        rule = next(
            (spec for glob, spec in self.rules if any(matches(glob, x) for x in paths)), None
        )
        original = self.originals.find(*paths) if self.originals and rule is None else None
        key = id(meta), id(rule), annotation, original
        if key not in self._done:
            self._done[key] = self._shard(meta, rule, original, annotation)
        placed: Meta = self._done[key]
        return placed

    def _shard(
        self,
        meta: Meta,
        rule: PartitionSpec | None,
        original: Original | None,
        annotation: Annotation | None,
    ) -> Meta:
        if meta.dtype is STRING:
            return meta
        require_whole_values(meta.sharding if rule is None else rule)
        if rule is not None:
            splits, whole, _ = self._by_rule(meta, rule)
        else:
            splits, whole, _ = self._by_names(meta, annotation, is_binding=original is None)
        if original is not None:
            splits = inherited(meta.storage_shape, original)
        self._mesh_axes([axis for axes in splits for axis in axes])
        if self.drops_uneven:
            splits = even_splits(self.mesh, splits, meta.storage_shape)
        if self.fsdp and (rule is None or splits_of(rule)):
            splits = self._with_fsdp(meta, splits, whole)

        def follow(values: Any) -> Any:
            if not isinstance(values, Described):
                return values
            return self._placed(values, scale_splits(meta, values.shape, self.mesh, splits))

        return self._placed(meta, splits, quant=meta.quant and map_values(meta.quant, follow))

    def _by_rule(self, meta: Described, rule: PartitionSpec) -> Translation:
        found = self.table.translate(splits_of(rule), self.mesh.axis_names)
        if not self.table.is_ranked:
            self._mesh_axes(found.unknown)
        if has_rank(meta.shape) and len(rule) > len(meta.storage_shape or ()):
            raise MetaError(f"the rule's {format_spec(rule)} has more entries than {meta} has dims")
        return found

    def _by_names(
        self, meta: Described, annotation: Annotation | None, *, is_binding: bool
    ) -> Translation:
        """By the annotation, or else by the named dims, or else as the meta is split already."""
        shape, sharding = meta.shape or (), meta.sharding
        own = splits_of(sharding.spec) if isinstance(sharding, NamedSharding) else ()
        # A factored moment is boxed as its weight is, with names for dims that it lacks.
        if annotation and len(annotation.names) <= len(shape):
            names = _names_in(annotation.names)
            is_in_table = any(name in self.table.names for entry in names for name in entry)
            if is_in_table or not (own or is_abstract(sharding)):
                found = self.table.translate(names, self.mesh.axis_names, annotation.table)
                # As in Flax, the names are the first dims', unless they look like one layer's.
                if len(annotation.names) in (1, len(shape)) or not annotation.may_be_stacked:
                    return found
                if is_binding and any(found.splits):
                    raise MetaError(
                        f"the annotation {annotation.names} does not tell which dims of "
                        f"{format_shape(shape)} it names; give it an entry for each, as nnx.vmap "
                        'does with transform_metadata={nnx.PARTITION_NAME: "layers"}'
                    )
        named = [
            i for i, dim in enumerate(shape) if isinstance(dim, str) and dim in self.table.names
        ]
        if not named:
            return Translation(own)
        if not has_rank(shape[: named[-1] + 1]):
            raise MetaError(f"a spec cannot reach the dims after ... in {format_shape(shape)}")
        return self.table.translate(tuple((x,) if isinstance(x, str) else () for x in shape))

    def _with_fsdp(self, meta: Described, splits: Splits, whole: frozenset[int]) -> Splits:
        free = tuple(axis for axis in self.fsdp if not any(axis in axes for axes in splits))
        if not free:
            return splits
        # The inner dim of a blocked layout stays whole.
        shape: Any = ranked(meta.storage_shape)[: meta.ndim]
        padded = list(splits_of(splits, len(shape)))
        unsplit = [axis for axis in range(len(shape)) if not padded[axis] and axis not in whole]
        if not all(isinstance(shape[axis], int) for axis in unsplit):
            raise MetaError(
                f"fsdp cannot tell the largest dim of {format_shape(meta.shape)}; "
                "shard with axes=, bind, and then shard with fsdp="
            )
        ways = self._ways(free)
        fitting = [axis for axis in unsplit if shape[axis] and shape[axis] % ways == 0]
        if fitting:
            padded[max(fitting, key=shape.__getitem__)] = free
        elif (nbytes := _least_bytes(meta)) > self.max_replicated:
            raise MetaError(
                f"fsdp cannot split {altered(meta, name=None)} {ways} ways, and its "
                f"{format_bytes(nbytes)} exceed max_replicated; pad a dim, "
                "give it the rule P(), or raise max_replicated"
            )
        return tuple(padded)

    def _placed(self, meta: Meta, splits: Splits, **fields: Any) -> Meta:
        kind = self.memory_kind or memory_kind_of(meta.sharding)
        try:
            sharding = NamedSharding(
                self.mesh, spec_of(splits), memory_kind=None if kind == "device" else kind
            )
        except ValueError as error:
            raise MetaError(f"these devices have no {kind} memory: {error}") from None
        placed = meta.replace(sharding=sharding, **fields)
        is_open = self.drops_uneven and not meta.is_static
        return altered(placed, _drops_uneven=True) if is_open else placed

    def _ways(self, axes: Iterable[str]) -> int:
        return math.prod(self.mesh.shape[axis] for axis in axes)

    def _mesh_axes(self, names: str | Iterable[str]) -> tuple[str, ...]:
        axes = as_strings(names)
        for axis in axes:
            if axis not in self.mesh.axis_names:
                raise MetaError(f"{format_mesh(self.mesh)} has no axis {axis!r}")
            if axes.count(axis) > 1:
                raise MetaError(
                    f"mesh axis {axis!r} cannot split a tensor twice; choose with a rule"
                )
        return axes


def _least_bytes(meta: Described) -> int:
    """The tensor's bytes, with each unbound dim as 1."""
    if meta.dtype is None:
        return 0
    sizes = (dim for dim in meta.storage_shape or () if isinstance(dim, int))
    return meta.nbytes if meta.is_static else packed_bytes(math.prod(sizes), meta.dtype)


def _names_in(spec: Any) -> Splits:
    """Each dim's names. An unconstrained dim has none."""
    entries = getattr(spec, "partitions", spec)
    return splits_of(None if x is PartitionSpec.UNCONSTRAINED else x for x in entries)
