"""What a model's folder has besides its tensors: the stem of its files' names, and small files."""

import concurrent.futures
import posixpath
import re
from collections.abc import Sequence
from typing import NamedTuple

from .._meta.errors import ReadError
from .candidates import INDEX_SUFFIX, files_of, has_adapter, usual_among, without_side_files
from .errors import reading
from .file import require_content
from .formats.json.parsing import parse_json
from .formats.registry import FORMATS, format_named
from .headers import MAX_REQUESTS
from .places.folder import Folder, OutOfReachError
from .shards import without_shard_number

MAX_BESIDE_BYTES = 2**27

_ADAPTER_STEM = "adapter_model"
# What each tool's files start with, and what its safetensors then do.
_USUAL_STEMS = {
    "model": "model",
    "pytorch_model": "model",
    "diffusion_pytorch_model": "diffusion_pytorch_model",
    _ADAPTER_STEM: _ADAPTER_STEM,
}
_CONFIG, _ADAPTER_CONFIG, _MODULES = "config.json", "adapter_config.json", "modules.json"
# These are asked for by name, since a mirror or a web server may list no files.
_USUAL_NAMES = (
    *(_CONFIG, _ADAPTER_CONFIG, "generation_config.json", "quantize_config.json"),
    *("tokenizer.json", "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json"),
    *("tokenizer.model", "spiece.model", "sentencepiece.bpe.model", "spm.model"),
    *("vocab.json", "vocab.txt", "merges.txt", "normalizer.json"),
    *("chat_template.jinja", "chat_template.json"),
    *("preprocessor_config.json", "video_preprocessor_config.json", "processor_config.json"),
    *(_MODULES, "sentence_bert_config.json", "config_sentence_transformers.json"),
)
_TEMPLATES = "additional_chat_templates"
# Weights go by too many names to be listed, so this lists what is not weights.
_SMALL_FILE = re.compile(
    r".*\.(json|txt|jinja|ya?ml|py|model|spm|tiktoken|vocab|bpe|codes)|tokenizer\.model\..*"
    r"|(licen[cs]e|notice|use_policy).*",
    re.IGNORECASE,
)
_OF_OLD_WEIGHTS_OR_RUN = re.compile(
    r".*\.index\.(.+\.)?json|trainer_state\.json|.*_results\.(json|txt)|zero_to_fp32\.py"
    r"|commit_success\.txt",
    re.IGNORECASE,
)


class SmallFiles(NamedTuple):
    """`too_large` names the files that would have taken `contents` past the limit."""

    contents: dict[str, bytes]
    too_large: list[str]


def stem_of(folder: Folder, name: str | None) -> str | None:
    """What a model's files would start with as safetensors. `name` is its file, or `None`."""
    name = name or _weights_in(folder)
    if name is None or format_named(name) is None:
        return None
    whole = without_shard_number(name.removesuffix(INDEX_SUFFIX))
    return _USUAL_STEMS.get(whole.partition(".")[0], posixpath.splitext(whole)[0])


def small_files(folder: Folder, name: str | None) -> SmallFiles:
    """The files that belong to the model in a folder, or to the one in its file `name`.

    A file may lie among others that have nothing to do with it. So it has only those that its tool
    would open, and none if no tool would open the file itself.
    """
    stem = stem_of(folder, name)
    if name is not None and stem not in _USUAL_STEMS:
        return SmallFiles({}, [])
    names = _present(folder, _USUAL_NAMES)
    if name is None:
        names += filter(_is_small_file, folder.names())
        names += _names_within(folder, _TEMPLATES)
    # A model and an adapter may share a folder, and the config of each calls for its weights.
    if stem != _ADAPTER_STEM:
        names = [name for name in names if name != _ADAPTER_CONFIG]
    elif name is not None and not has_adapter(without_side_files(_listed(folder))):
        names = [name for name in names if name != _CONFIG]
    files = SmallFiles({}, [])
    _add(files, folder, names)
    if _MODULES in files.contents:
        _add(files, folder, _files_of_modules(folder, files.contents[_MODULES]))
    return files


def _weights_in(folder: Folder) -> str | None:
    names = without_side_files(folder.names())
    found = []
    for format in FORMATS:
        files = files_of(format, names)
        if usual := usual_among(format, files):
            return usual[0]
        found += sorted(files, key=lambda name: not name.endswith(INDEX_SUFFIX))
        if files and not format.may_be_stray:
            break
    # A model that is a whole folder, as Orbax's is, has no name to go by.
    return found[0] if found else None


def _listed(folder: Folder) -> list[str]:
    with reading(folder.address_of("")):
        return folder.names()


def _present(folder: Folder, names: Sequence[str]) -> list[str]:
    with concurrent.futures.ThreadPoolExecutor(MAX_REQUESTS) as pool:
        answers = list(pool.map(folder.has, names))
    return [name for name, is_present in zip(names, answers, strict=True) if is_present]


def _is_small_file(name: str) -> bool:
    return bool(_SMALL_FILE.fullmatch(name)) and not _OF_OLD_WEIGHTS_OR_RUN.fullmatch(name)


def _names_within(folder: Folder, name: str) -> list[str]:
    inner = folder.subfolders().get(name)
    if inner is None:
        return []
    return [f"{name}/{file}" for file in filter(_is_small_file, inner.names())]


def _files_of_modules(folder: Folder, text: bytes) -> list[str]:
    """sentence-transformers has a folder for each step after the model, some with own weights."""
    with reading(folder.address_of(_MODULES)):
        modules = parse_json(text)
    names = []
    for module in modules if isinstance(modules, list) else ():
        path = module.get("path") if isinstance(module, dict) else None
        if isinstance(path, str) and re.fullmatch(r"\w[\w.-]*", path):
            names += _present(folder, [f"{path}/{_CONFIG}"]) + _names_within(folder, path)
            weights = _present(folder, [f"{path}/model.safetensors", f"{path}/pytorch_model.bin"])
            names += weights[:1]
    return names


def _add(files: SmallFiles, folder: Folder, names: Sequence[str]) -> None:
    room = MAX_BESIDE_BYTES - sum(map(len, files.contents.values()))
    for name in dict.fromkeys(names):
        with reading(folder.address_of(name)):
            try:
                file = folder.file(name)
            except OutOfReachError as error:
                raise ReadError(str(error)) from None
            if file.size > room:
                files.too_large.append(name)
                continue
            if file.size:
                require_content(file)
            files.contents[name] = file.read_range(0, file.size)
            room -= file.size
