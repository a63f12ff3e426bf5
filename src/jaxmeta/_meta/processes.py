"""Keeping processes in step, so that a failure in one is raised in all."""

import contextlib
import json
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import NamedTuple, TypeVar

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec, Sharding

from .errors import MetaError, MismatchError, ReadError, WriteError
from .host import HostArray
from .placement import is_abstract
from .settings import own_settings

T = TypeVar("T")

# A process sends this much at once, which its first device holds twice.
MAX_EXCHANGE_BYTES = 2**25
_MESSAGE_BYTES = 4096
# JSON takes up to 12 bytes for a character, and a failure's text must fit in a message.
_MAX_FAILURE_LENGTH = _MESSAGE_BYTES // 13
# The errors that keep their class on the way to another process. The most specific come first.
_ERRORS = {cls.__name__: cls for cls in (ReadError, MismatchError, WriteError, MetaError)}


class _Failure(NamedTuple):
    """One process's error, as the others are to raise it. `kind` is a key of `_ERRORS`."""

    kind: str
    text: str

    def as_error(self, process: int) -> MetaError:
        return _ERRORS[self.kind](f"process {process} failed: {self.text}")


class Team:
    """The processes that hold parts of some arrays. If this one holds all, it is on its own.

    Each of them must make the team, and waits for the others to. A team that is made for one quick
    `pool` need not wait twice, and has `waits=False`.
    """

    def __init__(self, shardings: Iterable[Sharding | None], *, waits: bool = True) -> None:
        devices: set[jax.Device] = set()
        for sharding in set(shardings):
            if sharding and not is_abstract(sharding) and not sharding.is_fully_addressable:
                devices |= sharding.device_set
        processes = {device.process_index for device in devices}
        # With no devices to ask about, `process_index` would start a backend for nothing.
        self.is_alone = not devices or jax.process_index() not in processes
        self.own_process = jax.process_index() if devices else 0
        self.processes = [self.own_process] if self.is_alone else sorted(processes)
        self.is_leader = self.own_process == self.processes[0]
        self._has_failed = False
        self._devices = sorted(devices, key=lambda device: device.id)
        if waits and not self.is_alone:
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
            # If this is another's failure, all have heard of it, and none waits for a message.
            if not self._has_failed:
                self._has_failed = True
                self._gather(json.dumps(_failure_of(error)))
            raise
        self._meet()

    def _meet(self) -> None:
        """Waits for the others, and raises if one of them has failed."""
        for process, message in self._gather("").items():
            if message:
                self._has_failed = True
                raise _Failure(*json.loads(message)).as_error(process)

    def pool(self, find: Callable[[], T]) -> dict[int, T]:
        """What `find` gives in each process, by its index. If it raises in one, all raise.

        The results travel as JSON, so tuples arrive as lists. Short ones take a single exchange.
        """
        if self.is_alone:
            return {self.own_process: find()}
        try:
            message = json.dumps({"found": find()})
        except Exception as error:
            self._has_failed = True
            self._gather_long(json.dumps({"failure": _failure_of(error)}))
            raise
        results = {}
        for process, text in self._gather_long(message).items():
            outcome = json.loads(text)
            if "failure" in outcome:
                self._has_failed = True
                raise _Failure(*outcome["failure"]).as_error(process)
            results[process] = outcome["found"]
        return results

    def all_agree(self, message: str) -> bool:
        """Whether every process calls this with the same message."""
        return self.is_alone or len(set(self._gather(message).values())) == 1

    def from_leader(self, message: str) -> str:
        """The message that the leader calls this with."""
        if self.is_alone:
            return message
        messages = self._gather(message)
        return messages[min(messages)]

    def send_to_each(
        self, outgoing: Mapping[int, HostArray], lengths: Mapping[tuple[int, int], int]
    ) -> dict[int, HostArray]:
        """Sends bytes to each process, and gives those from each. It is for use within `in_step`.

        `lengths` is the same in all, and has the bytes that go from one process to another.
        """
        if self.is_alone:
            raise MetaError("other processes hold the arrays, so only they can save them")
        self._meet()
        incoming = {}
        for (sender, receiver), length in lengths.items():
            if receiver == self.own_process:
                incoming[sender] = np.empty(length, np.uint8)
        # Each width is a program to compile, so it is a power of two or the largest.
        longest, count = max(lengths.values()), len(self.processes)
        width = min(2 ** longest.bit_length(), max(MAX_EXCHANGE_BYTES // count, 1))
        for start in range(0, longest, width):
            rows = np.zeros((count, width), np.uint8)
            for receiver, data in outgoing.items():
                part = data[start : start + width]
                rows[self.processes.index(receiver), : len(part)] = part
            rows = self._swap_rows(rows)
            for sender, data in incoming.items():
                part = data[start : start + width]
                part[:] = rows[self.processes.index(sender), : len(part)]
        return incoming

    def _swap_rows(self, rows: HostArray) -> HostArray:
        """Each process gives a row for each, and gets the rows that are for it."""
        one_each = {device.process_index: device for device in self._devices}
        mesh = Mesh(np.array([one_each[process] for process in self.processes]), ("all",))
        by_sender = NamedSharding(mesh, PartitionSpec("all"))
        by_receiver = NamedSharding(mesh, PartitionSpec(None, "all"))
        with own_settings():
            shape = (len(rows), *rows.shape)
            sent = jax.make_array_from_callback(shape, by_sender, lambda _: rows[None])
            received = jax.jit(_identity, out_shardings=by_receiver)(sent)
            return np.asarray(jax.device_get(received.addressable_data(0)))[:, 0]

    def _gather_long(self, message: str) -> dict[int, str]:
        """`_gather` for messages of any length. Each piece ends in `+` if more is to come."""
        messages = dict.fromkeys(self.processes, "")
        is_unfinished = True
        while is_unfinished:
            piece, message = message[: _MESSAGE_BYTES - 1], message[_MESSAGE_BYTES - 1 :]
            pieces = self._gather(piece + ("+" if message else "."))
            for process, its_piece in pieces.items():
                messages[process] += its_piece[:-1]
            is_unfinished = any(its_piece.endswith("+") for its_piece in pieces.values())
        return messages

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
