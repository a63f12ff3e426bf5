"""Keeping processes in step, so that a failure in one is raised in all."""

import contextlib
import json
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec, Sharding

from .._meta.errors import MetaError, MismatchError, ReadError, WriteError
from .._meta.placement import is_abstract
from .._meta.settings import own_settings

_MESSAGE_BYTES = 4096
# JSON takes up to 12 bytes for a character, and a failure's text must fit in a message.
_MAX_FAILURE_LENGTH = _MESSAGE_BYTES // 13
# The errors that keep their class on the way to another process. The most specific come first.
_ERRORS = {cls.__name__: cls for cls in (ReadError, MismatchError, WriteError, MetaError)}


class _Failure(NamedTuple):
    """One process's error, as the others are to raise it. `kind` is a key of `_ERRORS`."""

    kind: str
    text: str


class Team:
    """The processes that hold parts of some arrays. If this one holds all, it is on its own.

    Each of them must make the team, and waits for the others to.
    """

    def __init__(self, shardings: Iterable[Sharding | None]) -> None:
        devices: set[jax.Device] = set()
        for sharding in set(shardings):
            if sharding and not is_abstract(sharding) and not sharding.is_fully_addressable:
                devices |= sharding.device_set
        processes = {device.process_index for device in devices}
        # With no devices to ask about, `process_index` would start a backend for nothing.
        self.is_alone = not devices or jax.process_index() not in processes
        self.is_leader = self.is_alone or jax.process_index() == min(processes)
        self._devices = sorted(devices, key=lambda device: device.id)
        if not self.is_alone:
            # On CPUs the first exchange between some devices waits only 30 s, and later ones far
            # longer. So it is made now, before work that may take one process longer than another.
            self._gather("")

    @contextlib.contextmanager
    def in_step(self) -> Iterator[None]:
        """All processes leave this block together. If one raises in it, the others raise too."""
        if self.is_alone:
            yield
            return
        try:
            yield
        except BaseException as error:
            self._gather(json.dumps(_failure_of(error)))
            raise
        for process, message in self._gather("").items():
            if message:
                failure = _Failure(*json.loads(message))
                raise _ERRORS[failure.kind](f"process {process} failed: {failure.text}")

    def all_agree(self, message: str) -> bool:
        """Whether every process calls this with the same message."""
        return self.is_alone or len(set(self._gather(message).values())) == 1

    def from_leader(self, message: str) -> str:
        """The message that the leader calls this with."""
        if self.is_alone:
            return message
        messages = self._gather(message)
        return messages[min(messages)]

    def _gather(self, message: str) -> dict[int, str]:
        """Every process's short ASCII message, by its index and in that order."""
        row = np.frombuffer(message.encode().ljust(_MESSAGE_BYTES), np.uint8)
        mesh = Mesh(np.array(self._devices), ("all",))
        by_device = NamedSharding(mesh, PartitionSpec("all"))
        replicated = NamedSharding(mesh, PartitionSpec())
        with own_settings():
            shape = (mesh.size, _MESSAGE_BYTES)
            rows = jax.make_array_from_callback(shape, by_device, lambda _: row[None])
            gathered = jax.jit(_identity, out_shardings=replicated)(rows)
            all_rows = jax.device_get(gathered.addressable_data(0))
        messages = {}
        for device, its_row in zip(self._devices, all_rows, strict=True):
            messages[device.process_index] = its_row.tobytes().decode().rstrip()
        return dict(sorted(messages.items()))


def _failure_of(error: BaseException) -> _Failure:
    for kind, cls in _ERRORS.items():
        if isinstance(error, cls):
            return _Failure(kind, str(error)[:_MAX_FAILURE_LENGTH])
    return _Failure(MetaError.__name__, f"{type(error).__name__}: {error}"[:_MAX_FAILURE_LENGTH])


def _identity(array: jax.Array) -> jax.Array:
    return array
