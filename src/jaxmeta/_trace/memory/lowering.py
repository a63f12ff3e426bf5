"""From a step and the metas of its arguments to the program that a real call would compile."""

import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
from jax.extend.core import JaxprEqn, jaxpr_as_fun
from jax.sharding import AbstractMesh, Mesh, NamedSharding, Sharding

from ..._meta.errors import MetaError
from ..._meta.flat import FlatTree
from ..._meta.paths import flatten_without_paths
from ..._meta.types import PyTree
from ..arguments import traceable
from ..calls import JaxprBody
from ..nnx import explaining_changed_modules, modules_held_by, with_cloned_modules
from .liveness import require_addressable

_JITTED = type(jax.jit(lambda: None))


class LoweredStep(NamedTuple):
    """`arguments` are the metas that it was traced with, as the tuple of the step's arguments."""

    arguments: FlatTree
    body: JaxprBody
    lowered: jax.stages.Lowered


def lower_step(step: Callable[..., object], arguments: FlatTree) -> LoweredStep:
    """Traces and lowers, which is all the work before the compiler's."""
    meshes = [mesh for mesh in _meshes_of(arguments) if isinstance(mesh, Mesh)]
    has_mesh_set = not jax.sharding.get_abstract_mesh().empty
    try:
        return _lower(step, arguments)
    except Exception:
        if len(meshes) != 1 or has_mesh_set:
            raise
    # A step that is written for `jax.set_mesh` may be planned before the mesh is set.
    with jax.set_mesh(meshes[0]):
        return _lower(step, arguments)


def _lower(step: Callable[..., object], arguments: FlatTree) -> LoweredStep:
    structs = arguments.each(lambda _, meta: traceable(meta))
    with explaining_changed_modules():
        if isinstance(step, _JITTED):
            traced = step.trace(*arguments.rebuild(structs))
        else:
            traced = jax.jit(_on_tensors(step, arguments), keep_unused=True).trace(*structs)
            equations = traced.jaxpr.eqns
            if len(equations) == 1 and equations[0].primitive.name == "jit":
                traced = _trace_alone(equations[0], traced, structs)
    body = JaxprBody.of(traced.jaxpr)
    require_addressable(body.jaxpr)
    try:
        with warnings.catch_warnings():
            # The figures tell how much of a donation is used, and Equinox hides this too.
            warnings.filterwarnings("ignore", "Some donated buffers were not usable")
            return LoweredStep(arguments, body, traced.lower())
    except ValueError as error:
        if "only AbstractMesh exists" in str(error):
            raise _without_devices(None) from error
        raise


def _on_tensors(step: Callable[..., object], arguments: FlatTree) -> Callable[..., list[object]]:
    """The step as a function from its arguments' tensors to all the arrays that it leaves behind.

    Those are its results, and what it changed in place, as an NNX step does its model. Without
    the latter, the compiler would drop the backward pass and the update as unused.
    """

    def call(*tracers: object) -> list[object]:
        args = arguments.rebuild(tracers)
        cloned = with_cloned_modules(step)
        changeable = (args, modules_held_by(cloned))
        before = _arrays_in(changeable)
        results = _arrays_in(cloned(*args))
        known = set(map(id, before + results))
        return results + [array for array in _arrays_in(changeable) if id(array) not in known]

    return call


def _arrays_in(tree: PyTree) -> list[object]:
    leaves, _ = flatten_without_paths(tree)
    return [leaf for leaf in leaves if isinstance(leaf, jax.Array)]


def _trace_alone(
    call: JaxprEqn, around: jax.stages.Traced, structs: list[object]
) -> jax.stages.Traced:
    """The one jitted function that a wrapper calls, such as `nnx.jit` or a `partial` does.

    Inside another `jit` it would lose its donation.
    """
    outer = JaxprBody.of(around.jaxpr)
    given = dict(zip(map(id, outer.jaxpr.invars), structs, strict=True))
    # An array that the wrapper closes over is an argument of the jitted function.
    given.update(zip(map(id, outer.jaxpr.constvars), outer.consts, strict=True))
    inputs = []
    for variable in call.invars:
        aval: Any = variable.aval
        unplaced = jax.ShapeDtypeStruct(aval.shape, aval.dtype, weak_type=aval.weak_type)
        inputs.append(given.get(id(variable), unplaced))

    def stated(name: str) -> list[Sharding | None]:
        return [each if isinstance(each, Sharding) else None for each in call.params[name]]

    jitted = jax.jit(
        jaxpr_as_fun(call.params["jaxpr"]),
        in_shardings=tuple(stated("in_shardings")),
        out_shardings=stated("out_shardings"),
        donate_argnums=[i for i, donated in enumerate(call.params["donated_invars"]) if donated],
        keep_unused=call.params["keep_unused"],
    )
    return jitted.trace(*inputs)


def require_devices(arguments: FlatTree) -> None:
    """Refuses a mesh without devices, for which there is no compiler."""
    meshes = _meshes_of(arguments)
    for mesh in meshes:
        if isinstance(mesh, AbstractMesh):
            raise _without_devices(mesh)
    # JAX would compile for one device, without a word.
    ambient = jax.sharding.get_abstract_mesh()
    if not meshes and not ambient.empty and jax.sharding.get_mesh().empty:
        raise _without_devices(ambient)


def _meshes_of(arguments: FlatTree) -> set[Mesh | AbstractMesh]:
    shardings = [meta.sharding for meta in arguments.metas]
    return {sharding.mesh for sharding in shardings if isinstance(sharding, NamedSharding)}


def _without_devices(mesh: AbstractMesh | None) -> MetaError:
    """`mesh` is `None` if only the step knows it."""
    count, layout = "COUNT", "SHAPE, NAMES, AXIS_TYPES"
    if mesh is not None:
        types = ", ".join(f"jax.sharding.AxisType.{kind.name}" for kind in mesh.axis_types)
        count, layout = str(mesh.size), f"{mesh.axis_sizes}, {mesh.axis_names}, ({types},)"
    return MetaError(
        "the mesh is an AbstractMesh, and the compiler needs devices. The CPU can stand in for "
        "them, with its own temporaries. Start the program with\n"
        f'    jax.config.update("jax_num_cpu_devices", {count})\n'
        '    devices = jax.devices("cpu")\n'
        "and in place of the AbstractMesh use\n"
        f"    mesh = jax.make_mesh({layout}, devices=devices)\n"
        "For a TPU's own figures without a TPU, install jax[tpu] and name your slice in\n"
        "  from jax.experimental import topologies\n"
        '  devices = topologies.get_topology_desc("v5e:16x16", "tpu").devices'
    )
