"""Making sure that the data which several processes give makes one array."""

import hashlib
import threading
from collections.abc import Iterable, Mapping
from typing import NamedTuple

import numpy as np
from jax.sharding import Sharding

from ..._meta.dtypes import STRING
from ..._meta.errors import MetaError, located
from ..._meta.flat import FlatTree
from ..._meta.host import HostArray
from ..._meta.placement import is_abstract
from ..._meta.settings import is_tracing
from ..placing import Library
from ..resolving import require_real, sharding_for_unplaced
from .shares import parts_by_process

LOCAL_ADVICE = "if each process has only its own part, pass local=True"
# An array that is not contiguous is copied for its digest, so many elements at a time.
_DIGESTED_AT_ONCE = 2**20


class Claim(NamedTuple):
    """What a process says of its data for one tensor."""

    part: int  # the first of the processes that give this part
    digest: str


def require_jax_for_local(library: Library) -> None:
    if library != "jax":
        raise MetaError(f"local=True makes a sharded JAX array, which {library} cannot hold")


def sharding_for_local(sharding: Sharding | None) -> Sharding:
    if sharding is None:
        raise MetaError("local=True needs a sharding, to tell which part this process holds")
    return require_real(sharding)


def shared_shardings(
    flat: FlatTree, library: Library, override: Sharding | None
) -> list[Sharding | None]:
    """Each array's sharding if other processes hold parts of it, and otherwise `None`."""
    shardings: list[Sharding | None] = [None] * len(flat.metas)
    # Processes need not trace together, so a trace cannot wait for the others.
    if library != "jax" or is_tracing():
        return shardings
    fallback = sharding_for_unplaced(flat)
    for index, meta in enumerate(flat.metas):
        sharding = override or meta.sharding or fallback
        if sharding and not is_abstract(sharding) and not sharding.is_fully_addressable:
            shardings[index] = None if meta.dtype is STRING else sharding
    return shardings


def can_skip_exchange(shardings: Iterable[Sharding | None]) -> bool:
    """For `local=True` with every size fixed: whether this process had better not ask the others.

    If no two hold the same part, an exchange serves only to spread an error. In a loader's thread
    that is not worth a race with the collectives of the main thread.
    """
    if threading.current_thread() is threading.main_thread():
        return False
    for sharding in filter(None, shardings):
        parts = parts_by_process(sharding).values()
        if len(set(parts)) < len(parts):
            return False
    return True


def digest_of(arrays: Iterable[HostArray]) -> str:
    """A digest of arrays' shapes and bits, however they lie in memory."""
    digest = hashlib.sha256()
    for array in map(np.asarray, arrays):
        digest.update(repr(array.shape).encode())
        elements = array.reshape(-1) if array.flags.c_contiguous else array.flat
        for start in range(0, array.size, _DIGESTED_AT_ONCE):
            digest.update(elements[start : start + _DIGESTED_AT_ONCE].view(np.uint8).data)
    return digest.hexdigest()[:16]


def require_same_data(claims: Mapping[int, Mapping[str, Claim]], *, local: bool) -> None:
    """Processes that give the same part of a tensor must agree. `claims` go by process and path."""
    first_to_give: dict[tuple[str, int], tuple[int, str]] = {}
    for process, by_path in claims.items():
        for path, (part, digest) in by_path.items():
            first, first_digest = first_to_give.setdefault((path, part), (process, digest))
            if digest == first_digest:
                continue
            message = f"processes {first} and {process} gave different data"
            if local:
                message += (
                    ", though they hold the same part; give both the same, or split the array "
                    "along a mesh axis on which they differ"
                )
            else:
                message += f" for the whole array; {LOCAL_ADVICE}"
            raise located(path, MetaError(message))


def require_same_shapes(shapes: Mapping[int, Mapping[str, str]]) -> None:
    """`shapes` are those of the whole arrays, as each process infers them, by path."""
    first_to_infer: dict[str, tuple[int, str]] = {}
    for process, by_path in shapes.items():
        for path, shape in by_path.items():
            first, first_shape = first_to_infer.setdefault(path, (process, shape))
            if shape != first_shape:
                message = (
                    f"the whole array would be {first_shape} by the part of process {first}, and "
                    f"{shape} by that of process {process}; give every shard the same shape, or "
                    "have collate pad the parts, with local=True"
                )
                raise located(path, MetaError(message))
