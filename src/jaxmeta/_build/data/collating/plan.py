"""What `collate` works out once for its metas, and once for each size of batch."""

import functools
import math
from collections.abc import Hashable, Mapping, Sequence

import jax
from jax.sharding import NamedSharding, Sharding

from ...._meta.dtypes import STRING, traits
from ...._meta.errors import MetaError
from ...._meta.expressions import Polynomial, parse
from ...._meta.flat import FlatTree
from ...._meta.placement import count_ways, respec, splits_of
from ...._meta.settings import settings
from ...._meta.shapes import dim_names, format_shape, ranked
from ...._meta.tensor import TensorMeta, is_encoded, known_dtype
from ...._meta.tree import collision, tree_of
from ...._meta.value import altered
from ...memory import require_room
from ...placing import Library, Target
from ...resolving import DeviceOption, require_dtype, resolve


class BatchPlan:
    """A batch's tensors, which are its fields, and the named dims that they share."""

    def __init__(self, fields: FlatTree, library: Library) -> None:
        if not fields.metas:
            raise MetaError("the metas describe no tensor, so there is nothing to collate")
        self.fields = fields
        self.library = library
        self.batch = _batch_dim(fields)
        fields.each(lambda _, meta: _require_paddable(meta, self.batch, library))
        # The batch's name is first.
        self.names = (self.batch, *sorted(fields.dim_names() - {self.batch}))
        self.example_metas = [
            TensorMeta(ranked(meta.shape)[1:], meta.dtype) for meta in fields.metas
        ]
        # The dims that a mesh splits, and into how many parts.
        self.split_dims = _split_dims(fields)


def plan_for(flat: FlatTree, library: Library, override: Sharding | None) -> BatchPlan:
    """The plan for these metas, with the sharding `override` in place of their own."""
    return _kept_plan(flat.paths, flat.metas, tuple(map(id, flat.metas)), library, override)


@functools.lru_cache(maxsize=64)
def _kept_plan(
    paths: tuple[str, ...],
    metas: tuple[TensorMeta, ...],
    identities: Hashable,  # Equal metas may spell a sharding differently, or have another `uneven`.
    library: Library,
    override: Sharding | None,
) -> BatchPlan:
    for index, path in enumerate(paths):
        if path in paths[:index]:
            raise collision(path)

    def overridden(meta: TensorMeta) -> TensorMeta:
        if override is None or meta.dtype is STRING:
            return meta
        return meta.replace(sharding=override)

    return BatchPlan(_as_list(metas, paths).transform(overridden), library)


def _as_list(metas: Sequence[TensorMeta], paths: Sequence[str]) -> FlatTree:
    return FlatTree(jax.tree.structure([0] * len(metas)), metas, paths)


def _batch_dim(fields: FlatTree) -> str:
    def first_dim(_: str, meta: TensorMeta) -> str:
        shape = ranked(meta.shape)
        if not shape or not isinstance(shape[0], str) or not shape[0].isidentifier():
            raise MetaError(
                f"the first dim must be the batch's name, found {format_shape(shape)}; write it as "
                'in ("batch", "seq"), and give its size to collate, as in sizes={"batch": 8}'
            )
        return shape[0]

    names = fields.each(first_dim)
    for path, name in zip(fields.paths, names, strict=True):
        if name != names[0]:
            raise MetaError(
                f"the first dim is {names[0]} for {fields.paths[0]!r} and {name} for {path!r}; "
                "every tensor must start with the batch's dim"
            )
    return names[0]


def _require_paddable(meta: TensorMeta, batch: str, library: Library) -> None:
    dtype, shape = known_dtype(meta), ranked(meta.shape)
    require_dtype(dtype, "data", library)
    if traits(dtype).kind == "key":
        raise MetaError("PRNG keys cannot be padded; make them with jax.random.split")
    if is_encoded(meta):
        raise MetaError(
            "a quantized tensor or a padded layout cannot be collated; collate its real values, "
            "and then call quantize or relayout"
        )
    if batch in dim_names(shape[1:]):
        raise MetaError(f"only the first dim can be the batch's, found {format_shape(shape)}")
    for axis, dim in enumerate(shape):
        if dim is None:
            raise MetaError(
                f"axis {axis} of {format_shape(shape)} is unknown; give it a size, or a name, "
                "which its mask will have"
            )
        if isinstance(dim, str) and not parse(dim).never_falls:
            raise MetaError(
                f"dim {dim!r} may shrink as its names are padded; give it a name of its own"
            )


