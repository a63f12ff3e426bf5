"""Tracing a function on descriptions of its arguments."""

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence

import jax
import numpy as np
from jax.extend.core import InconclusiveDimensionOperation
from jax.sharding import AbstractMesh, Mesh, NamedSharding

from .._meta.arrays import is_array
from .._meta.dtypes import STRING, allows_explicit_x64, canonical_dtype, require_held
from .._meta.errors import MetaError
from .._meta.flat import FlatTree
from .._meta.paths import flatten_with_paths
from .._meta.placement import is_abstract, remesh
from .._meta.symbolic import struct_of, tracing_names
from .._meta.tensor import TensorMeta, meta_of
from .._meta.tree import TreeMeta, as_tree, flat_view
from .._meta.types import PyTree
from .._meta.value import altered, is_value
from .nnx import TreeTransform, explaining_changed_modules, with_cloned_modules

# What JAX raises when a function needs the size of a symbolic dim.
_SYMBOLIC_ERRORS = (InconclusiveDimensionOperation, TypeError, ValueError, NotImplementedError)


class TracedArguments:
    """A call's arguments: the tensors, which are traced, and the rest, which pass as they are."""

    def __init__(self, args: tuple[PyTree, ...], kwargs: Mapping[str, PyTree]) -> None:
        self._flat = flat_arguments({"args": args, "kwargs": kwargs})
        # What JAX is given for each tensor.
        self.structs = self._flat.each(lambda _, meta: traceable(meta))
        self._abstract_meshes: set[AbstractMesh] = set()
        # A tracer knows only its abstract mesh, by which the real one is looked up here.
        self._real_meshes: dict[Mesh | AbstractMesh, Mesh] = {}
        for sharding in {meta.sharding for meta in self._flat.metas}:
            if isinstance(sharding, NamedSharding):
                self._abstract_meshes.add(sharding.mesh.abstract_mesh)
                if isinstance(sharding.mesh, Mesh):
                    self._real_meshes[sharding.mesh.abstract_mesh] = sharding.mesh
        # `get_mesh` raises inside `jit`.
        with contextlib.suppress(ValueError):
            ambient = jax.sharding.get_mesh()
            self._real_meshes.setdefault(ambient.abstract_mesh, ambient)

    def described(self) -> tuple[tuple[PyTree, ...], dict[str, PyTree]]:
        """`args` and `kwargs`, with a meta for each tensor."""
        tree = self._flat.rebuild(self._flat.metas)
        return tree["args"], tree["kwargs"]

    def call(
        self,
        fn: Callable[..., object],
        tracers: Sequence[object],
        adjust: TreeTransform | None = None,
    ) -> PyTree:
        """Calls `fn` with `tracers` in place of the tensors. `adjust` may change the arguments."""
        tree = self._flat.rebuild(tracers)
        if adjust is not None:
            tree = adjust(tree)
        return with_cloned_modules(fn)(*tree["args"], **tree["kwargs"])

    @contextlib.contextmanager
    def tracing(self) -> Iterator[None]:
        """Makes the named dims usable, and explains a failure that they or Flax NNX cause."""
        names = self._flat.dim_names()
        try:
            with tracing_names(names), explaining_changed_modules():
                yield
        except MetaError:
            raise
        except _SYMBOLIC_ERRORS as error:
            if all(meta.is_static for meta in self._flat.metas):
                raise
            fix = "name and bind them"
            if names:
                bindings = ", ".join(f"{name}=..." for name in sorted(names))
                fix = f"call .bind({bindings})"
            raise MetaError(
                "JAX could not trace the function with named or unknown dims; "
                f"if they are the cause, {fix} first. {type(error).__name__}: {error}"
            ) from error

    def explicit_mesh(self) -> AbstractMesh | None:
        """The mesh to trace under, if none is set and the arguments share one Explicit mesh.

        Without it, functions such as `jnp.zeros_like` would drop their argument's splits.
        """
        if len(self._abstract_meshes) != 1 or not jax.sharding.get_abstract_mesh().empty:
            return None
        (mesh,) = self._abstract_meshes
        return mesh if mesh.are_all_axes_explicit else None

    def on_real_mesh(self, meta: TensorMeta) -> TensorMeta:
        """A tracer's meta, for use after the trace: on the real mesh, if there is one."""
        if meta.quant is not None:
            meta = altered(meta, quant=jax.tree.map(self.without_tracer, meta.quant))
        sharding = meta.sharding
        if not isinstance(sharding, NamedSharding) or not is_abstract(sharding):
            return meta
        if sharding.mesh.auto_axes:
            # The compiler has yet to choose the splits along those axes.
            return altered(meta, sharding=None)
        mesh = self._real_meshes.get(sharding.mesh, sharding.mesh)
        return altered(meta, sharding=remesh(sharding, mesh))

    def without_tracer(self, leaf: object) -> object:
        """`leaf`, or its meta if it is a tracer: a traced scale must not outlive its trace."""
        if isinstance(leaf, jax.core.Tracer):
            return self.on_real_mesh(meta_of(leaf))
        return leaf


def flat_arguments(tree: PyTree) -> FlatTree:
    paths, leaves, structure = flatten_with_paths(tree, is_value)
    described = list(map(_as_passed, leaves))
    if any(isinstance(leaf, TreeMeta) for leaf in described):
        return flat_view(as_tree(structure.unflatten(described), scalars=False, opaque=True))
    return FlatTree(structure, described, paths)


def _as_passed(leaf: object) -> object:
    """An array's meta, with 64 bits narrowed to 32 wherever a real call would narrow them."""
    if not is_array(leaf):
        return leaf
    if allows_explicit_x64() and not isinstance(leaf, np.ndarray | np.generic):
        return meta_of(leaf)
    return meta_of(leaf).canonical()


def traceable(meta: TensorMeta) -> object:
    if meta.dtype is STRING:
        raise MetaError("JAX cannot trace strings; close over them, or leave them out")
    if meta.dtype is not None:
        require_held(meta.dtype)
    if canonical_dtype(meta.dtype) is meta.dtype:
        return struct_of(meta)
    # JAX 0.10 narrows a struct even where it allows 64 bits on request.
    return jax.typeof(struct_of(meta)).update(dtype=meta.dtype)
