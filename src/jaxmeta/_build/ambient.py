"""The state that JAX keeps around a call: a trace, a mesh, a default device and settings."""

import contextlib
from collections.abc import Iterator
from typing import Any

import jax
from jax.extend.core import find_top_trace

from .._meta.dtypes import allows_explicit_x64
from .._meta.settings import config, explicit_transfers, is_guarded, stated_dtypes

with jax.core.eval_context():
    _EAGER = type(find_top_trace(()))


def is_tracing() -> bool:
    return type(find_top_trace(())) is not _EAGER


def default_device() -> Any:
    device = config.jax_default_device
    return device if isinstance(device, jax.Device) else jax.local_devices(backend=device)[0]


def settings() -> tuple[Any, ...]:
    """All of it that a plan depends on, outside a trace."""
    mesh = jax.sharding.get_mesh() if jax.sharding.get_abstract_mesh().axis_names else None
    return (
        config.jax_enable_x64,
        config.jax_explicit_x64_dtypes,
        config.jax_default_device,
        config.jax_disable_jit,
        config.jax_transfer_guard_host_to_device,
        mesh,
    )


def needs_own_settings() -> bool:
    has_mesh = not jax.sharding.get_abstract_mesh().empty
    return config.jax_disable_jit or has_mesh or is_guarded() or allows_explicit_x64()


@contextlib.contextmanager
def own_settings() -> Iterator[None]:
    """Sets aside what would keep arrays from being made as their targets say.

    That is `disable_jit`, a guard on implicit transfers, the narrowing of a dtype that is allowed
    and, outside a trace, a mesh that would clash with other devices.
    """
    with (
        jax.disable_jit(False),
        contextlib.nullcontext() if is_tracing() else jax.set_mesh(None),
        explicit_transfers(),
        stated_dtypes(),
    ):
        yield
