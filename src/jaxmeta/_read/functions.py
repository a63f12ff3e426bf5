"""Tracing a function on descriptions of its arguments."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
from jax.extend.core import InconclusiveDimensionOperation
from jax.sharding import Mesh, NamedSharding

from .._meta.arrays import is_array
from .._meta.dtypes import STRING, require_held
from .._meta.errors import MetaError
from .._meta.placement import is_abstract, remesh
from .._meta.symbolic import struct_of, tracing_names
from .._meta.tensor import TensorMeta, meta_of
from .._meta.tree import TreeMeta, as_tree, is_value, unwrapped


class Arguments:
    """A call's arguments: the tensors, which are traced, and the rest, which pass as they are."""

    def __init__(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        # JAX narrows a 64-bit array on the way in, so the real call would see it narrowed too.
        described = jax.tree.map(
            lambda leaf: meta_of(leaf).canonical() if is_array(leaf) else leaf,
            {"args": args, "kwargs": kwargs},
            is_leaf=is_value,
        )
        self.tree = as_tree(described, scalars=False, opaque=True)
        self.structs = self.tree._each(lambda _, meta: _traceable(meta))
        shardings = {meta.sharding for meta in self.tree._metas}
        self.meshes = {
            sharding.mesh.abstract_mesh: sharding.mesh
            for sharding in shardings
            if isinstance(sharding, NamedSharding) and isinstance(sharding.mesh, Mesh)
        }
        # There is no asking for the ambient mesh inside `jit`.
        with contextlib.suppress(ValueError):
            ambient = jax.sharding.get_mesh()
            self.meshes.setdefault(ambient.abstract_mesh, ambient)

    def call(self, fn: Callable[..., Any], tracers: Sequence[Any]) -> Any:
        rebuilt = self.tree._rebuild(tracers)
        return fn(*rebuilt["args"], **rebuilt["kwargs"])

    @contextlib.contextmanager
    def tracing(self) -> Iterator[None]:
        """Makes the named dims usable, and explains a failure that they cause."""
        names = self.tree._dim_names()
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

    def placed(self, meta: TensorMeta) -> TensorMeta:
        """A tracer's meta, on the real mesh if there is one."""
        if meta.quant is not None:
            meta = meta._with(quant=jax.tree.map(self.untraced, meta.quant))
        sharding = meta.sharding
        if not isinstance(sharding, NamedSharding) or not is_abstract(sharding):
            return meta
        if sharding.mesh.auto_axes:
            # The compiler has yet to choose the splits along those axes.
            return meta._with(sharding=None)
        return meta._with(sharding=remesh(sharding, self.meshes.get(sharding.mesh, sharding.mesh)))

    def untraced(self, leaf: Any) -> Any:
        """A scale that must not outlive its trace is described instead."""
        return self.placed(meta_of(leaf)) if isinstance(leaf, jax.core.Tracer) else leaf


def _traceable(meta: TensorMeta) -> jax.ShapeDtypeStruct:
    if meta.dtype is STRING:
        raise MetaError("JAX cannot trace strings; close over them, or leave them out")
    require_held(meta.dtype)
    return struct_of(meta)


def eval_meta(fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """The metas of `fn`'s result, without running it.

    Metas and arrays among the arguments are traced. Python scalars and other objects pass as they
    are, in and out.

    >>> print(eval_meta(lambda x: x.reshape(-1), TensorMeta(("b", 3), "float32")))
    float32[3*b]
    """
    arguments = Arguments(args, kwargs)
    results: list[TreeMeta] = []

    def describe_result(*tracers: Any) -> None:
        results.append(as_tree(arguments.call(fn, tracers), scalars=False))

    with arguments.tracing():
        jax.eval_shape(describe_result, *arguments.structs)
    return unwrapped(results[0]._transform(arguments.placed))
