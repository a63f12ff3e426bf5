"""Putting new files in place, by steps after each of which one checkpoint is whole.

A checkpoint changes in one step: its single file or its index is replaced. The journal lists the
files on either side of that step, so that whoever comes next can remove those that do not count.
It also holds a token. A save that finds another's token there has been overtaken, and gives up.
"""

import contextlib
import dataclasses
import errno
import itertools
import secrets
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

from ..._files.formats.json.parsing import parse_json
from ..._files.journal import SUFFIX, Journal
from ..._files.shards import parse_index
from ..._meta.errors import ExistsError, MetaError, printable
from .layout import FileLayout, index_of
from .locking import ShortLock
from .names import FileNames
from .sink import Sink
from .stems import DIFFUSION, MODEL


class Ticket(NamedTuple):
    """What the leader settles when a save begins, and tells the other writers.

    Attributes:
        token: What tells this save from any other.
        has_usual_names: Whether the shards' names are without the token.
        is_staged: Whether files are written under temporary names, and moved when all are whole.
    """

    token: str
    has_usual_names: bool
    is_staged: bool

    def final_names(self, names: FileNames, count: int) -> list[str]:
        return names.weights(count, None if self.has_usual_names else self.token)

    def stream_names(self, names: FileNames, count: int) -> list[str]:
        if not self.is_staged:
            return self.final_names(names, count)
        return [names.temporary(self.token, f"weights-{number}") for number in range(count)]


def read_journal(sink: Sink, names: FileNames, present: Collection[str]) -> Journal | None:
    text = sink.read(names.journal) if names.journal in present else None
    return None if text is None else Journal.parse(text)


