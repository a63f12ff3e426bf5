"""`Series`: tensors whose names differ only in their numbers, and that are paired together."""

import collections
import dataclasses
import functools
import math
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple, TypeAlias

from ..._meta.dtypes import DType, traits
from ..._meta.folding import fold_names, without_numbers
from ..._meta.shapes import Shape
from ..._meta.tensor import TensorMeta
from ..rules.templates import as_path
from .optimizers import optimizer_prefixes
from .words import Meaning, meaning_of

# `None` is a dim that the model leaves open.
Dims: TypeAlias = tuple[int | None, ...]

_NUMBER = re.compile("([0-9]{1,9})")
_SECOND_OF_ITS_NAME = re.compile(r"_1(?=/)")
# A number with more values than this counts layers, and does not tell `fc1` from `fc2`.
_MOST_ROLES = 8
_FUSED_ROLES = (("q", "k", "v"), ("k", "v"), ("gate", "in"))


def split_numbers(name: str) -> tuple[tuple[str, ...], tuple[int, ...]]:
    """The text around a name's numbers, and the numbers."""
    pieces = _NUMBER.split(name)
    return tuple(pieces[::2]), tuple(map(int, pieces[1::2]))


def shared_keys(path: str, other: str) -> list[str]:
    """The keys that both start with, short of their last."""
    shared = []
    for key, other_key in zip(path.split("/")[:-1], other.split("/")[:-1], strict=False):
        if key != other_key:
            break
        shared.append(key)
    return shared


@dataclasses.dataclass(eq=False, slots=True)
class Entry:
    """A tensor of either side.

    Attributes:
        name: What a rule must call it.
        path: What it is paired by, which is `name` or `alias` with slashes.
        holds: `"float"` or `"other"`, which no load casts to each other, or empty if unknown.
        texts: The text around the numbers in `path`.
        meaning: What `path` says, with 0 for each number.
        alias: The name of a tied tensor that was not stored, if this entry stands for that.
        optimizer: For a part of an optimizer's state, how all that state's names start.
    """

    name: str
    path: str
    shape: Dims | None
    holds: str
    texts: tuple[str, ...]
    numbers: tuple[int, ...]
    meaning: Meaning
    alias: str | None = None
    optimizer: str = ""


class Seeking(NamedTuple):
    """All tensors of one side, and those of them that seek a partner."""

    entries: Sequence[Entry]
    unpaired: Sequence[Entry]

    def without(self, paired: Iterable[Entry]) -> "Seeking":
        found = set(paired)
        return Seeking(self.entries, [entry for entry in self.unpaired if entry not in found])


def entries_of(tensors: Iterable[tuple[str, TensorMeta]]) -> list[Entry]:
    named = list(tensors)
    plain_paths = [as_path(name) for name, _ in named]
    paths = _with_letters_as_names(_with_first_numbered(plain_paths))
    optimizers = optimizer_prefixes(plain_paths)
    entries = []
    meanings: dict[tuple[str, ...], Meaning] = {}
    for (name, meta), path, optimizer in zip(named, paths, optimizers, strict=True):
        texts, numbers = split_numbers(path)
        if texts not in meanings:
            meanings[texts] = meaning_of("0".join(texts))
        shape, holds = _described(meta.shape, meta.dtype)
        entry = Entry(name, path, shape, holds, texts, numbers, meanings[texts])
        entry.optimizer = name[: len(optimizer)]
        entries.append(entry)
    return entries


def aliases_of(stored: Iterable[Entry], metadata: Mapping[str, str]) -> list[Entry]:
    """Safetensors stores one of two tied tensors, and notes `dropped: kept` in its header."""
    by_name = {entry.name: entry for entry in stored}
    aliases = []
    for alias, name in metadata.items():
        if name in by_name and alias not in by_name:
            kept, path = by_name[name], as_path(alias)
            texts, numbers = split_numbers(path)
            meaning = meaning_of("0".join(texts))
            aliases.append(
                Entry(name, path, kept.shape, kept.holds, texts, numbers, meaning, alias)
            )
    return aliases


@functools.lru_cache(maxsize=4096)
def _described(shape: Shape | None, dtype: DType | None) -> tuple[Dims | None, str]:
    holds = ""
    if dtype is not None:
        holds = "float" if traits(dtype).kind in ("float", "complex") else "other"
    if shape is None or ... in shape:
        return None, holds
    return tuple(dim if isinstance(dim, int) else None for dim in shape), holds


def _with_first_numbered(paths: list[str]) -> list[str]:
    """Haiku counts `linear`, `linear_1`, `linear_2`. Here the first becomes `linear_0`."""
    firsts = set()
    for path in paths:
        for second in _SECOND_OF_ITS_NAME.finditer(path):
            firsts.add(path[: second.start()])
    if not firsts:
        return paths
    numbered = []
    for path in paths:
        for slash in reversed(list(re.finditer("/", path))):
            if path[: slash.start()] in firsts:
                path = f"{path[: slash.start()]}_0{path[slash.start() :]}"
        numbered.append(path)
    return numbered


