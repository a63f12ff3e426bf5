"""JAX's settings that would refuse or narrow what jaxmeta hands to it on a user's behalf."""

import contextlib
from collections.abc import Iterator
from typing import Any

import jax

from .dtypes import allows_explicit_x64

# Which settings it declares differs between JAX's releases.
config: Any = jax.config
_IMPLICIT_ONLY = ("log", "disallow")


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
