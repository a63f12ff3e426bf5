"""`describe`: the metas of arrays that exist."""

from typing import overload

from .arrays import Shaped, is_array
from .paths import join
from .tensor import TensorMeta, meta_of
from .tree import TreeMeta, as_tree, flat_view
from .types import PyTree


# Python's types cannot say "anything but an array", so the two overloads have to overlap.
@overload
def describe(  # type: ignore[overload-overlap]
    x: Shaped | complex, *, name: str | None = None, scalars: bool = True
) -> TensorMeta: ...
@overload
def describe(x: object, *, name: str | None = None, scalars: bool = True) -> TreeMeta: ...
def describe(x: PyTree, *, name: str | None = None, scalars: bool = True) -> TensorMeta | TreeMeta:
    """The meta of arrays that exist. No data moves.

    Args:
        x: Anything that has a shape and a dtype, a scalar, a Gymnasium space, or a pytree of
            those.
        name: The tensor's name or, in a tree, the front of each tensor's.
        scalars: Whether Python ints and floats in a tree are tensors, and not carried as they are.

    Returns:
        A `TensorMeta` for one array or scalar, and a `TreeMeta` for a tree.

    Raises:
        MetaError: JAX has no such dtype, or a container that holds tensors is no pytree.

    >>> print(jm.describe(np.zeros((2, 3), "float16"), name="x"))
    x: float16[2,3]
    """
    if isinstance(x, TensorMeta | int | float | complex) or is_array(x):
        meta = meta_of(x)
        return meta if name is None else meta.replace(name=name)
    tree = as_tree(x, scalars=scalars)
    flat = flat_view(tree)
    if flat.is_lone and not flat.metas:
        raise TypeError(f"expected an array or a pytree, found {type(x).__name__}")
    if flat.is_lone and not isinstance(x, TreeMeta):
        return describe(flat.metas[0], name=name)
    if name is None:
        return tree
    return tree.map(lambda path, meta: meta.replace(name=join(name, path)), with_path=True)
