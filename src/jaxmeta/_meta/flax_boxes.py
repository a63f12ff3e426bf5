"""The logical names in Flax's boxes around tensors: NNX's Variables and Linen's `Partitioned`."""

from collections.abc import Hashable, Iterator, Mapping
from typing import Any, NamedTuple

import jax

from .imported import imported_class
from .nodes import nodes_in
from .placement import SpecEntry
from .types import TreeDef

# The field that holds the names has changed between Flax's releases, and differs in Linen.
_NAME_FIELDS = ("out_sharding", "sharding_names", "names")


class Annotation(NamedTuple):
    """A box's logical names, and its own rules: pairs of a logical name and mesh axes."""

    names: tuple[SpecEntry, ...]
    rules: tuple[Hashable, ...]
    # NNX lets `vmap` stack a tensor and leave its names as they were. Linen does not.
    may_be_stacked: bool


def annotations_in(structure: TreeDef) -> dict[int, Annotation]:
    """The annotation of each leaf that has one, by its position."""
    annotations = {}
    classes = _linen_box_class() + imported_class("flax.nnx", "Variable")
    for position, box_structure in _boxes_in(structure, classes):
        annotation = _annotation_of(box_structure.unflatten([position]))
        if annotation is not None:
            annotations[position] = annotation
    return annotations


def linen_box_positions(structure: TreeDef) -> list[int]:
    """The position of each leaf that a Linen box holds."""
    return [position for position, _ in _boxes_in(structure, _linen_box_class())]


def _linen_box_class() -> tuple[type, ...]:
    return imported_class("flax.core.meta", "AxisMetadata")


def _boxes_in(structure: TreeDef, classes: tuple[type, ...]) -> Iterator[tuple[int, TreeDef]]:
    """The structure of each box that holds one leaf, with that leaf's position."""
    for position, node in nodes_in(structure, classes):
        if node.num_leaves == 1:
            yield position, node


def _annotation_of(box: object) -> Annotation | None:
    fields: Mapping[str, object]
    if hasattr(box, "get_metadata"):
        fields = box.get_metadata()
    else:
        fields = getattr(box, "metadata", None) or vars(box)
    names = next(filter(None, map(fields.get, _NAME_FIELDS)), None)
    # NNX also takes a whole `NamedSharding`.
    names = getattr(names, "spec", names)
    if not isinstance(names, tuple | list | jax.P):
        return None
    rules = fields.get("sharding_rules") or fields.get("rules") or ()
    is_nnx = hasattr(box, "get_metadata")
    return Annotation(_hashable(tuple(names)), _hashable(rules), may_be_stacked=is_nnx)


def _hashable(value: object) -> Any:
    """`value`, with a tuple for each list in it."""
    if isinstance(value, tuple | list):
        return tuple(map(_hashable, value))
    return value
