"""What Flax's boxes around tensors say: NNX's Variables, and Linen's `Partitioned`."""

import sys
from typing import Any, NamedTuple

import jax


class Annotation(NamedTuple):
    """A spec of logical names, and the pairs that the box itself has to translate them."""

    names: tuple[Any, ...]
    table: tuple[Any, ...]
    # NNX lets `vmap` stack a tensor and leave its names as they were. Linen does not.
    may_be_stacked: bool


def annotations_in(structure: Any) -> dict[int, Annotation]:
    """The annotation of each leaf that has one, by its position."""
    found = {}
    for position, box in _boxes_in(structure, "flax.core.meta.AxisMetadata", "flax.nnx.Variable"):
        if is_variable := hasattr(type(box), "get_metadata"):
            fields = box.get_metadata()
        else:
            fields = getattr(box, "metadata", None) or vars(box)
        names = next(
            filter(None, map(fields.get, ("out_sharding", "sharding_names", "names"))), None
        )
        names = getattr(names, "spec", names)
        if isinstance(names, tuple | list | jax.P):
            table = fields.get("sharding_rules") or fields.get("rules") or ()
            found[position] = Annotation(_frozen(tuple(names)), _frozen(table), is_variable)
    return found


def linen_box_positions(structure: Any) -> list[int]:
    """The position of each leaf that a Linen box holds."""
    return [position for position, _ in _boxes_in(structure, "flax.core.meta.AxisMetadata")]


def _boxes_in(structure: Any, *names: str) -> list[tuple[int, Any]]:
    """Each box that holds one leaf, with that leaf's position."""
    # A box can only exist once its owner has imported Flax.
    places = (name.rpartition(".") for name in names)
    classes = tuple(getattr(sys.modules[m], name) for m, _, name in places if m in sys.modules)
    if not classes:
        return []
    numbered = structure.unflatten(range(structure.num_leaves))
    nodes = jax.tree.leaves(numbered, lambda node: isinstance(node, classes))
    held = ((jax.tree.leaves(node), node) for node in nodes if type(node) is not int)
    return [(positions[0], node) for positions, node in held if len(positions) == 1]


def _frozen(value: Any) -> Any:
    return tuple(map(_frozen, value)) if isinstance(value, tuple | list) else value
