"""Recording a PyTorch module, with hooks on its layers that hold parameters."""

import contextlib
import dataclasses
import functools
import sys
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING

import numpy as np

from ..._meta.arrays import HostArray, is_torch
from ..._meta.errors import MetaError
from ..._meta.host import to_numpy
from .recording import Recorder

if TYPE_CHECKING:
    import torch


def record_module(
    module: "torch.nn.Module",
    call: Callable[..., object],
    args: Sequence[object],
    kwargs: Mapping[str, object],
) -> dict[str, HostArray]:
    """Records `call`, which is the module or one of its methods."""
    import torch

    if isinstance(module, torch.jit.ScriptModule):
        raise MetaError("TorchScript runs no hooks; record the module that it was made from")
    hooks = _LayerHooks()
    with contextlib.ExitStack() as stack:
        stack.enter_context(torch.no_grad())
        stack.enter_context(_calling_every_layer())
        if any(layer.training for layer in module.modules()):
            warnings.warn(
                "the module is in training mode, where dropout is random and batch norm uses the "
                "batch's statistics; call .eval() on it first",
                stacklevel=3,
            )
            # Batch norm would otherwise keep the statistics that it has moved.
            for buffer in module.buffers():
                stack.callback(buffer.copy_, buffer.clone())
        for name, layer in _layers_with_parameters(module):
            before = functools.partial(hooks.before, name)
            after = functools.partial(hooks.after, name)
            stack.enter_context(layer.register_forward_pre_hook(before, with_kwargs=True))
            stack.enter_context(layer.register_forward_hook(after))
        # The user will give the same inputs to the port, so the module must not change them.
        own_kwargs = {keyword: _own_copy(value) for keyword, value in kwargs.items()}
        hooks.keep("output", call(*map(_own_copy, args), **own_kwargs))
    return hooks.recorder.recording()


def _own_copy(value: object) -> object:
    return value.clone() if is_torch(value) else value


@contextlib.contextmanager
def _calling_every_layer() -> Iterator[None]:
    """Turns off the fused and the compiled forms, which go around layers or their hooks."""
    import torch

    with contextlib.ExitStack() as stack:
        attention = torch.backends.mha
        stack.callback(attention.set_fastpath_enabled, attention.get_fastpath_enabled())
        attention.set_fastpath_enabled(False)
        # The compiler takes seconds to import, and nothing is compiled until it is.
        if "torch._dynamo" in sys.modules:
            stack.enter_context(torch.compiler.set_stance("force_eager"))
        yield


def _layers_with_parameters(module: "torch.nn.Module") -> Iterator[tuple[str, "torch.nn.Module"]]:
    from torch.nn.utils.parametrize import is_parametrized

    for name, layer in module.named_modules():
        # Under weight norm and the like, a layer's parameters move to a child that computes them.
        if "parametrizations" in name.split("."):
            continue
        if is_parametrized(layer) or list(layer.parameters(recurse=False)):
            yield name or type(layer).__name__, layer


class _LayerHooks:
    def __init__(self) -> None:
        self.recorder = Recorder()
        # By a tensor's id, the last copy of it. One layer's output is often the next one's input.
        self._copies: dict[int, HostArray] = {}

    def before(
        self, name: str, _layer: object, args: Sequence[object], kwargs: Mapping[str, object]
    ) -> None:
        by_position = {str(position): value for position, value in enumerate(args)}
        self.keep(f"{name}:input", {**by_position, **kwargs}, bare_if_alone=True)

    def after(self, name: str, _layer: object, _args: object, result: object) -> None:
        self.keep(f"{name}:output", result, bare_if_alone=True)

    def keep(self, name: str, tree: object, bare_if_alone: bool = False) -> None:
        tensors = list(_tensors_in(name, tree))
        for full_name, tensor in tensors:
            shown = name if bare_if_alone and len(tensors) == 1 else full_name
            self.recorder.add(shown, self._copy(shown, tensor))

    def _copy(self, name: str, tensor: "torch.Tensor") -> HostArray:
        """A copy, since a later layer may change the tensor in place."""
        array = to_numpy(tensor)
        last = self._copies.get(id(tensor))
        if last is not None and last.dtype == array.dtype and np.array_equal(last, array):
            return last
        self.recorder.reserve(name, array.nbytes)
        self._copies[id(tensor)] = array.copy()
        return self._copies[id(tensor)]


def _tensors_in(name: str, tree: object) -> Iterator[tuple[str, "torch.Tensor"]]:
    """The dense tensors in tuples, lists, mappings and dataclasses. A cache is passed over."""
    import torch

    if is_torch(tree):
        if tree.layout == torch.strided and not tree.is_nested and not tree.is_quantized:
            yield name, tree
        return
    children: Mapping[object, object] = {}
    if isinstance(tree, Mapping):
        children = tree
    elif isinstance(tree, tuple | list):
        children = dict(zip(getattr(tree, "_fields", range(len(tree))), tree, strict=True))
    elif dataclasses.is_dataclass(tree) and not isinstance(tree, type):
        children = {field.name: getattr(tree, field.name) for field in dataclasses.fields(tree)}
    for key, child in children.items():
        yield from _tensors_in(f"{name}.{key}", child)
