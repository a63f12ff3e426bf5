"""The functions that an equation holds, and the one that it does nothing but call."""

from collections.abc import Iterator
from typing import Any

import jax
from jax.extend.core import Jaxpr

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


def opened(value: Any) -> Any:
    # Older releases of JAX wrap a jaxpr that has constants.
    return getattr(value, "jaxpr", value)


def bodies_of(equation: Any) -> Iterator[tuple[str, Any]]:
    """The jaxprs among an equation's parameters, each with a label. A condition comes first."""
    for key, value in sorted(equation.params.items(), key=lambda item: item[0] != "cond_jaxpr"):
        if isinstance(opened(value), Jaxpr):
            yield key.removesuffix("jaxpr").rstrip("_") or "body", value
        elif isinstance(value, tuple):
            for index, item in enumerate(value):
                if isinstance(opened(item), Jaxpr):
                    yield f"{key}_{index}", item


def callee_of(equation: Any) -> Any:
    """The jaxpr whose operations can take the equation's place, or `None`."""
    kind = equation.primitive.name
    if kind == "call_hi_primitive":
        bodies = _expansion(equation)
    elif kind in _CALLS:
        bodies = [body for _, body in bodies_of(equation)]
    else:
        return None
    if len(bodies) != 1:
        return None
    inner = opened(bodies[0])
    fits = (len(inner.invars), len(inner.outvars)) == (len(equation.invars), len(equation.outvars))
    return bodies[0] if fits else None


def _expansion(equation: Any) -> list[Any]:
    """What a hijax primitive is lowered to. JAX's newer `remat` and custom rules are such."""

    def expand(*leaves: Any) -> Any:
        (primitive,) = equation.params.values()
        return primitive.out_tree.flatten_up_to(
            primitive.expand(*primitive.in_tree.unflatten(leaves))
        )

    try:
        with equation.ctx.manager:
            axes = jax.sharding.get_abstract_mesh()
            manual = [(name, axes.shape[name]) for name in axes.manual_axes]
            return [jax.make_jaxpr(expand, axis_env=manual)(*(x.aval for x in equation.invars))]
    except Exception:
        # `expand` is a user's code, and need not work outside lowering. The count is then unknown.
        return []
