"""The error that rounding alone can cause, by the narrowest float that is computed in."""

from collections.abc import Iterator, Sequence

import jax
import jax.numpy as jnp
import numpy as np

from .program import Program, equations_in
from .recording import RecordedStep

# By the least number of bits in the mantissa: float64, float32, float16, bfloat16, and float8.
# float32's lies between a right port of a deep model, near 5e-6, and a wrong GELU, near 2e-4.
_BY_MANTISSA = {52: 1e-10, 23: 2e-5, 10: 1e-2, 7: 5e-2, 0: 2e-1}
_ARITHMETIC = {"dot_general", "conv_general_dilated", "add", "sub", "mul", "div"}


def rounding_tolerance(steps: Sequence[RecordedStep], program: Program) -> float:
    mantissa = 52
    for dtype in {*(step.array.dtype for step in steps), *_dtypes_computed_in(program)}:
        if jnp.issubdtype(dtype, np.inexact):
            mantissa = min(mantissa, int(jnp.finfo(dtype).nmant))
    return next(tolerance for bits, tolerance in _BY_MANTISSA.items() if mantissa >= bits)


def _dtypes_computed_in(program: Program) -> Iterator[np.dtype]:
    """Weights that are only kept in a narrow float, and widened for use, lose nothing."""
    for equation in equations_in(program.body):
        name = equation.primitive.name
        if name in _ARITHMETIC or name == "convert_element_type":
            for variable in equation.outvars:
                if isinstance(variable.aval, jax.core.ShapedArray):
                    yield variable.aval.dtype
