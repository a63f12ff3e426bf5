"""Refusing arrays that exceed the memory, where the system might kill the process instead."""

import collections
import math
import os
from collections.abc import Iterable
from typing import Any

from .._meta.dtypes import traits
from .._meta.errors import MetaError, format_bytes
from .._meta.placement import is_offloaded
from .._meta.settings import default_device
from .placing import Target


def require_room(targets: Iterable[Target | None]) -> None:
    needs: collections.Counter[Any] = collections.Counter()
    for target, count in collections.Counter(filter(None, targets)).items():
        sharding = target.sharding
        shape = sharding.shard_shape(target.shape) if sharding else target.shape
        nbytes = count * math.prod(shape) * target.dtype.itemsize
        if target.library != "jax":
            needs[None] += nbytes if target.device is None or target.device.type == "cpu" else 0
            continue
        bits = traits(target.dtype).bits
        for device in sharding.addressable_devices if sharding else [default_device()]:
            on_host = device.platform == "cpu" or is_offloaded(sharding)
            needs[None if on_host else device] += nbytes * bits // 8 if 0 < bits < 8 else nbytes
    for device, nbytes in needs.items():
        limit = _host_memory() if device is None else _device_memory(device)
        if limit and nbytes > limit:
            raise MetaError(
                f"the arrays need {rounded_and_exact(nbytes)} on {device or 'the host'}, which has "
                f"{format_bytes(limit)}; shard them over more devices, or make them smaller"
            )


def _device_memory(device: Any) -> int | None:
    try:
        return (device.memory_stats() or {}).get("bytes_limit")
    except Exception:  # A device that only compiles, or is remote, has no figures to give.
        return None


def _host_memory() -> int | None:
    # Windows has no sysconf, and needs none: it refuses an allocation that it cannot back.
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") if os.name == "posix" else None


def rounded_and_exact(nbytes: int) -> str:
    rounded, exact = format_bytes(nbytes), f"{nbytes:,} B"
    return exact if rounded == exact else f"{rounded} ({exact})"
