"""`eval_meta`: the metas of a function's result."""

import contextlib
from collections.abc import Callable
from typing import overload

import jax

from .._meta.tensor import TensorMeta
from .._meta.tree import TreeMeta, as_tree, flat_view, tree_of
from .._meta.types import PyTree
from .arguments import TracedArguments
from .nnx import TreeTransform, with_deferred_sharding


@overload
def eval_meta(fn: Callable[..., jax.Array], /, *args: PyTree, **kwargs: PyTree) -> TensorMeta: ...
@overload
def eval_meta(fn: Callable[..., object], /, *args: PyTree, **kwargs: PyTree) -> TreeMeta: ...
def eval_meta(
    fn: Callable[..., object], /, *args: PyTree, **kwargs: PyTree
) -> TensorMeta | TreeMeta:
    """The metas of a function's result, without running it.

    Args:
        fn: A function that JAX can trace.
        args: Its arguments. Metas and arrays among them are traced. Python scalars and other
            objects pass as they are, in and out.
        kwargs: Its keyword arguments, which are treated as `args` are.

    Returns:
        A `TensorMeta` if `fn` gives one array, or else a `TreeMeta`.

    Raises:
        MetaError: An argument has an unknown dtype or rank, or `fn` needs a named dim's size.

    >>> print(jm.eval_meta(lambda x: x.reshape(-1), jm.TensorMeta(("b", 3), "float32")))
    float32[3*b]
    """
    arguments = TracedArguments(args, kwargs)

    def run(adjust: TreeTransform | None) -> TreeMeta:
        # The result is described inside the trace, since it may hold leaves that JAX would refuse.
        results: list[TreeMeta] = []

        def describe_result(*tracers: object) -> None:
            results.append(as_tree(arguments.call(fn, tracers, adjust), scalars=False))

        with arguments.tracing():
            jax.eval_shape(describe_result, *arguments.structs)
        return results[0]

    result = None
    mesh = arguments.explicit_mesh()
    if mesh is not None:
        # The caller set no mesh. So if the function fails under this one, as a Linen module's may,
        # it is traced again without it.
        with contextlib.suppress(Exception), jax.sharding.use_abstract_mesh(mesh):
            result = with_deferred_sharding(run)
    if result is None:
        result = with_deferred_sharding(run)
    flat = flat_view(result).transform(arguments.on_real_mesh)
    if flat.is_lone and flat.metas:
        return flat.metas[0]
    return tree_of(flat)