def _with_letters_as_names(paths: list[str]) -> list[str]:
    """Beside a `lora_a`, `lora_b` is no bias. An empty last key keeps it from being read as one."""
    firsts = {path[:-1] for path in paths if path.endswith(("_a", "_A"))}
    if not firsts:
        return paths
    return [f"{path}/" if path[:-1] in firsts and path[-1] in "aAbB" else path for path in paths]


class Series:
    """Tensors that play one role in each of several layers, in the order of their numbers.

    Attributes:
        parts: One list of tensors, or several that the other side may hold fused, as q, k and v.
        rows: The first of `parts`.
        role: The numbers that were fixed to cut it from a longer series, as 2 is for `fc2`.
        columns: Which of a name's numbers vary.
    """

    def __init__(self, *parts: Sequence[Entry], role: tuple[int, ...] = ()) -> None:
        self.parts = parts
        self.rows = parts[0]
        self.role = role
        self.first = self.rows[0]
        self.columns = varying_columns([entry.numbers for entry in self.rows])
        self.meaning = meaning_of(self.first.path) if self.first.numbers else self.first.meaning
        for part in parts[1:]:
            words = dict.fromkeys(self.meaning.words + part[0].meaning.words)
            self.meaning = self.meaning._replace(words=tuple(words))
        # For each row, the shape of each part.
        self.shapes = list(zip(*[[entry.shape for entry in part] for part in parts], strict=True))
        self.distinct_shapes = collections.Counter(self.shapes)

    def entries(self, rows: Iterable[int]) -> list[Entry]:
        return [part[row] for row in rows for part in self.parts]

    def folded_name(self) -> str:
        names = [entry.name for entry in self.rows]
        spelling = without_numbers(names[-1])
        return fold_names([name for name in names if without_numbers(name) == spelling])

    def size_keys(self) -> set[int | None]:
        """The elements in all rows, and in the first. A partner shares one, unless it is padded."""
        total = 0
        for shapes, count in self.distinct_shapes.items():
            size = element_count(shapes)
            if size is None:
                return {None}
            total += count * size
        return {total, element_count(self.shapes[0])}


def element_count(shapes: Iterable[Dims | None]) -> int | None:
    total = 0
    for shape in shapes:
        if shape is None or None in shape:
            return None
        total += math.prod(dim or 0 for dim in shape)
    return total


def varying_columns(numbers: Sequence[tuple[int, ...]]) -> list[int]:
    columns = []
    for column, values in enumerate(zip(*numbers, strict=True)):
        if values.count(values[0]) < len(values):
            columns.append(column)
    return columns


def series_in(entries: Iterable[Entry], *, is_loose: bool) -> list[Series]:
    """Each way to take these as series. A tensor may be in several.

    With `is_loose`, even a number that seems to count layers may tell roles apart.
    """
    families: dict[tuple[str, ...], list[Entry]] = {}
    for entry in entries:
        families.setdefault(entry.texts, []).append(entry)
    found = []
    for family in families.values():
        whole = Series(sorted(family, key=lambda entry: entry.numbers))
        found += [whole, *_by_role(whole, is_loose)]
    return [*found, *_fusable(found)]


def _by_role(whole: Series, is_loose: bool) -> Iterator[Series]:
    for column in whole.columns if is_loose else whole.columns[-1:]:
        keys_after = "".join(whole.first.texts[column + 1 :]).count("/")
        if not is_loose and column == 0 and keys_after > 1:
            continue
        by_number: dict[int, list[Entry]] = {}
        for entry in whole.rows:
            by_number.setdefault(entry.numbers[column], []).append(entry)
        if len(by_number) <= _MOST_ROLES:
            for number, rows in by_number.items():
                yield Series(rows, role=(number,))
    # Layers that are numbered straight through a model take turns: `Dense_0`, `Dense_2` and so on.
    if (
        len(whole.columns) == 1
        and "".join(whole.first.texts[whole.columns[0] + 1 :]).count("/") < 2
    ):
        for turns in (2, 3):
            for turn in range(turns if len(whole.rows) >= 2 * turns else 0):
                rows = list(whole.rows[turn::turns])
                yield Series(rows, role=(turn,))
                if len(whole.rows) % turns and turn == 0:
                    yield Series(rows[:-1], role=(turn,))


def _fusable(found: Sequence[Series]) -> Iterator[Series]:
    for roles in _FUSED_ROLES:
        siblings: dict[object, dict[str, Series]] = {}
        for series in found:
            own = [word for word in series.meaning.words if word in roles]
            if len(own) == 1 and not series.role:
                rest = tuple(word for word in series.meaning.words if word not in roles)
                key = (rest, series.meaning.kind, series.first.numbers, len(series.rows))
                siblings.setdefault(key, {})[own[0]] = series
        for by_role in siblings.values():
            if len(by_role) == len(roles):
                yield Series(*[by_role[role].rows for role in roles])