class Commit:
    """The leader's part of a save: `begin`, and once the files are written, `finish`.

    `beside` has the small files that go with the weights. A save that `is_one_file` leaves the
    folder's shards alone, unless a tool would take them for the same model.
    """

    def __init__(
        self,
        sink: Sink,
        names: FileNames,
        files: Sequence[FileLayout],
        beside: Mapping[str, bytes],
        *,
        overwrite: bool,
        is_one_file: bool,
    ) -> None:
        self._sink = sink
        self._names = names
        self._files = files
        self._beside = beside
        self._overwrite = overwrite
        self._is_one_file = is_one_file
        self._token = secrets.token_hex(4)
        self._journal = Journal(self._token)
        self._reservation = contextlib.ExitStack()
        self._is_reserved = False
        self._lock = ShortLock(sink, names.lock)
        self._put_numbers = itertools.count()
        self._has_begun = False

    def begin(self) -> Ticket:
        """Refuses what may not be replaced, and clears away what earlier saves have left."""
        sink, names = self._sink, self._names
        # A listing would miss a name in another case, which on some disks is the same file.
        kind = sink.kind_of(names.single)
        if kind == "folder":
            raise OSError(errno.EISDIR, f"{names.single} is a folder; choose another path")
        if kind is not None and not self._overwrite:
            raise self._exists(names.single)
        sink.make_folder()
        self._is_reserved = self._reservation.enter_context(sink.reserve(names.reservation))
        with self._locked():
            present = sink.names()
            earlier = read_journal(sink, names, present)
            leftovers = self._leftovers(earlier or Journal(), present)
            old = self._old_files(present - leftovers)
            self._small_files()
            self._has_begun = True
            ticket = self._ticket(old, earlier)
            self._remove(leftovers & present)
            for name in present:
                if names.token_in(name):
                    sink.remove(name)
            self._remove_staging_folders(present)
            # An overtaken save may still be writing its files, so they stay listed.
            written = sorted(leftovers - {names.single})
            if not ticket.is_staged:
                written += ticket.final_names(names, len(self._files))
            self._record(written, replaced=[])
        return ticket

    def finish(self, ticket: Ticket) -> None:
        sink, names, count = self._sink, self._names, len(self._files)
        with self._locked():
            present = self._require_turn(ticket)
            old = self._old_files(present - self._leftovers(self._journal, present))
            if not ticket.is_staged and count == 1:
                old = []  # The file that is there is the new one.
            absent, different = self._small_files()
            for name in absent:
                self._put(name, self._beside[name])
            final = ticket.final_names(names, count)
            if count > 1:
                self._record(
                    [*self._journal.written, *final, *names.weights(count), names.index], old
                )
            elif old not in ([], [names.single]):
                self._record(self._journal.written, old)
            if absent:
                self._require_turn(ticket)  # They may have taken longer than a lock lasts.
            self._switch(ticket, old)
            for name in different:
                self._put(name, self._beside[name])
            self._remove_leftovers()
            if final != names.weights(count):
                self._give_usual_names(final)
            self._remove_journal()
            self._has_begun = False
            sink.flush()

    def close(self) -> None:
        """Lets other saves in. If this one has failed, it first clears up as far as it can."""
        with contextlib.suppress(OSError), self._reservation:
            if self._has_begun:
                self._abandon()

    def _locked(self) -> contextlib.AbstractContextManager[None]:
        return self._lock.held(is_alone_on_host=self._is_reserved)

    def _ticket(self, old: Sequence[str], earlier: Journal | None) -> Ticket:
        names = self._names
        if earlier is not None and names.single in earlier.written:
            raise OSError(
                errno.EBUSY,
                f"another save is writing {names.single}, or was killed; choose another path or, "
                f"if none is running, remove that file and {names.journal}",
            )
        if self._sink.renames:
            return Ticket(self._token, has_usual_names=set(old) <= {names.single}, is_staged=True)
        if len(self._files) > 1:
            # A name is in use from the first byte on, so no other save may have had it.
            return Ticket(self._token, has_usual_names=not old and not earlier, is_staged=False)
        can_move = self._sink.can_move(names.temporary(self._token, "trial"))
        if old and not can_move:
            raise OSError(
                errno.ENOTSUP,
                "this store can neither move nor copy a file, so a failure could leave no whole "
                f"checkpoint; choose a new path, or first remove {old[0]}"
                + " and its shards"
                * (len(old) > 1),
            )
        return Ticket(self._token, has_usual_names=True, is_staged=can_move)

    def _require_turn(self, ticket: Ticket) -> set[str]:
        """The folder's names, if this save has not been overtaken and all its files are there."""
        present = self._sink.names()
        if not self._owns_journal(present):
            raise OSError(
                errno.EBUSY, "another save to it began meanwhile, so this one is given up"
            )
        for name in ticket.stream_names(self._names, len(self._files)):
            if name not in present:
                raise OSError(
                    errno.ENOENT,
                    f"{name} was written, and is not there; "
                    "it was removed, or the processes do not share the folder",
                )
        return present

    def _switch(self, ticket: Ticket, old: Sequence[str]) -> None:
        sink, names, count = self._sink, self._names, len(self._files)
        final = ticket.final_names(names, count)
        if ticket.is_staged:
            for temporary, name in zip(ticket.stream_names(names, count), final, strict=True):
                if old:
                    sink.copy_mode(old[-1], temporary)
                sink.move(temporary, name)
        elif count == 1:
            self._journal = Journal(self._token)  # The file is whole, and no failure removes it.
        if count > 1:
            self._put_index(final)
            if names.single in old:
                sink.remove(names.single)
        if old:
            sink.flush()

    def _give_usual_names(self, shards: Sequence[str]) -> None:
        """The old shards are gone, so their names are free. The checkpoint is whole either way."""
        usual = self._names.weights(len(shards))
        if all(map(self._sink.link, shards, usual)):
            self._put_index(usual)
        self._remove_leftovers()

    def _abandon(self) -> None:
        sink, names = self._sink, self._names
        with self._locked():
            present = sink.names()
            for name in present:
                if names.token_in(name) == self._token:
                    sink.remove(name)
            journal = read_journal(sink, names, present)
            if journal is not None and journal.token != self._token:
                return  # It lists this save's files too.
            if journal is not None and names.single in self._journal.written:
                sink.remove(names.single)
            self._remove_leftovers()
            self._remove_journal()

    def _old_files(self, present: Collection[str]) -> list[str]:
        """The weights that this save replaces. Without `overwrite`, any is an error."""
        names = self._names
        old = [names.single] if names.single in present else []
        if not self._is_one_file or (names.stem in (MODEL, DIFFUSION) and names.index in present):
            indexed = self._indexed_shards(present)
            for name in present:
                if names.is_usual_shard(name) or (name in indexed and name != names.single):
                    old.append(name)
            old = [names.index] * (names.index in present) + sorted(old)
        is_own = names.single in self._journal.written
        if old and not self._overwrite and not is_own:
            raise self._exists(old[0])
        return old

    def _small_files(self) -> tuple[list[str], list[str]]:
        """The names of those that are absent, and of those that differ."""
        absent, different = [], []
        for name, content in self._beside.items():
            found = self._sink.read(name)
            if found is None:
                absent.append(name)
            elif found != content:
                different.append(name)
        if different and not self._overwrite:
            raise self._exists(different[0])
        return absent, different

    def _exists(self, name: str) -> ExistsError:
        address = self._sink.address_of(name)
        return ExistsError(printable(f"{address} exists; pass overwrite=True to replace it"))

    def _leftovers(self, journal: Journal, present: Collection[str]) -> set[str]:
        names = self._names
        if not journal.written and not journal.replaced:
            return set()
        if names.single in present:
            return journal.leftovers([names.single])
        shards = self._indexed_shards(present)
        if shards and all(shard in present or "/" in shard for shard in shards):
            return journal.leftovers([names.index, *shards])
        return journal.leftovers([])

    def _indexed_shards(self, present: Collection[str]) -> set[str]:
        text = self._sink.read(self._names.index) if self._names.index in present else None
        try:
            shards = parse_index(parse_json(text or b"")).shards
        except MetaError:  # With no sound index, shards are known by their names.
            return set()
        return {shard for shard in shards if shard.endswith(SUFFIX)}

    def _remove_leftovers(self) -> None:
        present = self._sink.names()
        removed = self._leftovers(self._journal, present) & present
        self._remove(removed)
        self._remove_staging_folders(present - removed)

    def _remove(self, files: Collection[str]) -> None:
        # The index goes first, so that it never lists a shard that is gone.
        for name in sorted(files, key=lambda name: (name != self._names.index, name)):
            self._sink.remove(name)

    def _remove_staging_folders(self, present: Collection[str]) -> None:
        for name in filter(self._names.is_staging_folder, present):
            if not any(shard.startswith(f"{name}/") for shard in self._indexed_shards(present)):
                self._sink.remove_folder(name)

    def _owns_journal(self, present: Collection[str]) -> bool:
        journal = read_journal(self._sink, self._names, present)
        return journal is not None and journal.token == self._token

    def _remove_journal(self) -> None:
        if self._owns_journal([self._names.journal]):
            self._sink.remove(self._names.journal)

    def _record(self, written: Sequence[str], replaced: Sequence[str]) -> None:
        self._journal = dataclasses.replace(
            self._journal, written=sorted(set(written)), replaced=replaced
        )
        self._put(self._names.journal, self._journal.to_bytes())

    def _put_index(self, shards: Sequence[str]) -> None:
        """The shards' names reach the disk before it, and it before anything is removed."""
        self._sink.flush()
        self._put(self._names.index, index_of(self._files, shards))
        self._sink.flush()

    def _put(self, name: str, data: bytes) -> None:
        # Each has its own temporary name, since a store may limit how often one is written.
        temporary = self._names.temporary(self._token, f"small-{next(self._put_numbers)}")
        self._sink.put(name, data, temporary)