def _split_dims(fields: FlatTree) -> dict[Polynomial, int]:
    ways_by_dim: dict[Polynomial, int] = {}
    for meta in fields.metas:
        if not isinstance(meta.sharding, NamedSharding):
            continue
        for dim, axes in zip(ranked(meta.shape), splits_of(meta.sharding.spec), strict=False):
            if isinstance(dim, str) and axes:
                ways = count_ways(meta.sharding.mesh, axes)
                ways_by_dim[parse(dim)] = math.lcm(ways, ways_by_dim.get(parse(dim), 1))
    return ways_by_dim


def bound_fields(plan: BatchPlan, sizes: Mapping[str, int]) -> FlatTree:
    """The fields with these sizes. A size that a sharding cannot divide is refused."""
    return plan.fields.with_metas(tree_of(plan.fields).bind(sizes).values())


def targets_for(
    plan: BatchPlan, sizes: Mapping[str, int], device: DeviceOption
) -> tuple[list[Target], list[Target]]:
    """The arrays to make for the fields, and for the mask of each of the plan's names."""
    in_order = tuple(map(sizes.__getitem__, plan.names))
    if plan.library == "torch":
        return _targets(plan, in_order, device)  # PyTorch's default device is no part of the key
    if plan.library == "jax":
        device = None  # It is in the plan's shardings.
    return _kept_targets(plan, in_order, device, settings())


@functools.lru_cache(maxsize=1024)
def _kept_targets(
    plan: BatchPlan, sizes: tuple[int, ...], device: DeviceOption, jax_settings: Hashable
) -> tuple[list[Target], list[Target]]:
    return _targets(plan, sizes, device)


def _targets(
    plan: BatchPlan, sizes: tuple[int, ...], device: DeviceOption
) -> tuple[list[Target], list[Target]]:
    by_name = dict(zip(plan.names, sizes, strict=True))
    fields = bound_fields(plan, by_name)
    metas = [altered(meta, name=None) for meta in fields.metas]
    for name, size in by_name.items():
        shape = (size,) if name == plan.batch else (by_name[plan.batch], size)
        metas.append(TensorMeta(shape, "bool", sharding=_mask_sharding(plan, fields, name)))
    paths = [*fields.paths, *(f"the mask of {name}" for name in plan.names)]
    targets = resolve(_as_list(metas, paths), "data", plan.library, device)
    require_room(targets)
    return targets[: len(fields.metas)], targets[len(fields.metas) :]


def _mask_sharding(plan: BatchPlan, fields: FlatTree, name: str) -> Sharding | None:
    """How a field that has the dim splits the batch and that dim. The finest such split wins."""
    candidates: list[tuple[int, Sharding]] = []
    for stated, meta in zip(plan.fields.metas, fields.metas, strict=True):
        shape, sharding = ranked(stated.shape), meta.sharding
        if sharding is None or name not in dim_names(shape):
            continue
        parts = 1
        if isinstance(sharding, NamedSharding):
            splits = splits_of(sharding.spec, len(shape))
            kept = [splits[0]]
            if name in shape[1:]:
                kept.append(splits[shape.index(name)])
            parts = count_ways(sharding.mesh, sum(kept, ()))
            sharding = respec(sharding, kept)
        candidates.append((parts, sharding))
    if not candidates:
        # Strings take no sharding, and their masks go where the batch's does.
        return None if name == plan.batch else _mask_sharding(plan, fields, plan.batch)
    return max(candidates, key=lambda candidate: candidate[0])[1]
