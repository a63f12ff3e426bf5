"""The jaxprs inside an equation, such as a loop's body or the function that `jit` calls."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import jax
from jax.extend.core import Jaxpr, JaxprEqn

# Primitives that do nothing but call their jaxpr once.
_CALLS = {
    "jit",
    "pjit",
    "call",
    "closed_call",
    "eval_jaxpr",
    "composite",
    "compute_on",
    "cudnn_fusion",
    "custom_jvp_call",
    "custom_jvp_call_jaxpr",
    "custom_partitioning",
    "custom_vjp_call",
    "custom_vmap_call",
    "fused_call",
    "linear_call",
    "program_order",
    "xla_metadata_call",
    "checkpoint",
    "remat",
    "remat2",
    "remat_opt",
}


class JaxprBody(NamedTuple):
    """A jaxpr, and the values of its `constvars`."""

    jaxpr: Jaxpr
    consts: Sequence[object]

    @classmethod
    def of(cls, value: Any) -> "JaxprBody":
        """Takes a `Jaxpr`, or the `ClosedJaxpr` in which older releases of JAX wrap one."""
        return cls(getattr(value, "jaxpr", value), getattr(value, "consts", ()))


def _is_jaxpr(value: object) -> bool:
    return isinstance(getattr(value, "jaxpr", value), Jaxpr)


def bodies_of(equation: JaxprEqn) -> Iterator[tuple[str, JaxprBody]]:
    """The jaxprs among an equation's parameters, each with a label. A condition comes first."""
    for key in sorted(equation.params, key=lambda key: key != "cond_jaxpr"):
        value = equation.params[key]
        if _is_jaxpr(value):
            label = key.removesuffix("jaxpr").rstrip("_") or "body"
            yield label, JaxprBody.of(value)
        elif isinstance(value, tuple):
            for index, item in enumerate(value):
                if _is_jaxpr(item):
                    yield f"{key}_{index}", JaxprBody.of(item)


def manual_axes_of(shard_map: JaxprEqn) -> tuple[str, ...]:
    """The mesh axes along which each device runs the body, in the mesh's order."""
    parameters = shard_map.params
    # The parameter was renamed within JAX 0.10.
    key = "newly_manual_axes" if "newly_manual_axes" in parameters else "manual_axes"
    return tuple(axis for axis in parameters["mesh"].axis_names if axis in parameters[key])


def callee_of(equation: JaxprEqn) -> JaxprBody | None:
    """The jaxpr whose operations can take the equation's place, if it is just a call."""
    kind = equation.primitive.name
    if kind == "call_hi_primitive":
        callee = _expansion(equation)
    elif kind in _CALLS:
        bodies = [body for _, body in bodies_of(equation)]
        callee = bodies[0] if len(bodies) == 1 else None
    else:
        return None
    if callee is None or len(callee.jaxpr.invars) != len(equation.invars):
        return None
    if len(callee.jaxpr.outvars) != len(equation.outvars):
        return None
    return callee


def _expansion(equation: JaxprEqn) -> JaxprBody | None:
    """What a hijax primitive is lowered to. Newer JAX makes `remat` and custom rules of those."""

    def expand(*leaves: object) -> object:
        (primitive,) = equation.params.values()
        result = primitive.expand(*primitive.in_tree.unflatten(leaves))
        return primitive.out_tree.flatten_up_to(result)

    try:
        with equation.ctx.manager:
            mesh = jax.sharding.get_abstract_mesh()
            manual_sizes = [(name, mesh.shape[name]) for name in mesh.manual_axes]
            avals = [variable.aval for variable in equation.invars]
            return JaxprBody.of(jax.make_jaxpr(expand, axis_env=manual_sizes)(*avals))
    except Exception:
        # `expand` is a user's code, and need not work outside lowering. The FLOPs are then unknown.
        return None
