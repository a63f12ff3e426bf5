"""The state that JAX keeps around a call: a trace, a mesh, a default device and settings."""

import contextlib
from collections.abc import Hashable, Iterator
from typing import Any

import jax
from jax.extend.core import find_top_trace

from .dtypes import allows_explicit_x64

# Which settings it declares differs between JAX's releases.
config: Any = jax.config
_IMPLICIT_ONLY = ("log", "disallow")
with jax.core.eval_context():
    _EAGER = type(find_top_trace(()))


def is_tracing() -> bool:
    return type(find_top_trace(())) is not _EAGER


def default_device() -> jax.Device:
    device = config.jax_default_device
    return device if isinstance(device, jax.Device) else jax.local_devices(backend=device)[0]


def settings() -> Hashable:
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


def is_guarded() -> bool:
    """Whether implicit transfers to a device are logged or refused, and explicit ones are not."""
    return (
        config.jax_transfer_guard_host_to_device in _IMPLICIT_ONLY
        or config.jax_transfer_guard_device_to_device in _IMPLICIT_ONLY
    )


def explicit_transfers() -> contextlib.AbstractContextManager[None]:
    """The transfers inside count as `device_put`'s do, which JAX has no public way to say."""
    return _lifting_guards() if is_guarded() else contextlib.nullcontext()


@contextlib.contextmanager
def _lifting_guards() -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        for name in ("transfer_guard_host_to_device", "transfer_guard_device_to_device"):
            if getattr(config, f"jax_{name}") in _IMPLICIT_ONLY:
                stack.enter_context(getattr(jax, name)("allow"))
        yield


def stated_dtypes() -> contextlib.AbstractContextManager[None]:
    """Where JAX allows 64 bits on request, arrays from the host keep them inside."""
    return jax.enable_x64(True) if allows_explicit_x64() else contextlib.nullcontext()
