"""Refusing arrays that exceed the memory, where the system might kill the process instead."""

import collections
import math
import os
from collections.abc import Iterable, Iterator

import jax

from .._meta.dtypes import traits
from .._meta.errors import MetaError, format_bytes
from .._meta.placement import is_offloaded
from .._meta.settings import default_device
from .placing import Target

_HOST = None  # in place of a device, for the host's memory


def require_room(targets: Iterable[Target | None]) -> None:
    """Refuses targets that together exceed the memory of the host, or of any one device."""
    needs: collections.Counter[jax.Device | None] = collections.Counter()
    for target, count in collections.Counter(filter(None, targets)).items():
        for device, nbytes in _bytes_by_device(target, count):
            needs[device] += nbytes
    for device, nbytes in needs.items():
        limit = _host_memory() if device is _HOST else device_memory(device)
        if limit and nbytes > limit:
            raise MetaError(
                f"the arrays need {rounded_and_exact(nbytes)} on {device or 'the host'}, which has "
                f"{format_bytes(limit)}; shard them over more devices, or make them smaller"
            )


def _bytes_by_device(target: Target, count: int) -> Iterator[tuple[jax.Device | None, int]]:
    """The bytes that `count` arrays of this target take on each of this process's devices."""
    sharding = target.sharding
    shape = target.shape if sharding is None else sharding.shard_shape(target.shape)
    nbytes = count * math.prod(shape) * target.dtype.itemsize
    if target.library != "jax":
        if target.device is None or target.device.type == "cpu":
            yield _HOST, nbytes
        return
    bits = traits(target.dtype).bits
    if 0 < bits < 8:
        nbytes = nbytes * bits // 8
    devices: Iterable[jax.Device] = sharding.addressable_devices if sharding else [default_device()]
    for device in devices:
        if device.platform == "cpu" or is_offloaded(sharding):
            yield _HOST, nbytes
        else:
            yield device, nbytes


def device_memory(device: jax.Device) -> int | None:
    try:
        return (device.memory_stats() or {}).get("bytes_limit")
    except Exception:  # A device that only compiles, or is remote, has no figures to give.
        return None


def _host_memory() -> int | None:
    if os.name != "posix":
        # Windows has no sysconf, and needs none: it refuses an allocation that it cannot back.
        return None
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")


def rounded_and_exact(nbytes: int) -> str:
    """A size such as `2.0 KiB (2,048 B)`."""
    rounded, exact = format_bytes(nbytes), f"{nbytes:,} B"
    return exact if rounded == exact else f"{rounded} ({exact})"
