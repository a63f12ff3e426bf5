"""Keeping processes in step, so that a failure in one is raised in all."""

import json
from collections.abc import Callable, Iterable
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from .._meta.errors import MetaError, MismatchError, ReadError, WriteError
from .._meta.placement import is_abstract
from .._meta.settings import own_settings

_MESSAGE_BYTES = 4096
_ERRORS = (ReadError, MismatchError, WriteError, MetaError)


class Team:
    """The processes that hold parts of some arrays. If this one holds all, it is on its own."""

    def __init__(self, shardings: Iterable[Any]) -> None:
        real = (x for x in set(shardings) if x is not None and not is_abstract(x))
        devices = {d for x in real if not x.is_fully_addressable for d in x.device_set}
        self._devices = sorted(devices, key=lambda device: device.id)
        self._processes = sorted({device.process_index for device in devices})
        if devices and jax.process_index() not in self._processes:
            self._devices = self._processes = []
        self.is_alone = not self._devices
        self.is_leader = self.is_alone or jax.process_index() == self._processes[0]

    def step(self, work: Callable[[], str | None]) -> list[str]:
        """Does this process's work, waits for the others', and gives what each said."""
        if self.is_alone:
            return [work() or ""]
        try:
            said = work() or ""
        except BaseException as error:
            kind = next((i for i, cls in enumerate(_ERRORS) if isinstance(error, cls)), None)
            text = str(error) if kind is not None else f"{type(error).__name__}: {error}"
            self._exchange([-1 if kind is None else kind, text[: _MESSAGE_BYTES // 13]])
            raise
        messages = self._exchange([None, said])
        for process, (kind, text) in zip(self._processes, messages, strict=True):
            if kind is not None:
                raise _ERRORS[kind](f"process {process} failed: {text}")
        return [text for _, text in messages]

    def _exchange(self, message: Any) -> list[Any]:
        row = np.frombuffer(json.dumps(message).encode().ljust(_MESSAGE_BYTES), np.uint8)
        mesh = Mesh(np.array(self._devices), ("all",))
        with own_settings():
            rows = jax.make_array_from_callback(
                (mesh.size, _MESSAGE_BYTES),
                NamedSharding(mesh, PartitionSpec("all")),
                lambda _: row[None],
            )
            gathered = jax.jit(_identity, out_shardings=NamedSharding(mesh, PartitionSpec()))(rows)
            found = jax.device_get(gathered.addressable_data(0))
        by_process = {device.process_index: at for at, device in enumerate(self._devices)}
        return [json.loads(found[by_process[process]].tobytes()) for process in self._processes]


def _identity(array: Any) -> Any:
    return array
