"""`record`: what a PyTorch module or a JAX callable computes on the way to its outputs."""

from collections.abc import Callable

import numpy as np

from ..._meta.arrays import HostArray, is_torch
from ..._meta.imported import imported_class
from ..._meta.tree import flatten
from ..._meta.types import PyTree
from .program import Program, traced_program
from .recording import Recorder
from .stepping import STEP_OPERATIONS, RunValue, run_stepwise
from .torch_layers import record_module


def record(fn: Callable[..., object], /, *args: PyTree, **kwargs: PyTree) -> dict[str, HostArray]:
    """Runs a model, and keeps what it computed on the way, for `compare` to hold a port against.

    The model's state is left as it was. `save` stores a recording, for use on another machine.

    Args:
        fn: A PyTorch module or one of its methods, whose steps are the inputs and outputs of the
            layers that hold parameters. Or a JAX callable, whose steps are the results of its
            products, convolutions and kernels.
        args: Its arguments. Keep them small: a recording may take up to 2 GiB.
        kwargs: Its keyword arguments.

    Returns:
        A dict of NumPy arrays: the steps, and then the outputs. A key is the step's number, a
        space and its name. Steps that hold the same PyTorch tensor share one array.

    Raises:
        MetaError: The recording would exceed its limit.

    >>> def layer(x, w):
    ...     return jnp.tanh(x @ w)
    >>> list(jm.record(layer, jnp.ones((2, 3)), jnp.ones((3, 4))))
    ['0000 layer:2 dot_general', '0001 output']
    """
    owner = getattr(fn, "__self__", fn)
    if isinstance(owner, imported_class("torch.nn", "Module")):
        return record_module(owner, fn, args, kwargs)
    leaves, _ = flatten({"args": args, "kwargs": kwargs})
    if any(map(is_torch, leaves)):
        raise TypeError(
            "the arguments are PyTorch's, and fn is no torch.nn.Module; pass the module itself, "
            "or NumPy arrays for a JAX function"
        )
    return _record_program(traced_program(fn, args, kwargs))


def _record_program(program: Program) -> dict[str, HostArray]:
    recorder = Recorder()

    def keep(name: str, value: RunValue) -> None:
        if value.holds_numbers():
            recorder.reserve(name, value.operand.nbytes)
            # A view would keep JAX from reusing the buffer, and could not be written to.
            recorder.add(name, np.array(value.on_host()))

    def keep_if_step(value: RunValue) -> None:
        if value.origin.operation in STEP_OPERATIONS:
            keep(value.origin.name(), value)

    outputs = run_stepwise(program, keep_if_step)
    for name, output in zip(program.output_names, outputs, strict=True):
        keep(name, output)
    return recorder.recording()
