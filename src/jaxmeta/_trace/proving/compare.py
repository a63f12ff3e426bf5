"""`compare`: where a JAX function first departs from a recording."""

import math
import numbers
import os
from collections.abc import Callable, Mapping

from ..._check.report import Diff
from ..._meta.errors import MetaError
from ..._meta.imported import imported_class
from ..._meta.types import PyTree
from .findings import find
from .program import traced_program
from .recording import steps_of
from .report import port_diff
from .tolerances import rounding_tolerance


def compare(
    recorded: Mapping[str, PyTree] | str | os.PathLike[str],
    fn: Callable[..., object],
    /,
    *args: PyTree,
    rtol: float | None = None,
    **kwargs: PyTree,
) -> Diff:
    """Runs a JAX function one operation at a time, and finds where it departs from a recording.

    It needs no map of names: each recorded step is paired with the value that is nearest to it,
    whatever the order of its elements. A step that `fn` never computes is not blamed. State is
    left as it was, and a wrong `fn` runs twice.

    Args:
        recorded: What `record` returned, or the path that it was saved to.
        fn: A function, jitted or not, or an NNX or Equinox model, or a Linen model's `apply`.
        args: Its arguments, with the same inputs as were recorded.
        rtol: The most that |a − b| / |a| may be, in the 2-norm. By default it suits the narrowest
            float that either side computes in: 2e-5 for float32, 1e-2 for float16 and 5e-2 for
            bfloat16. With 0, the report gives the error of every step.
        kwargs: Its keyword arguments.

    Returns:
        An empty `Diff` if each output equals a recorded value, up to an order of axes. Otherwise
        it has a `Mismatch` for each step or output that departs, in order: `path` is the step's
        key, `field` is `"values"`, `expected` is `rtol` and `found` is the relative error. It
        prints the first, the last step that agreed, and your lines of code between the two.

    >>> x, w = jax.random.normal(jax.random.key(0), (2, 8, 8))
    >>> recorded = jm.record(lambda x: jax.nn.gelu(x @ w, approximate=False) @ w, x)
    >>> jm.compare(recorded, lambda x: jax.nn.gelu(x @ w) @ w, x)[0].path
    '0001 <lambda>:1 dot_general'
    """
    if rtol is not None:
        if isinstance(rtol, bool) or not isinstance(rtol, numbers.Real):
            raise TypeError(f"rtol is a number or None, found {rtol!r}")
        if not 0 <= rtol < math.inf:
            raise MetaError(f"rtol must be finite and at least 0, found {rtol}")
    if isinstance(getattr(fn, "__self__", fn), imported_class("torch.nn", "Module")):
        raise TypeError(
            "fn must be a JAX callable; record the PyTorch module, and compare its port"
        )
    steps = steps_of(recorded)
    program = traced_program(fn, args, kwargs)
    rounding = rounding_tolerance(steps, program)
    return port_diff(find(steps, program, rounding if rtol is None else float(rtol), rounding))
