"""A tree or a graph in treescope, which is the viewer of Flax NNX and Penzai."""

from .._meta.display import Renderer, treescope_view
from .._meta.graph import GraphMeta
from .._meta.tree import TreeMeta
from .outline import Branch, outline_of


@treescope_view.register
def tree_in_treescope(tree: TreeMeta, path: str | None, renderer: Renderer) -> object:
    return _subtree(outline_of(tree), "TreeMeta({", "})", path, path)


@treescope_view.register
def graph_in_treescope(graph: GraphMeta, path: str | None, renderer: Renderer) -> object:
    from treescope.repr_lib import render_object_constructor

    def render_field(value: object, path: str | None) -> object:
        # treescope's own renderer would put a box with the notebook's view under each tree.
        if isinstance(value, TreeMeta):
            return tree_in_treescope(value, path, renderer)
        return renderer(value, path=path)

    names = ("name", "inputs", "outputs", "constants", "operations")
    fields = {name: getattr(graph, name) for name in names}
    return render_object_constructor(GraphMeta, fields, path, render_field)


def _subtree(
    branch: Branch, opening: str, closing: str, path: str | None, root_path: str | None
) -> object:
    """`path` is the expression that treescope offers to copy, and `root_path` the whole tree's."""
    from treescope import rendering_parts as parts

    children = []
    for child in branch.children:
        child_path = None
        if root_path is not None and child.path is not None:
            child_path = f"{root_path}[{child.path!r}]"
        if child.children:
            children.append(_subtree(child, f"{child.label}: {{", "}", child_path, root_path))
            continue
        line = parts.siblings_with_annotations(
            f"{child.label}: {_type(child)}",
            extra_annotations=[parts.comment_color(parts.text(f"  # {_sizes(child)}"))],
        )
        children.append(parts.build_one_line_tree_node(line, child_path))
    return parts.build_foldable_tree_node_from_children(
        opening,
        children,
        closing,
        comma_separated=True,
        path=path,
        first_line_annotation=parts.comment_color(
            parts.text(f"  # {branch.cells[1]}, {_sizes(branch)}")
        ),
    )


def _type(branch: Branch) -> str:
    """Such as `float32 [8,8]`, or `12 × float32 [8,8]`."""
    dtype, shape, *_ = branch.cells
    count, times, shape = shape.rpartition(" × ")
    return f"{count}{times}{dtype} {shape}"


def _sizes(branch: Branch) -> str:
    _, _, sharding, _, nbytes, per_device = branch.cells
    if sharding in ("unplaced", ""):
        return nbytes
    if sharding == "mixed":
        return f"{nbytes}, {per_device} per device"
    return f"{nbytes}, {per_device} per device, {sharding}"
