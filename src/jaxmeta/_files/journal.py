"""The hidden file by which a save tells readers, and later saves, which files are in between."""

import dataclasses
import hashlib
import json
import os
import re
from collections.abc import Collection, Sequence

from .._meta.errors import ReadError
from .errors import reading
from .formats.json.parsing import parse_json
from .formats.json.schema import MAX_LENGTH
from .places.folder import Folder

SUFFIX = ".safetensors"
MAX_STEM_BYTES = 100
# As in model-00001-of-00002.safetensors, and model-5e0c71af-00001-of-00002.safetensors
_SHARD = re.compile(r"(?P<stem>.+?)(?P<token>-[0-9a-f]{8})?-[0-9]+-of-[0-9]+\.safetensors")


def journal_name(stem: str) -> str:
    encoded = os.fsencode(stem)
    if len(encoded) > MAX_STEM_BYTES:
        stem = hashlib.sha256(encoded).hexdigest()
    return f".{stem}.saving"


def index_name(single: str) -> str:
    return f"{single}.index.json"


@dataclasses.dataclass(frozen=True)
class Journal:
    """It is there from before a save's first file until the last old one is gone.

    Attributes:
        token: What tells this save from any other.
        written: The files that it may have put in the folder, or that earlier saves still may.
        replaced: The old checkpoint's files, once the save has begun to commit.
    """

    token: str = ""
    written: Sequence[str] = ()
    replaced: Sequence[str] = ()

    @classmethod
    def parse(cls, text: bytes) -> "Journal":
        """One that is damaged, as by a loss of power, lists nothing."""
        try:
            fields = parse_json(text)
        except ReadError:
            return cls()
        if not isinstance(fields, dict):
            return cls()
        written, replaced = _weights_in(fields.get("written")), _weights_in(fields.get("replaced"))
        return cls(str(fields.get("token")), written, replaced)

    def to_bytes(self) -> bytes:
        return json.dumps(dataclasses.asdict(self)).encode()

    def leftovers(self, checkpoint: Collection[str]) -> set[str]:
        """The files that it lists, less those of the folder's single file or whole index.

        If the folder has neither, the old checkpoint still stands: it is shards with no index.
        """
        return {*self.written, *self.replaced}.difference(checkpoint or self.replaced)


def _weights_in(names: object) -> list[str]:
    """No other file is ever removed on a journal's word."""
    if not isinstance(names, list):
        return []
    suffixes = (SUFFIX, index_name(SUFFIX))
    return [name for name in names if isinstance(name, str) and name.endswith(suffixes)]


def leftovers_in(folder: Folder, names: Sequence[str]) -> set[str]:
    """The files of a running or a stopped save that a reader could take for the model."""
    leftovers: set[str] = set()
    for stem in _stems_of_shards(names):
        single = stem + SUFFIX
        if index_name(single) in names and single not in names:
            continue  # The index says which shards count.
        name = journal_name(stem)
        if folder.has(name):
            with reading(folder.address_of(name)):
                journal = Journal.parse(folder.file(name).read_range(0, MAX_LENGTH))
            # Where a single file and an index are both whole, transformers takes the file.
            leftovers |= journal.leftovers({single}.intersection(names))
    return leftovers


def _stems_of_shards(names: Sequence[str]) -> set[str]:
    stems = set()
    for name in names:
        if name.endswith(index_name(SUFFIX)):
            stems.add(name.removesuffix(index_name(SUFFIX)))
        elif parts := _SHARD.fullmatch(name):
            # What looks like a token may be the end of the stem.
            stems |= {parts["stem"], parts["stem"] + (parts["token"] or "")}
    # Shards of a stem that has an index are not also those of a longer stem.
    indexed = [stem for stem in stems if index_name(stem + SUFFIX) in names]
    return {stem for stem in stems if stem.rpartition("-")[0] not in indexed}
