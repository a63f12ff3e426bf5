"""What this machine keeps of a model on the hub. Nothing here makes a request."""

import contextlib
import json
import tempfile
from pathlib import Path

from ..._meta.errors import import_extra


class ModelCache:
    """`huggingface_hub`'s cache of files, and the list of each commit's files among its assets."""

    def __init__(self, repository: str) -> None:
        self._repository = repository
        self._hub = import_extra("huggingface_hub", "hub")
        self._errors = import_extra("huggingface_hub.errors", "hub")

    def snapshot(self, revision: str) -> Path | None:
        """The folder of a revision's cached files. Its name is the commit."""
        try:
            # Asking for no file accepts a snapshot that has only some of them.
            folder = self._hub.snapshot_download(
                self._repository, revision=revision, local_files_only=True, allow_patterns=[]
            )
        except self._errors.LocalEntryNotFoundError:
            return None
        return Path(folder)

    def files(self, revision: str) -> set[str]:
        snapshot = self.snapshot(revision)
        if snapshot is None:
            return set()
        cached = filter(Path.is_file, snapshot.rglob("*"))
        return {file.relative_to(snapshot).as_posix() for file in cached}

    def path_of(self, revision: str, file: str) -> Path | None:
        found = self._hub.try_to_load_from_cache(self._repository, file, revision=revision)
        return Path(found) if isinstance(found, str) else None

    def is_known_absent(self, revision: str, file: str) -> bool:
        found = self._hub.try_to_load_from_cache(self._repository, file, revision=revision)
        return found is not None and not isinstance(found, str)

    def listing(self, commit: str) -> set[str] | None:
        try:
            return set(json.loads(self._listing_path(commit).read_bytes()))
        except (OSError, ValueError):
            return None

    def keep_listing(self, commit: str, files: set[str]) -> None:
        # A cache that is read-only still serves.
        with contextlib.suppress(OSError):
            path = self._listing_path(commit)
            if not path.exists():
                # Another process must see all of it or nothing.
                with tempfile.TemporaryDirectory(dir=path.parent) as folder:
                    draft = Path(folder, path.name)
                    draft.write_text(json.dumps(sorted(files)))
                    draft.replace(path)

    def _listing_path(self, commit: str) -> Path:
        folder = self._hub.cached_assets_path("jaxmeta", self._repository, "listings")
        return Path(folder, f"{commit}.json")
