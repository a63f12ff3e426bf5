"""Finding the containers of some class in a tree's structure."""

from collections.abc import Iterator

from .types import TreeDef


def nodes_in(structure: TreeDef, classes: tuple[type, ...]) -> Iterator[tuple[int, TreeDef]]:
    """The structure of each outermost such container, with the index of its first leaf."""
    if not classes:
        return
    index = 0
    waiting = [structure]
    while waiting:
        node = waiting.pop()
        type_and_data = node.node_data()
        if type_and_data is None:  # A leaf.
            index += 1
        elif issubclass(type_and_data[0], classes):
            yield index, node
            index += node.num_leaves
        else:
            waiting.extend(reversed(node.children()))
