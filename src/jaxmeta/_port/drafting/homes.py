"""`Homes`: which part of a file each part of a model is, as the pairs that are sure show it."""

from collections.abc import Iterable, Iterator

from .series import Series


class Homes:
    """If all that is sure of `audio/` is from `encoder.`, then so is its `fc1`, most likely."""

    def __init__(self, pairs: Iterable[tuple[Series, Series]]) -> None:
        # For each folder of a side, the deepest of the other's that holds all of its partners.
        self._in_stored: dict[str, str] = {}
        self._in_model: dict[str, str] = {}
        for model, stored in pairs:
            _note(self._in_stored, model, stored)
            _note(self._in_model, stored, model)

    def strays(self, model: Series, stored: Series) -> int:
        """On how many of the two sides this pair would leave its folder's home."""
        return _is_away(self._in_stored, model, stored) + _is_away(self._in_model, stored, model)


def _folders(series: Series) -> Iterator[str]:
    """The starts of its names without their numbers, from the longest to the empty one."""
    name = "#".join(series.first.texts)
    while name:
        name = name.rpartition("/")[0]
        yield f"{name}/" if name else ""


def _note(homes: dict[str, str], series: Series, partner: Series) -> None:
    theirs = list(_folders(partner))
    for folder in _folders(series):
        homes[folder] = next((x for x in theirs if homes.get(folder, x).startswith(x)), "")


def _is_away(homes: dict[str, str], series: Series, partner: Series) -> bool:
    """The nearest folder with a home decides. A home's sure tensors may all lie a key deeper."""
    if not homes:
        return False
    home = next((homes[folder] for folder in _folders(series) if folder in homes), "")
    parent = home.removesuffix("/").rpartition("/")[0]
    return not "#".join(partner.first.texts).startswith(f"{parent}/" if parent else home)
