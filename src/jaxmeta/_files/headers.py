"""From the headers of a model's files to its `Source`, at any place."""

import concurrent.futures
import contextlib
import dataclasses
from collections.abc import Iterator, Mapping, Sequence

from .._meta.errors import ReadError
from .._meta.tensor import TensorMeta
from .candidates import is_distributed_checkpoint, is_index
from .errors import reading
from .file import require_content, require_file
from .formats.registry import FORMATS, Format, format_by_start, format_named
from .layouts import distributed_checkpoint
from .places.folder import Folder, OutOfReachError
from .shards import ShardIndex, merge_flags, merge_metadata, merge_shards, shard_group_of
from .source import ReadOptions, Source, StoredTensor

MAX_REQUESTS = 16


def read_model(folder: Folder, name: str, options: ReadOptions) -> Source:
    """The tensors in one file or, if it is an index, in the shards that it lists."""
    with one_version_of(folder, name):
        return source_from(folder, read_header(folder, name, options), options)


@contextlib.contextmanager
def one_version_of(folder: Folder, name: str) -> Iterator[None]:
    """Refuses headers that were read while their index was replaced.

    Each file is held to the version whose header was read. But a later save may give its shards
    the same names, and only the index shows that they are not all of one save.
    """
    if not is_index(name):
        yield
        return
    with reading(folder.address_of(name)):
        before = folder.version_of(name)
    yield
    with reading(folder.address_of(name)):
        if folder.version_of(name) != before:
            raise ReadError("it changed while it was being read")


def source_from(folder: Folder, found: Source | ShardIndex, options: ReadOptions) -> Source:
    if isinstance(found, ShardIndex):
        return read_shards(folder, found.shards, options, found.weight_map)
    return found


def read_header(folder: Folder, name: str, options: ReadOptions) -> Source | ShardIndex:
    with reading(folder.address_of(name)):
        if is_distributed_checkpoint(folder.names() if name == ".metadata" else [name]):
            raise distributed_checkpoint()
        format = format_named(name) or format_by_start(folder.file(name))
        if format is None or format.read_anywhere is None:
            return _read_local_copy(folder, name, format, options)
        file = folder.file(name)
        require_content(file, format.max_bytes)
        require_no_signature(options)
        return format.read_anywhere(file)


def read_shards(
    folder: Folder, shards: Sequence[str], options: ReadOptions, weight_map: Mapping[str, str]
) -> Source:
    """The tensors of all the shards. If two hold one key, an index's `weight_map` chooses."""
    for shard in shards:
        if not folder.has(shard):
            raise ReadError(f"the shard {shard} is missing")

    def source_in(shard: str) -> Source | OutOfReachError:
        try:
            found = read_header(folder, shard, options)
        except OutOfReachError as error:
            if not weight_map:
                raise  # Without an index, nothing tells which tensors would be lacking.
            return error
        if isinstance(found, ShardIndex):
            return Source([])
        listed = [tensor for tensor in found.tensors if weight_map.get(tensor.key, shard) == shard]
        return dataclasses.replace(found, tensors=listed)

    reached: dict[str, Source] = {}
    reasons: dict[str, str] = {}
    with concurrent.futures.ThreadPoolExecutor(MAX_REQUESTS) as pool:
        results = pool.map(source_in, shards) if folder.is_remote else map(source_in, shards)
        for shard, result in zip(options.progress(shards), results, strict=True):
            if isinstance(result, OutOfReachError):
                reasons[shard] = str(result)
            else:
                reached[shard] = result

    tensors = merge_shards({shard: source.tensors for shard, source in reached.items()})
    out_of_reach = {}
    for key, shard in weight_map.items():
        if shard in reasons:
            out_of_reach[key] = reasons[shard]
            tensors[key] = StoredTensor(key, TensorMeta(None, None, name=key))
        elif key not in tensors:
            raise ReadError(
                f"it lists {key!r} in {shard}, which does not hold it; "
                "if the index is older than its shards, remove it, and read their folder"
            )
    flags, metadata = merge_flags(reached), merge_metadata(reached)
    return Source(list(tensors.values()), None, out_of_reach, flags=flags, metadata=metadata)


def require_no_signature(options: ReadOptions) -> None:
    if options.signature is not None:
        raise ReadError("only a SavedModel has signatures")


def _read_local_copy(
    folder: Folder, name: str, format: Format | None, options: ReadOptions
) -> Source:
    path = folder.local_path(name)
    require_file(path, format.max_bytes if format else None)
    if format is None or not format.has_signatures:
        require_no_signature(options)
    if format is None or format.read_local is None:
        expected = f"expected {', '.join(format.label for format in FORMATS)}"
        if path.suffix in (".pickle", ".pkl"):
            expected = f"it may be a pickle, which is never opened; {expected}"
        raise ReadError(f"unknown format: {expected}")
    if folder.is_remote:
        _fetch_companions(folder, name, format)
    return format.read_local(path, dataclasses.replace(options, fetch_beside=folder.fetch))


def _fetch_companions(folder: Folder, name: str, format: Format) -> None:
    """Fetches the files that a format's reader looks for beside the one that it is given."""
    if format.companion_folder is not None:
        folder.fetch(format.companion_folder)
    if format.reads_its_set:
        for other in folder.names():
            if shard_group_of(other) == shard_group_of(name):
                folder.fetch(other)
