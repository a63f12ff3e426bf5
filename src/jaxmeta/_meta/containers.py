"""Containers that JAX takes for one leaf, so that their tensors would go unseen."""

import dataclasses
import sys
from collections.abc import Iterable, Mapping
from typing import Any

import jax

from .arrays import is_array
from .errors import MetaError, locating
from .value import Value


def require_no_hidden_tensors(paths: Iterable[str], leaves: Iterable[Any]) -> None:
    for path, leaf in zip(paths, leaves, strict=True):
        if not _is_tensor(leaf):
            with locating(path):
                _refuse_if_holding_tensors(leaf)


def _is_tensor(leaf: Any) -> bool:
    return isinstance(leaf, Value) or is_array(leaf)


def _refuse_if_holding_tensors(leaf: Any) -> None:
    if isinstance(leaf, getattr(getattr(sys.modules.get("torch"), "nn", None), "Module", ())):
        raise MetaError("a PyTorch module is no pytree; pass its .state_dict()")
    if isinstance(leaf, Mapping):
        parts, fix = list(leaf.values()), "pass dict(it)"
    elif dataclasses.is_dataclass(leaf) and not isinstance(leaf, type):
        parts = [getattr(leaf, field.name, None) for field in dataclasses.fields(leaf)]
        fix = "decorate it with @jax.tree_util.register_dataclass"
    else:
        return
    for part in jax.tree.leaves(parts, _is_tensor):
        if _is_tensor(part):
            raise MetaError(f"{type(leaf).__name__} holds tensors, but is no pytree; {fix}")
        _refuse_if_holding_tensors(part)
