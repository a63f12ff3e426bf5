"""The calls to `huggingface_hub` for one revision of a model, and the wording of their errors."""

import contextlib
import threading
from collections.abc import Iterator
from http import HTTPStatus
from pathlib import Path

from ..._meta.errors import MetaError, ReadError, import_extra
from ..formats.safetensors import INDEX, SINGLE
from .folder import OutOfReachError

_TIMEOUT_SECONDS = 10


class Revision:
    """A model at a branch, a tag or a commit. Offline, it is what the cache has of that.

    `files` are the paths of its files, as far as they can be listed.
    """

    def __init__(self, repository: str, name: str) -> None:
        self.repository = repository
        self._hub = import_extra("huggingface_hub", "hub")
        self._errors = import_extra("huggingface_hub.errors", "hub")
        self._utils = import_extra("huggingface_hub.utils", "hub")
        self._name = name
        self._lock = threading.Lock()
        self._snapshot: Path | None = None
        with self._wording_errors():
            try:
                listed = self._list_files()
            except Exception as error:
                # If the hub did answer, its refusal counts, whatever the cache has.
                if self._is_out_of_reach(error):
                    self._snapshot = self._cached_snapshot()
                if self._snapshot is None:
                    raise
                listed = None
        self._is_listed = listed is not None
        self.files = self._known_files() if listed is None else listed

    @property
    def is_offline(self) -> bool:
        return self._snapshot is not None

    def has(self, file: str) -> bool:
        if self._is_listed or file in self.files:
            return file in self.files
        # A file that the cache lacks may well exist, since a load fetches only what it needs.
        return self.is_offline or self._exists(file)

    def download(self, file: str) -> Path:
        if self._snapshot is not None:
            if file not in self.files:
                raise OutOfReachError(f"the hub is out of reach, and {file} is not in its cache")
            return self._snapshot / file
        with self._lock, self._wording_errors():
            path = Path(self._hub.hf_hub_download(self.repository, file, revision=self._name))
            # A branch may move on, and all files must come from one commit. The first download
            # goes by the branch's name, so that the cache knows that name when it is offline.
            snapshot = path.parents[file.count("/")]
            self._name = snapshot.name
        return path

    def request_range(self, file: str, start: int, stop: int) -> tuple[bytes, int]:
        """A range of a file's bytes, and its size."""
        with self._wording_errors():
            response = self._hub.get_session().get(
                self._hub.hf_hub_url(self.repository, file, revision=self._name),
                headers={**self._utils.build_hf_headers(), "range": f"bytes={start}-{stop - 1}"},
                timeout=_TIMEOUT_SECONDS,
            )
            if response.status_code == HTTPStatus.REQUESTED_RANGE_NOT_SATISFIABLE:
                return b"", 0
            self._utils.hf_raise_for_status(response)
            if response.status_code != HTTPStatus.PARTIAL_CONTENT:
                return response.content[start:stop], len(response.content)
            size = int(response.headers["content-range"].rpartition("/")[2])
        return response.content[: stop - start], size

    def _list_files(self) -> set[str] | None:
        """`None` for a mirror that serves files, and no lists of them."""
        errors = self._errors
        try:
            info = self._hub.model_info(self.repository, revision=self._name)
        except (errors.RepositoryNotFoundError, errors.RevisionNotFoundError):
            raise
        except errors.HfHubHTTPError as error:
            if _status_of(error) != HTTPStatus.NOT_FOUND:
                raise
            return None
        return {sibling.rfilename for sibling in info.siblings or ()}

    def _known_files(self) -> set[str]:
        """With no list from the hub, the files in the cache, or else those with the usual names."""
        if self._snapshot is None:
            return set(filter(self._exists, (SINGLE, INDEX)))
        cached = filter(Path.is_file, self._snapshot.rglob("*"))
        return {file.relative_to(self._snapshot).as_posix() for file in cached}

    def _exists(self, file: str) -> bool:
        with self._wording_errors():
            return bool(self._hub.file_exists(self.repository, file, revision=self._name))

    def _cached_snapshot(self) -> Path | None:
        try:
            # Asking for no file accepts a snapshot that has only some of them.
            folder = self._hub.snapshot_download(
                self.repository, revision=self._name, local_files_only=True, allow_patterns=[]
            )
        except self._errors.LocalEntryNotFoundError:
            return None
        return Path(folder)

    @contextlib.contextmanager
    def _wording_errors(self) -> Iterator[None]:
        try:
            yield
        except MetaError:
            raise
        except Exception as error:  # The hub's errors and its HTTP client's have no common base.
            raise ReadError(self._cause_of(error)) from error

    def _cause_of(self, error: Exception) -> str:
        errors = self._errors
        if isinstance(error, errors.GatedRepoError):
            return "the model is gated; ask for access on its page, and run: hf auth login"
        if isinstance(error, errors.RepositoryNotFoundError):
            return (
                "the hub has no such model; check its name or, if it is private, run: hf auth login"
            )
        if isinstance(error, errors.RevisionNotFoundError):
            return f"the model has no revision {self._name!r}"
        if self._is_out_of_reach(error):
            return f"the hub is out of reach ({type(error).__name__}), and this is not in its cache"
        if _status_of(error) == HTTPStatus.NOT_FOUND:
            return "the model has no such file"
        return " ".join(f"{type(error).__name__}: {error}".split())[:300]

    def _is_out_of_reach(self, error: Exception) -> bool:
        """Whether the hub gave no answer or was too busy for one, as opposed to refusing."""
        status = _status_of(error)
        if status is not None:
            return status >= 500 or status == HTTPStatus.TOO_MANY_REQUESTS
        # The library has changed its HTTP client twice. The errors of each hold their request.
        is_from_client = "request" in dir(error)
        return is_from_client or isinstance(
            error, ConnectionError | self._errors.LocalEntryNotFoundError
        )


def _status_of(error: Exception) -> int | None:
    """The status of the answer that an HTTP client's error is about, if there was an answer."""
    response = getattr(error, "response", None)
    return None if response is None else int(response.status_code)
