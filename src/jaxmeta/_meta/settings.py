"""The state that JAX keeps around a call: a trace, a mesh, a default device and settings."""

import contextlib
from collections.abc import Hashable, Iterator
from typing import Any

import jax
from jax.extend.core import find_top_trace

from .dtypes import allows_explicit_x64

# Its settings are attributes that it adds as it runs, so mypy does not know them.
config: Any = jax.config
_IMPLICIT_ONLY = ("log", "disallow")
with jax.core.eval_context():
    _EAGER = type(find_top_trace(()))


def is_tracing() -> bool:
    return type(find_top_trace(())) is not _EAGER


def default_device() -> jax.Device:
    device = config.jax_default_device
    if isinstance(device, jax.Device):
        return device
    return jax.local_devices(backend=device)[0]  # The setting is a platform's name, or `None`.


def settings() -> Hashable:
    """A cache key: each setting that changes how arrays are made outside a trace."""
    mesh = None
    if jax.sharding.get_abstract_mesh().axis_names:
        mesh = jax.sharding.get_mesh()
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
    """Suspends the user's settings that would keep an array from being made as its meta says.

    Those are `disable_jit`, guards on implicit transfers, the narrowing of 64-bit dtypes where JAX
    allows them on request and, outside a trace, the current mesh, which may have other devices.
    """
    with (
        jax.disable_jit(False),
        contextlib.nullcontext() if is_tracing() else jax.set_mesh(None),
        explicit_transfers(),
        stated_dtypes(),
    ):
        yield


def is_guarded() -> bool:
    """Whether implicit transfers to a device are logged or refused, and explicit ones are not."""
    return (
        config.jax_transfer_guard_host_to_device in _IMPLICIT_ONLY
        or config.jax_transfer_guard_device_to_device in _IMPLICIT_ONLY
    )


def explicit_transfers() -> contextlib.AbstractContextManager[None]:
    """Lets transfers pass the guards that `device_put` passes. JAX has no public call for this."""
    if is_guarded():
        return _lifting_guards()
    return contextlib.nullcontext()


@contextlib.contextmanager
def _lifting_guards() -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        if config.jax_transfer_guard_host_to_device in _IMPLICIT_ONLY:
            stack.enter_context(jax.transfer_guard_host_to_device("allow"))
        if config.jax_transfer_guard_device_to_device in _IMPLICIT_ONLY:
            stack.enter_context(jax.transfer_guard_device_to_device("allow"))
        yield


def stated_dtypes() -> contextlib.AbstractContextManager[None]:
    """Keeps JAX from narrowing 64-bit arrays from the host, if it allows them on request."""
    return jax.enable_x64(True) if allows_explicit_x64() else contextlib.nullcontext()
