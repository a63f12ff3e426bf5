"""Adding up the sizes of tensors, some of which may be unknown."""

import collections
import contextlib
from collections.abc import Callable, Iterable
from typing import NamedTuple

from .._meta.errors import MetaError, format_bytes
from .._meta.placement import fullest_device
from .._meta.tensor import TensorMeta
from .._meta.value import per_value


class KnownSizes(NamedTuple):
    """A tensor's sizes, each of which is `None` if the meta does not tell it."""

    elements: int | None
    nbytes: int | None
    nbytes_per_device: int | None


@per_value
def known_sizes(meta: TensorMeta) -> KnownSizes:
    if not meta.is_static:
        return KnownSizes(None, None, None)
    nbytes = nbytes_per_device = None
    with contextlib.suppress(MetaError):
        nbytes = meta.nbytes
    with contextlib.suppress(MetaError):
        nbytes_per_device = meta.nbytes_per_device
    return KnownSizes(meta.size, nbytes, nbytes_per_device)


def known_bytes(metas: Iterable[TensorMeta]) -> int:
    """The bytes of the tensors whose metas tell them."""
    return sum(known_sizes(meta).nbytes or 0 for meta in metas)


class Tally:
    """The totals of some tensors, as text. A meta that several of them share is measured once."""

    def __init__(self, metas: Iterable[TensorMeta]) -> None:
        listed = list(metas)
        self.count = len(listed)
        by_id = dict(zip(map(id, listed), listed, strict=True))
        repeats = collections.Counter(map(id, listed))
        self._repeats = [(by_id[key], count) for key, count in repeats.items()]

    def common(self, text_of: Callable[[TensorMeta], str]) -> str:
        """The text that all the tensors share, or `mixed`."""
        texts = {text_of(meta) for meta, _ in self._repeats}
        return "mixed" if len(texts) > 1 else "".join(texts)

    def elements(self) -> str:
        totals = self._totals(lambda sizes: sizes.elements)
        total = sum(size for _, size in totals)
        return self._with_unknown(f"{total:,}", len(totals))

    def nbytes(self) -> str:
        totals = self._totals(lambda sizes: sizes.nbytes)
        total = sum(size for _, size in totals)
        return self._with_unknown(format_bytes(total), len(totals))

    def per_device(self) -> str:
        totals = self._totals(lambda sizes: sizes.nbytes_per_device)
        fullest = fullest_device((meta.sharding, size) for meta, size in totals)
        return self._with_unknown(format_bytes(fullest), len(totals))

    def _totals(self, choose: Callable[[KnownSizes], int | None]) -> list[tuple[TensorMeta, int]]:
        """Each distinct meta that tells the chosen size, with that size times its repeats."""
        totals = []
        for meta, count in self._repeats:
            size = choose(known_sizes(meta))
            if size is not None:
                totals.append((meta, count * size))
        return totals

    def _with_unknown(self, text: str, known_count: int) -> str:
        if known_count == len(self._repeats):
            return text
        return f"{text} + ?" if known_count else "?"


def counted(count: int, noun: str) -> str:
    """`1 tensor`, or `1,024 tensors`."""
    return f"1 {noun}" if count == 1 else f"{count:,} {noun}s"
