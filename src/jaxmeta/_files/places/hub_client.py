"""The calls to `huggingface_hub` for one revision of a model, and the wording of their errors."""

import contextlib
import posixpath
import re
import threading
from collections.abc import Callable
from http import HTTPStatus
from pathlib import Path
from typing import TypeVar

from ..._meta.errors import MetaError, ReadError, import_extra
from ..formats.registry import format_named
from ..formats.safetensors import INDEX, SINGLE
from .folder import OutOfReachError
from .hub_cache import ModelCache
from .ranges import range_headers, require_range
from .retries import BusyError, with_retries

T = TypeVar("T")

_COMMIT = re.compile(r"[0-9a-f]{40}")


class Revision:
    """A model at a branch, a tag or a commit. Offline, it is what the cache has of that.

    `wanted` is the file or the folder that the user named. `files` are the paths of the model's
    files, as far as they can be listed.
    """

    def __init__(self, repository: str, name: str, wanted: str) -> None:
        self.repository = repository
        self._hub = import_extra("huggingface_hub", "hub")
        self._errors = import_extra("huggingface_hub.errors", "hub")
        self._utils = import_extra("huggingface_hub.utils", "hub")
        self._constants = import_extra("huggingface_hub.constants", "hub")
        self._cache = ModelCache(repository)
        self._name = name
        # A branch may move on, and all files must come from one commit. This is the branch's name
        # only until the hub or its cache has told the commit.
        self._commit = name
        self._branch_lock = threading.Lock()
        self._has_answered = False
        self._is_offline = False
        self._listing: set[str] | None = None
        self.files = self._find_files(wanted)

    def has(self, file: str) -> bool:
        if file in self.files:
            return True
        if self._cache.is_known_absent(self._commit, file):
            return False
        try:
            exists = self._exists(file) if self._listing is None else file in self._listing
        except OutOfReachError:
            # A file that the cache lacks may well exist, since a load fetches only what it needs.
            return True
        if self._has_answered and not exists and not self._is_offline:
            # A download that fails so is noted in the cache, which then knows it offline too.
            # A mirror's plain 404 looks like a lost connection here, and must not count as one.
            download = self._hub.hf_hub_download
            with contextlib.suppress(ReadError, OutOfReachError):
                self._attempt(lambda: download(self.repository, file, revision=self._commit))
        return exists

    def cached(self, file: str) -> Path | None:
        return self._cache.path_of(self._commit, file)

    def download(self, file: str) -> Path:
        """Several threads may call this at once."""
        path = self.cached(file) or self._download(file, self._commit)
        # Only a download by the branch's name teaches the cache that name, for use offline. It
        # finds the file there, and so fetches nothing.
        with self._branch_lock, contextlib.suppress(ReadError, OutOfReachError):
            if self._has_answered and self._cache.path_of(self._name, file) != path:
                name, self._name = self._name, self._commit
                self._download(file, name)
        return path

    def request_range(self, file: str, start: int, stop: int) -> tuple[bytes, int]:
        """A range of a file's bytes, or fewer if it ends first, and its size."""

        def request() -> tuple[bytes, int]:
            response = self._hub.get_session().get(
                self._hub.hf_hub_url(self.repository, file, revision=self._commit),
                headers={**self._utils.build_hf_headers(), **range_headers(start, stop)},
                timeout=self._constants.HF_HUB_DOWNLOAD_TIMEOUT,
            )
            if response.status_code == HTTPStatus.REQUESTED_RANGE_NOT_SATISFIABLE:
                return b"", 0
            self._utils.hf_raise_for_status(response)
            body: bytes = response.content
            if response.status_code != HTTPStatus.PARTIAL_CONTENT:
                return body[start:stop], len(body)
            size = require_range(response.headers.get("Content-Range", ""), start, len(body))
            if size is None or start + len(body) < min(stop, size):
                raise BusyError("the hub sent less than the range that was asked for")
            return body[: stop - start], size

        return self._ask(request, file)

    def _find_files(self, wanted: str) -> set[str]:
        cached = self._attempt(lambda: self._cache.files(self._name))
        # What a commit holds never changes, so the hub need not be asked again.
        if _COMMIT.fullmatch(self._name):
            self._listing = self._cache.listing(self._name)
            if self._listing is not None:
                return self._listing
            if _has_usual_safetensors(cached, wanted):
                return cached
        try:
            # A busy hub is worth waiting for only if the cache cannot stand in for it.
            self._ask(self._list_files, "this", is_patient=not _has_weights(cached, wanted))
        except OutOfReachError as error:
            # If the hub did answer, its refusal counts, whatever the cache has.
            snapshot = self._cache.snapshot(self._name)
            if snapshot is None:
                raise ReadError(str(error)) from None
            self._commit = snapshot.name
            self._listing = self._cache.listing(self._commit)
            return cached
        self._has_answered = True
        if self._listing is not None:
            return self._listing
        usual = [posixpath.join(wanted, name) for name in (SINGLE, INDEX)]
        try:
            return set(filter(self._exists, usual))
        except OutOfReachError:
            return cached

    def _list_files(self) -> None:
        """A mirror may serve files, and no lists of them."""
        errors = self._errors
        try:
            info = self._hub.model_info(
                self.repository, revision=self._name, timeout=self._constants.HF_HUB_ETAG_TIMEOUT
            )
        except (errors.RepositoryNotFoundError, errors.RevisionNotFoundError):
            raise
        except errors.HfHubHTTPError as error:
            if _status_of(error) != HTTPStatus.NOT_FOUND:
                raise
            return
        self._listing = {sibling.rfilename for sibling in info.siblings or ()}
        if _COMMIT.fullmatch(info.sha or ""):
            self._commit = info.sha
            self._cache.keep_listing(self._commit, self._listing)
        elif self._listing:
            self._exists(min(self._listing))  # The answer about any file tells the commit.

    def _exists(self, file: str) -> bool:
        def request() -> bool:
            url = self._hub.hf_hub_url(self.repository, file, revision=self._commit)
            try:
                metadata = self._hub.get_hf_file_metadata(url)
            except (self._errors.RepositoryNotFoundError, self._errors.RevisionNotFoundError):
                raise
            except self._errors.HfHubHTTPError as error:
                if _status_of(error) != HTTPStatus.NOT_FOUND:
                    raise
                return False
            self._commit = metadata.commit_hash or self._commit
            return True

        if self.cached(file) is not None and _COMMIT.fullmatch(self._commit):
            return True
        exists = self._ask(request, file)
        self._has_answered = True
        return exists

    def _download(self, file: str, revision: str) -> Path:
        download = self._hub.hf_hub_download
        return Path(self._ask(lambda: download(self.repository, file, revision=revision), file))

    def _ask(self, request: Callable[[], T], about: str, is_patient: bool = True) -> T:
        """Once the hub is found to be out of reach, nothing waits for it again."""
        if self._is_offline:
            raise OutOfReachError(f"the hub is out of reach, and {about} is not in its cache")
        try:
            if is_patient:
                return with_retries(lambda: self._attempt(request))
            return self._attempt(request)
        except (BusyError, OutOfReachError) as error:
            self._is_offline = is_patient or isinstance(error, OutOfReachError)
            raise OutOfReachError(
                f"the hub is out of reach ({error}), and {about} is not in its cache"
            ) from error.__cause__

    def _attempt(self, request: Callable[[], T]) -> T:
        try:
            return request()
        except (MetaError, OutOfReachError):
            raise
        except Exception as error:  # The hub's errors and its HTTP client's have no common base.
            raise self._worded(error) from error

    def _worded(self, error: Exception) -> Exception:
        errors = self._errors
        if isinstance(error, errors.GatedRepoError):
            return ReadError(
                "the model is gated; ask for access on its page, and run: hf auth login"
            )
        if isinstance(error, errors.RepositoryNotFoundError):
            return ReadError(
                "the hub has no such model; check its name or, if it is private, run: hf auth login"
            )
        if isinstance(error, errors.RevisionNotFoundError):
            return ReadError(f"the model has no revision {self._name!r}")
        response = getattr(error, "response", None)
        if response is None:
            # The library has changed its HTTP client twice. The errors of each hold their request.
            is_from_client = "request" in dir(error)
            if is_from_client or isinstance(
                error, ConnectionError | errors.LocalEntryNotFoundError
            ):
                return OutOfReachError(type(error).__name__)
        elif response.status_code >= 500 or response.status_code == HTTPStatus.TOO_MANY_REQUESTS:
            retry_after = response.headers.get("Retry-After")
            return BusyError(f"it answered {response.status_code}", retry_after)
        elif response.status_code == HTTPStatus.NOT_FOUND:
            return ReadError("the model has no such file")
        return ReadError(" ".join(f"{type(error).__name__}: {error}".split())[:300])


def _has_usual_safetensors(files: set[str], wanted: str) -> bool:
    """Whether these files hold what would be chosen, whichever others the model has."""
    if wanted in files:
        return wanted.endswith((".safetensors", ".safetensors.index.json"))
    return any(posixpath.join(wanted, name) in files for name in (SINGLE, INDEX))


def _has_weights(files: set[str], wanted: str) -> bool:
    for file in files:
        is_weights = format_named(file) is not None and not file.endswith(".json")
        if file == wanted or (is_weights and posixpath.dirname(file) == wanted):
            return True
    return False


def _status_of(error: Exception) -> int | None:
    """The status of the answer that an HTTP client's error is about, if there was an answer."""
    response = getattr(error, "response", None)
    return None if response is None else int(response.status_code)
