"""The Hugging Face hub: safetensors' headers from afar, and any file only once it is needed."""

import contextlib
import copy
import dataclasses
import posixpath
import re
import threading
import urllib.parse
from collections.abc import Iterator
from contextlib import AbstractContextManager
from pathlib import Path
from typing import NamedTuple

from ..._meta.errors import MetaError, ReadError, import_extra
from ..._meta.tensor import TensorMeta
from ..._meta.value import altered
from ..errors import reading
from ..formats.safetensors import INDEX, SINGLE, entries_in, header_type
from ..shards import set_of
from ..source import RANDOM, Access, ReadBox, ReadOptions, Source, StoredTensor
from .folder import MARKERS, OutOfReachError, require_no_signature
from .local import format_named, read_local

_ADDRESS = re.compile(
    r"(?:models/(?=[^/@]+/))?(?P<repository>[^/@]+(?:/[^/@]+)?)"
    r"(?:@(?P<revision>refs/(?:pr|convert)/[^/]+|[^/]+))?(?:/(?P<path>.*))?",
    re.DOTALL,
)


def locate(address: str) -> tuple["HubFolder", str | None]:
    """The folder that `org/model@revision/path` names or lies in, and the file's name if any."""
    parts = _ADDRESS.fullmatch(address)
    path = ((parts and parts["path"]) or "").strip("/")
    if parts is None or ".." in path.split("/") or address.startswith(("datasets/", "spaces/")):
        raise ReadError("write hf://org/model, then perhaps @revision, then perhaps /path")
    revision = parts["revision"] and urllib.parse.unquote(parts["revision"])
    model = _Model(parts["repository"], revision)
    if path and not any(file.startswith(f"{path}/") for file in model.files):
        return HubFolder(model, posixpath.dirname(path)), posixpath.basename(path)
    return HubFolder(model, path), None


class _Model:
    """One revision of a repository. If the hub is out of reach, it is what the cache has of it."""

    def __init__(self, repository: str, revision: str | None) -> None:
        self.hub = import_extra("huggingface_hub", "hub")
        self.repository, self.revision = repository, revision
        self.snapshot: Path | None = None
        self.is_listed = True
        self.lock = threading.Lock()
        self._entries: dict[str, dict[str, StoredTensor] | ReadError] = {}
        with self.asking():
            try:
                self.files = self._list()
            except Exception as error:
                if not _is_unanswered(error) or (snapshot := self._cached_snapshot()) is None:
                    raise
                self.snapshot, self.is_listed = snapshot, False
                cached = (file for file in snapshot.rglob("*") if file.is_file())
                self.files = {file.relative_to(snapshot).as_posix() for file in cached}

    @contextlib.contextmanager
    def asking(self) -> Iterator[None]:
        """Words the hub's errors. They, and those of its HTTP client, have no common base."""
        try:
            yield
        except MetaError:
            raise
        except Exception as error:
            raise ReadError(self._reason(error)) from error

    def has(self, file: str) -> bool:
        if self.is_listed or file in self.files:
            return file in self.files
        # An earlier load fetched only the shards that it needed.
        return self.snapshot is not None or self._exists(file)

    def download(self, file: str) -> Path:
        if self.snapshot is not None:
            if file not in self.files:
                raise OutOfReachError(f"the hub is out of reach, and {file} is not in its cache")
            return self.snapshot / file
        with self.asking():
            path = Path(self.hub.hf_hub_download(self.repository, file, revision=self.revision))
        # The cache's folder is named by its commit, from which the other files must come too.
        self.revision = path.parents[file.count("/")].name
        return path

    def entries_of(self, file: str) -> dict[str, StoredTensor]:
        with self.lock:
            if file not in self._entries:
                try:
                    self._entries[file] = {x.key: x for x in entries_in(self.download(file))}
                except ReadError as error:
                    self._entries[file] = error
            found = self._entries[file]
        if isinstance(found, ReadError):
            raise copy.copy(found)
        return found

    def _list(self) -> set[str]:
        try:
            info = self.hub.model_info(self.repository, revision=self.revision)
        except self.hub.errors.HfHubHTTPError as error:
            refusals = (
                self.hub.errors.RepositoryNotFoundError,
                self.hub.errors.RevisionNotFoundError,
            )
            if _status_of(error) != 404 or isinstance(error, refusals):
                raise
            # A mirror may serve files and no lists of them.
            self.is_listed = False
            return set(filter(self._exists, (SINGLE, INDEX)))
        return {sibling.rfilename for sibling in info.siblings or ()}

    def _exists(self, file: str) -> bool:
        with self.asking():
            return bool(self.hub.file_exists(self.repository, file, revision=self.revision))

    def _cached_snapshot(self) -> Path | None:
        cache = Path(
            self.hub.constants.HF_HUB_CACHE, f"models--{self.repository.replace('/', '--')}"
        )
        reference = cache / "refs" / (revision := self.revision or "main")
        commit = reference.read_text().strip() if reference.is_file() else revision
        return snapshot if (snapshot := cache / "snapshots" / commit).is_dir() else None

    def _reason(self, error: Exception) -> str:
        errors = self.hub.errors
        if isinstance(error, errors.GatedRepoError):
            return "the model is gated; ask for access on its page, and run: hf auth login"
        if isinstance(error, errors.RepositoryNotFoundError):
            return (
                "the hub has no such model; check its name or, if it is private, run: hf auth login"
            )
        if isinstance(error, errors.RevisionNotFoundError):
            return f"the model has no revision {self.revision!r}"
        if _is_unanswered(error):
            return f"the hub is out of reach ({type(error).__name__}), and this is not in its cache"
        if _status_of(error) == 404:
            return "the model has no such file"
        return " ".join(f"{type(error).__name__}: {error}".split())[:300]


