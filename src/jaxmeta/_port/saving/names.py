"""What a checkpoint's files are called, and those that a save makes on the way."""

import dataclasses
import re

from ..._files.journal import MAX_STEM_BYTES, SUFFIX, index_name, journal_name
from ..._files.shards import without_shard_number
from ..._meta.errors import MetaError


@dataclasses.dataclass(frozen=True)
class FileNames:
    """All follow from `single`, which holds a checkpoint that has no shards."""

    single: str

    @property
    def stem(self) -> str:
        return self.single[: -len(SUFFIX)]

    @property
    def index(self) -> str:
        return index_name(self.single)

    @property
    def journal(self) -> str:
        return journal_name(self.stem)

    @property
    def lock(self) -> str:
        return f"{self.journal}.lock"

    @property
    def reservation(self) -> str:
        return f"{self.journal}.held"

    def weights(self, count: int, token: str | None = None) -> list[str]:
        """With a token, shards have names that no other save gives."""
        if count == 1:
            return [self.single]
        stem = self.stem if token is None else f"{self.stem}-{token}"
        return [f"{stem}-{number:05}-of-{count:05}{SUFFIX}" for number in range(1, count + 1)]

    def is_usual_shard(self, name: str) -> bool:
        return bool(re.fullmatch(rf"{re.escape(self.stem)}-[0-9]+-of-[0-9]+\.safetensors", name))

    def temporary(self, token: str, label: str) -> str:
        return f"{self.journal}.{token}.{label}"

    def token_in(self, name: str) -> str | None:
        """The token of the save whose temporary file this is, if it is one."""
        parts = re.fullmatch(rf"{re.escape(self.journal)}\.([0-9a-f]{{8}})\.[\w-]+", name)
        return parts[1] if parts else None

    def is_staging_folder(self, name: str) -> bool:
        """Earlier releases wrote into such a folder, and left it if they were killed."""
        return name.startswith((f".{self.stem}.saving-", f".{self.single[:100]}.saving-"))


def as_stem(name: object) -> str:
    if not isinstance(name, str):
        raise TypeError(f"name is a str, found {name!r}")
    if (
        not name.isprintable()
        or not re.fullmatch(r"[^./\\:][^/\\:]*", name)
        or len(name.encode()) > MAX_STEM_BYTES
        or without_shard_number(name) != name
        or name.lower().endswith(SUFFIX)
    ):
        raise MetaError(
            f'name is the stem of the files in a folder, as in name="model": up to {MAX_STEM_BYTES}'
            f" bytes, with no folder, leading dot, shard's number or suffix; found {name!r:.200}"
        )
    return name
