"""`shard`: choosing each tensor's partition spec from rules, named dims and FSDP."""

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, TypeVar

from jax.sharding import AbstractMesh, Mesh, NamedSharding, PartitionSpec

from .described import Described
from .dtypes import STRING, packed_bytes
from .errors import MetaError, format_bytes, suggestions
from .paths import as_strings, matches
from .placement import (
    Splits,
    format_mesh,
    format_spec,
    is_offloaded,
    require_whole_values,
    spec_of,
    splits_of,
)
from .quant import blocks_by_axis, map_values
from .shapes import as_dim, as_int, format_shape, has_rank, ranked
from .value import altered

Meta = TypeVar("Meta", bound=Described)
Rules = Iterable[tuple[str, PartitionSpec]] | Mapping[str, PartitionSpec]
Axes = Mapping[str, str | Sequence[str] | None]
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
    ) -> None:
        if not isinstance(mesh, Mesh | AbstractMesh):
            raise TypeError(f"expected a Mesh or an AbstractMesh, found {mesh!r}")
        self.mesh = mesh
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
        if not isinstance(axes, Mapping | None):
            raise TypeError(f'axes is a dict such as {{"batch": "data"}}, found {axes!r}')
        self.axes = {as_dim(dim): self._mesh_axes(to or ()) for dim, to in (axes or {}).items()}
        self.fsdp = self._mesh_axes(fsdp or ())
        self.max_replicated = as_int(max_replicated, "max_replicated is a number of bytes")
        self.done: dict[tuple[int, int | None], Any] = {}

    def require_used(self, paths: Sequence[str], metas: Sequence[Described]) -> None:
        """Refuses a rule or a name that applies nowhere, as a typo would leave tensors whole."""
        for glob, _ in self.rules:
            if not any(matches(glob, path) for path in paths):
                raise MetaError(
                    f"the rule {glob!r} matches no tensor; a glob must match a whole path"
                    + (
                        suggestions(glob, paths[:1000])
                        or (f", such as {paths[0]!r}" if paths else "")
                    )
                )
        if not self.axes:
            return
        dims = {dim for meta in metas for dim in meta.shape or () if isinstance(dim, str)}
        for name in self.axes.keys() - dims:
            raise MetaError(
                f"axes names {name!r}, which no dim is called; shard before binding"
                + suggestions(str(name), dims)
            )

    def apply(self, path: str, meta: Meta) -> Meta:
        rule = next((i for i, (glob, _) in enumerate(self.rules) if matches(glob, path)), None)
        key = id(meta), rule
        if key not in self.done:
            self.done[key] = self._shard(meta, None if rule is None else self.rules[rule][1])
        placed: Meta = self.done[key]
        return placed

    def _shard(self, meta: Meta, rule: PartitionSpec | None) -> Meta:
        if meta.dtype is STRING:
            return meta
        require_whole_values(meta.sharding if rule is None else rule)
        splits = splits_of(rule) if rule is not None else self._base(meta)
        self._mesh_axes([axis for axes in splits for axis in axes])
        if rule is not None and has_rank(meta.shape) and len(rule) > len(meta.storage_shape or ()):
            raise MetaError(f"the rule's {format_spec(rule)} has more entries than {meta} has dims")
        if self.fsdp and (rule is None or splits):
            splits = self._with_fsdp(meta, splits)
        quant = meta.quant and map_values(meta.quant, lambda x: self._follow(x, meta, splits))
        return meta.replace(sharding=self._sharding(meta, splits), quant=quant)

    def _base(self, meta: Described) -> Splits:
        shape = meta.shape or ()
        named = [i for i, dim in enumerate(shape) if dim in self.axes]
        if named:
            if not has_rank(shape[: named[-1] + 1]):
                raise MetaError(f"a spec cannot reach the dims after ... in {format_shape(shape)}")
            return splits_of(self.axes.get(dim, ()) for dim in shape)
        return splits_of(meta.sharding.spec) if isinstance(meta.sharding, NamedSharding) else ()

    def _with_fsdp(self, meta: Described, splits: Splits) -> Splits:
        free = tuple(axis for axis in self.fsdp if not any(axis in axes for axes in splits))
        if not free:
            return splits
        # The inner dim of a blocked layout stays whole.
        shape: Any = ranked(meta.storage_shape)[: meta.ndim]
        padded = list(splits_of(splits, len(shape)))
        unsplit = [axis for axis in range(len(shape)) if not padded[axis]]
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

    def _follow(self, values: Any, meta: Any, splits: Splits) -> Any:
        """A described scale or zero point, split as the dims that it varies along are."""
        if not isinstance(values, Described):
            return values
        quant, own = meta.quant, []
        if values.shape:
            along = blocks_by_axis(quant.axis, quant.block_size, meta.ndim)
            padded = splits_of(splits, meta.ndim)
            for dim, axis in zip(
                values.shape, range(meta.ndim) if quant.block_size else along, strict=True
            ):
                fits = not isinstance(dim, int) or dim % self._ways(padded[axis]) == 0
                own.append(padded[axis] if fits else ())
        return values.replace(sharding=self._sharding(values, tuple(own)))

    def _sharding(self, meta: Any, splits: Splits) -> NamedSharding:
        memory_kind = meta.sharding.memory_kind if is_offloaded(meta.sharding) else None
        return NamedSharding(self.mesh, spec_of(splits), memory_kind=memory_kind)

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
