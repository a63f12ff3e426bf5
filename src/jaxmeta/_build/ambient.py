"""The state that JAX keeps around a call: a trace, a mesh, a default device and settings."""

import contextlib
from collections.abc import Iterator
from typing import Any

import jax
from jax.extend.core import find_top_trace

# Which settings it declares differs between JAX's releases.
_config: Any = jax.config

with jax.core.eval_context():
    _EAGER = type(find_top_trace(()))


def is_tracing() -> bool:
    return type(find_top_trace(())) is not _EAGER


def default_device() -> Any:
    device = _config.jax_default_device
    return device if isinstance(device, jax.Device) else jax.local_devices(backend=device)[0]


def settings() -> tuple[Any, ...]:
    """All of it that a plan depends on, outside a trace."""
    mesh = jax.sharding.get_mesh() if jax.sharding.get_abstract_mesh().axis_names else None
    return _config.jax_enable_x64, _config.jax_default_device, _config.jax_disable_jit, mesh


def needs_own_settings() -> bool:
    return _config.jax_disable_jit or not jax.sharding.get_abstract_mesh().empty


@contextlib.contextmanager
def own_settings() -> Iterator[None]:
    """Sets aside `disable_jit` and, outside a trace, a mesh that would clash with other devices."""
    with jax.disable_jit(False), contextlib.nullcontext() if is_tracing() else jax.set_mesh(None):
        yield
