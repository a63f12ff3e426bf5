"""Sparing the copy in `x @ embedding.T`, which a compiler would never make."""

import collections

import jax
from jax.extend.core import Jaxpr, JaxprEqn, Var

# The number of elements from which a copy matters more than its line in a report.
LARGE = 2**23


def with_large_transposes_folded(jaxpr: Jaxpr) -> list[JaxprEqn]:
    """The equations. A product that is the only use of a transposed matrix reads the matrix."""
    uses = collections.Counter(map(id, jaxpr.outvars))
    for equation in jaxpr.eqns:
        uses.update(map(id, equation.invars))
    transposes: dict[Var, JaxprEqn] = {}
    folded = set()
    equations = []
    for equation in jaxpr.eqns:
        if _transposes_a_large_matrix(equation) and uses[id(equation.outvars[0])] == 1:
            transposes[equation.outvars[0]] = equation
        elif equation.primitive.name == "dot_general":
            left, right = equation.invars
            (left_axes, right_axes), batch_axes = equation.params["dimension_numbers"]
            if isinstance(right, Var) and right in transposes and len(right_axes) == 1:
                folded.add(id(transposes[right]))
                # A matrix has one other axis, so the result's axes keep their order.
                contracted = left_axes, (1 - right_axes[0],)
                batched = batch_axes[0], tuple(1 - axis for axis in batch_axes[1])
                equation = equation.replace(
                    invars=[left, *transposes[right].invars],
                    params={**equation.params, "dimension_numbers": (contracted, batched)},
                )
        equations.append(equation)
    return [equation for equation in equations if id(equation) not in folded]


def _transposes_a_large_matrix(equation: JaxprEqn) -> bool:
    if equation.primitive.name != "transpose" or tuple(equation.params["permutation"]) != (1, 0):
        return False
    result = equation.outvars[0].aval
    return isinstance(result, jax.core.ShapedArray) and result.size >= LARGE
