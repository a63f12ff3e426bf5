"""safetensors on the Hugging Face hub: headers from afar, and a file only once it is read."""

import re
import threading
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any, NamedTuple

from .._meta.errors import ReadError, import_extra
from .._meta.tensor import TensorMeta
from .._meta.value import altered
from .json.parsing import parse_file
from .opening import reading
from .safetensors import INDEX, SINGLE, entries_in, header_type, weight_map_of
from .stored import Contents, Options, ReadPart, Stored

_ADDRESS = re.compile(r"([^/@]+(?:/[^/@]+)?)(?:@([^/]+))?(?:/(.+\.safetensors))?/?")


def read_url(address: str, _: Options) -> Contents:
    """`address` is `org/model`, perhaps with `@revision`, perhaps with `/file.safetensors`."""
    parts = _ADDRESS.fullmatch(address)
    if parts is None:
        raise ReadError(
            "write hf://org/model, hf://org/model@revision or hf://org/model/x.safetensors"
        )
    model, file = _Model(parts[1], parts[2]), parts[3]
    try:
        headers = model.headers(file)
    except Exception as error:  # Its errors, and its HTTP client's, have no common base.
        if model.has_answered(error) or (cached := model.from_cache(file)) is None:
            raise _read_error(error) from error
        return cached
    entries = []
    for name, header in headers.items():
        for key, info in header.tensors.items():
            meta = altered(header_type(tuple(info.shape), info.dtype)[0], name=key)
            entries.append(Stored(key, meta, _RemoteTensor(model, name, meta)))
    return Contents(entries)


def _read_error(error: Exception) -> ReadError:
    return ReadError(" ".join(f"{type(error).__name__}: {error}".split()))


class _Model:
    def __init__(self, repository: str, revision: str | None) -> None:
        self.hub = import_extra("huggingface_hub", "hub")
        self.repository, self.revision = repository, revision
        self._lock = threading.Lock()
        self._downloaded: dict[str, dict[str, Stored] | ReadError] = {}

    def headers(self, file: str | None) -> Any:
        if file:
            parse = self.hub.parse_safetensors_file_metadata
            return {file: parse(self.repository, file, revision=self.revision)}
        return self.hub.get_safetensors_metadata(
            self.repository, revision=self.revision
        ).files_metadata

    def has_answered(self, error: Exception) -> bool:
        """Whether the hub refused, and was not just out of reach. Its word beats the cache's."""
        errors = self.hub.errors
        status = getattr(getattr(error, "response", None), "status_code", 500)
        refusals = (errors.NotASafetensorsRepoError, errors.SafetensorsParsingError, ValueError)
        return status < 500 or isinstance(error, refusals)

    def from_cache(self, file: str | None) -> Contents | None:
        if path := self._cached(file or SINGLE):
            return Contents(entries_in(path))
        if file or (index := self._cached(INDEX)) is None:
            return None
        weight_map = weight_map_of(parse_file(index))
        # An earlier load fetched only the shards that it needed.
        paths = {shard: self._cached(shard) for shard in sorted(set(weight_map.values()))}
        lacking = {
            key: f"the hub is out of reach, and {shard} is not in its cache"
            for key, shard in weight_map.items()
            if paths[shard] is None
        }
        entries = [entry for path in paths.values() if path for entry in entries_in(path)]
        entries += [Stored(key, TensorMeta(None, None, name=key)) for key in lacking]
        return Contents(entries, out_of_reach=lacking)

    def downloaded(self, file: str) -> dict[str, Stored]:
        with self._lock:
            if file not in self._downloaded:
                self._downloaded[file] = self._download(file)
            found = self._downloaded[file]
        if isinstance(found, ReadError):
            raise ReadError(*found.args)
        return found

    def _download(self, file: str) -> dict[str, Stored] | ReadError:
        try:
            path = Path(self.hub.hf_hub_download(self.repository, file, revision=self.revision))
        except Exception as error:
            return _read_error(error)
        # The cache's folder is named by its commit, from which the other shards must come too.
        self.revision = path.parents[file.count("/")].name
        return {entry.key: entry for entry in entries_in(path)}

    def _cached(self, file: str) -> Path | None:
        found = self.hub.try_to_load_from_cache(self.repository, file, revision=self.revision)
        return Path(found) if isinstance(found, str) else None


class _RemoteTensor(NamedTuple):
    model: _Model
    file: str
    meta: TensorMeta

    @property
    def is_sequential(self) -> bool:
        return False

    def open(self) -> AbstractContextManager[ReadPart]:
        with reading(f"hf://{self.model.repository}/{self.file}"):
            entry = self.model.downloaded(self.file).get(self.meta.name or "")
            if entry is None or entry.data is None or entry.meta != self.meta:
                raise ReadError("it changed on the hub after its header was read")
        return entry.data.open()