def _status_of(error: BaseException) -> int | None:
    return getattr(getattr(error, "response", None), "status_code", None)


def _is_unanswered(error: Exception) -> bool:
    """Whether the hub was out of reach, and did not refuse. Its word beats the cache's."""
    if (status := _status_of(error)) is not None:
        return status >= 500 or status == 429
    kinds = {cls.__name__ for cls in type(error).__mro__}
    return bool(kinds & {"ConnectionError", "TransportError", "Timeout", "LocalEntryNotFoundError"})


class HubFolder:
    is_remote = True

    def __init__(self, model: _Model, path: str) -> None:
        self._model, self._prefix = model, f"{path}/" if path else ""
        self._below = sorted(
            x[len(self._prefix) :] for x in model.files if x.startswith(self._prefix)
        )

    def names(self) -> list[str]:
        return [name for name in self._below if "/" not in name and name[0] != "."]

    def has(self, name: str) -> bool:
        return self._model.has(self._prefix + posixpath.normpath(name))

    def place(self, name: str) -> str:
        return f"hf://{self._model.repository}/{self._prefix}{name}"

    def read(self, name: str, options: ReadOptions) -> Source:
        model, file = self._model, self._prefix + posixpath.normpath(name)
        with reading(self.place(name)):
            if not self.has(name):
                raise ReadError("the model has no such file or folder")
            if model.snapshot is None and name.lower().endswith(".safetensors"):
                require_no_signature(options)
                return self._by_header(file)
            path = model.download(file)
            for other in self._needed_by(name):
                model.download(self._prefix + other)
            return read_local(path, dataclasses.replace(options, fetch_beside=self._fetch))

    def marked_folders(self) -> list[str]:
        marked = (x for x in self._below if "/" in x and posixpath.basename(x) in MARKERS)
        return sorted({path.partition("/")[0] for path in marked})

    def as_path(self) -> Path | None:
        tops, is_marked = self.marked_folders(), not set(MARKERS).isdisjoint(self.names())
        if not tops and not is_marked:
            return None
        for name in self._below:
            if is_marked or name.partition("/")[0] in tops:
                folder = self._model.download(self._prefix + name).parents[name.count("/")]
        return folder

    def _fetch(self, name: str) -> None:
        if name in self._below:
            with self._model.lock:
                self._model.download(self._prefix + name)

    def _by_header(self, file: str) -> Source:
        model, entries = self._model, []
        with model.asking():
            parse = model.hub.parse_safetensors_file_metadata
            header = parse(model.repository, file, revision=model.revision)
        for key, info in header.tensors.items():
            meta = altered(header_type(tuple(info.shape), info.dtype)[0], name=key)
            entries.append(StoredTensor(key, meta, _HubTensor(model, file, meta)))
        return Source(entries)

    def _needed_by(self, name: str) -> list[str]:
        """The files that a reader opens beside one: its set's, or its model's variables."""
        format = format_named(name)
        if format and format.reads_its_set:
            return [other for other in self.names() if set_of(other) == set_of(name)]
        is_saved_model = format and format.has_signatures
        return [other for other in self._below if is_saved_model and other.startswith("variables/")]


class _HubTensor(NamedTuple):
    model: _Model
    file: str
    meta: TensorMeta

    @property
    def access(self) -> Access:
        return RANDOM

    def open(self) -> AbstractContextManager[ReadBox]:
        with reading(f"hf://{self.model.repository}/{self.file}"):
            entry = self.model.entries_of(self.file).get(self.meta.name or "")
            if entry is None or entry.data is None or entry.meta != self.meta:
                raise ReadError("it changed on the hub after its header was read")
        return entry.data.open()
