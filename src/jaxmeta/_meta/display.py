"""How notebooks and treescope reach the views of a value.

They call methods of the value, but `_show` draws trees, and this folder cannot import it. So it
registers its views with the two functions here.
"""

import functools
from collections.abc import Callable
from typing import TypeAlias

# treescope's function that renders a child.
Renderer: TypeAlias = Callable[..., object]


@functools.singledispatch
def html_view(value: object) -> str | None:
    """`None` has a notebook show the `repr`."""
    return None


@functools.singledispatch
def treescope_view(value: object, path: str | None, renderer: Renderer) -> object:
    """The `repr`, in place of the list of every field that treescope would make."""
    from treescope import rendering_parts as parts

    first, *others = repr(value).split("\n")
    if not others:
        return parts.build_one_line_tree_node(first, path)
    contents = parts.fold_condition(
        collapsed=parts.text(f"{first} ..."), expanded=parts.on_separate_lines([first, *others])
    )
    return parts.build_custom_foldable_tree_node(
        contents, path, expand_state=parts.ExpandState.WEAKLY_EXPANDED
    )
