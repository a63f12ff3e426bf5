"""Adding up sizes, some of which cannot be known."""

import collections
from collections.abc import Callable, Iterable

from .._meta.errors import MetaError, format_bytes
from .._meta.placement import fullest_device
from .._meta.tensor import TensorMeta
from .._meta.value import per_value


class Tally:
    """Some tensors. Metas that several of them share are measured once."""

    def __init__(self, metas: Iterable[TensorMeta]) -> None:
        listed = list(metas)
        counts = collections.Counter(map(id, listed))
        self.count = len(listed)
        self.distinct = [(meta, counts[key]) for key, meta in {id(m): m for m in listed}.items()]

    def common(self, text_of: Callable[[TensorMeta], str]) -> str:
        texts = {text_of(meta) for meta, _ in self.distinct}
        return "mixed" if len(texts) > 1 else "".join(texts)

    def elements(self) -> str:
        known = self._known("size")
        return self._show(f"{sum(size for _, size in known):,}", len(known))

    def nbytes(self) -> str:
        known = self._known("nbytes")
        return self._show(format_bytes(sum(size for _, size in known)), len(known))

    def per_device(self) -> str:
        known = self._known("nbytes_per_device")
        fullest = fullest_device((meta.sharding, size) for meta, size in known)
        return self._show(format_bytes(fullest), len(known))

    def _known(self, measure: str) -> list[tuple[TensorMeta, int]]:
        sizes = ((meta, count, known_size(meta, measure)) for meta, count in self.distinct)
        return [(meta, count * size) for meta, count, size in sizes if size is not None]

    def _show(self, text: str, known: int) -> str:
        if known == len(self.distinct):
            return text
        return f"{text} + ?" if known else "?"


def known_size(meta: TensorMeta, measure: str) -> int | None:
    """`size`, `nbytes` or `nbytes_per_device`, or `None` if it cannot be known."""
    return _measures(meta)[measure]


@per_value
def _measures(meta: TensorMeta) -> dict[str, int | None]:
    sizes: dict[str, int | None] = {}
    for measure in ("size", "nbytes", "nbytes_per_device"):
        try:
            sizes[measure] = getattr(meta, measure) if meta.is_static else None
        except MetaError:
            sizes[measure] = None
    return sizes
