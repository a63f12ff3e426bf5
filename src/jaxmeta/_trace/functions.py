"""Tracing a function on descriptions of its arguments."""

import contextlib
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any, overload

import jax
import numpy as np
from jax.extend.core import InconclusiveDimensionOperation
from jax.sharding import Mesh, NamedSharding

from .._meta.arrays import is_array
from .._meta.dtypes import STRING, allows_explicit_x64, canonical_dtype, require_held
from .._meta.errors import MetaError
from .._meta.placement import is_abstract, remesh
from .._meta.symbolic import struct_of, tracing_names
from .._meta.tensor import TensorMeta, meta_of
from .._meta.tree import TreeMeta, as_tree, flat_view, tree_of
from .._meta.value import altered, is_value
from .nnx import as_it_is, with_deferred_sharding, with_own_variables


class Arguments:
    """A call's arguments: the tensors, which are traced, and the rest, which pass as they are."""

    def __init__(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        described = jax.tree.map(_as_passed, {"args": args, "kwargs": kwargs}, is_leaf=is_value)
        self.tree = as_tree(described, scalars=False, opaque=True)
        self.flat = flat_view(self.tree)
        self.structs = self.flat.each(lambda _, meta: _traceable(meta))
        shardings = {meta.sharding for meta in self.flat.metas}
        self.meshes = {
            sharding.mesh.abstract_mesh: sharding.mesh
            for sharding in shardings
            if isinstance(sharding, NamedSharding) and isinstance(sharding.mesh, Mesh)
        }
        # There is no asking for the ambient mesh inside `jit`.
        with contextlib.suppress(ValueError):
            ambient = jax.sharding.get_mesh()
            self.meshes.setdefault(ambient.abstract_mesh, ambient)

    def call(
        self,
        fn: Callable[..., Any],
        tracers: Sequence[Any],
        adjust: Callable[[Any], Any] = as_it_is,
    ) -> Any:
        rebuilt = adjust(self.flat.rebuild(tracers))
        return with_own_variables(fn)(*rebuilt["args"], **rebuilt["kwargs"])

    @contextlib.contextmanager
    def tracing(self) -> Iterator[None]:
        """Makes the named dims usable, and explains a failure that they cause."""
        names = self.flat.dim_names()
        try:
            with tracing_names(names):
                yield
        except MetaError:
            raise
        except (
            InconclusiveDimensionOperation,
            TypeError,
            ValueError,
            NotImplementedError,
        ) as error:
            if self.tree.is_static:
                raise
            advice = f".bind({', '.join(f'{name}=...' for name in sorted(names))})"
            raise MetaError(
                "JAX could not trace the function with named or unknown dims; "
                f"if they are the cause, {'call ' + advice if names else 'name and bind them'} "
                f"first. {type(error).__name__}: {error}"
            ) from error
        except getattr(sys.modules.get("flax.errors"), "TraceContextError", ()) as error:
            raise MetaError(
                "the function changes an NNX module that it closes over; "
                "pass the module itself, or make it an argument of the function"
            ) from error

    def explicit_mesh(self) -> Any:
        """Their one Explicit mesh if none is set, without which `zeros_like` drops the splits."""
        shardings = {meta.sharding for meta in self.flat.metas}
        meshes = [*{x.mesh.abstract_mesh for x in shardings if isinstance(x, NamedSharding)}]
        is_needed = len(meshes) == 1 and jax.sharding.get_abstract_mesh().empty
        return meshes[0] if is_needed and meshes[0].are_all_axes_explicit else None

    def placed(self, meta: TensorMeta) -> TensorMeta:
        """A tracer's meta, on the real mesh if there is one."""
        if meta.quant is not None:
            meta = altered(meta, quant=jax.tree.map(self.untraced, meta.quant))
        sharding = meta.sharding
        if not isinstance(sharding, NamedSharding) or not is_abstract(sharding):
            return meta
        if sharding.mesh.auto_axes:
            # The compiler has yet to choose the splits along those axes.
            return altered(meta, sharding=None)
        return altered(
            meta, sharding=remesh(sharding, self.meshes.get(sharding.mesh, sharding.mesh))
        )

    def untraced(self, leaf: Any) -> Any:
        """A scale that must not outlive its trace is described instead."""
        return self.placed(meta_of(leaf)) if isinstance(leaf, jax.core.Tracer) else leaf


def _as_passed(leaf: Any) -> Any:
    """An array's meta, narrowed as it would be on its way into the real call."""
    if not is_array(leaf):
        return leaf
    is_kept = allows_explicit_x64() and not isinstance(leaf, np.ndarray | np.generic)
    return meta_of(leaf) if is_kept else meta_of(leaf).canonical()


def _traceable(meta: TensorMeta) -> Any:
    if meta.dtype is STRING:
        raise MetaError("JAX cannot trace strings; close over them, or leave them out")
    require_held(meta.dtype)
    if canonical_dtype(meta.dtype) is meta.dtype:
        return struct_of(meta)
    # JAX 0.10 narrows a struct even where it allows 64 bits on request.
    return jax.typeof(struct_of(meta)).update(dtype=meta.dtype)


@overload
def eval_meta(fn: Callable[..., jax.Array], /, *args: Any, **kwargs: Any) -> TensorMeta: ...
@overload
def eval_meta(fn: Callable[..., object], /, *args: Any, **kwargs: Any) -> TreeMeta: ...
def eval_meta(fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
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
    arguments = Arguments(args, kwargs)

    def run(adjust: Callable[[Any], Any]) -> TreeMeta:
        results: list[TreeMeta] = []

        def describe_result(*tracers: Any) -> None:
            results.append(as_tree(arguments.call(fn, tracers, adjust), scalars=False))

        with arguments.tracing():
            jax.eval_shape(describe_result, *arguments.structs)
        return results[0]

    described = None
    if (mesh := arguments.explicit_mesh()) is not None:
        # The caller set no mesh, so a function that fails under one, as Linen's may, gets none.
        with contextlib.suppress(Exception), jax.sharding.use_abstract_mesh(mesh):
            described = with_deferred_sharding(run)
    if described is None:
        described = with_deferred_sharding(run)
    flat = flat_view(described).transform(arguments.placed)
    return flat.metas[0] if flat.is_lone and flat.metas else tree_of(flat)
