"""Translating the logical names of a tensor's dims to mesh axes."""

import contextlib
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

from ..errors import MetaError
from ..paths import as_strings
from ..placement import Splits
from ..shapes import as_dim

MeshAxes: TypeAlias = str | Sequence[str] | None
Axes: TypeAlias = Mapping[str, MeshAxes] | Sequence[tuple[str, MeshAxes]]


class Translation(NamedTuple):
    """Each dim's mesh axes, the dims that are to stay whole, and the names that nothing gave."""

    splits: Splits
    whole: frozenset[int] = frozenset()
    unknown: tuple[str, ...] = ()


class Table:
    """The argument `axes`. As pairs, it is Flax's `logical_axis_rules`."""

    def __init__(self, axes: Axes | None) -> None:
        self.is_ranked = not isinstance(axes, Mapping | None)
        given = axes.items() if isinstance(axes, Mapping) else axes or ()
        if isinstance(given, str) or not isinstance(given, Iterable):
            raise TypeError(f'axes is a dict such as {{"batch": "data"}}, or pairs; found {axes!r}')
        self.pairs = _as_pairs(given)
        self.names = {name for spellings, _ in self.pairs for name in spellings}

    def translate(
        self, names: Splits, literal: Sequence[str] = (), fallback: Iterable[Any] = ()
    ) -> Translation:
        """`names` has each dim's names, of which the `literal` ones are mesh axes already."""
        slots = [(dim, name) for dim, entry in enumerate(names) for name in entry]
        given: dict[tuple[int, str], tuple[str, ...]] = {
            slot: slot[1:] for slot in slots if slot[1] in literal
        }
        for rank, (spellings, axes) in enumerate([*self.pairs, *_as_pairs(fallback)]):
            waiting = [slot for slot in slots if slot[1] in spellings and slot not in given]
            is_free = {axis for taken in given.values() for axis in taken}.isdisjoint(axes)
            # A dict has no order to settle a clash by, so there the clash is reported.
            if is_free or (not self.is_ranked and rank < len(self.pairs)):
                given.update(dict.fromkeys(waiting, axes))
        return Translation(
            tuple(
                tuple(axis for name in entry for axis in given.get((dim, name), ()))
                for dim, entry in enumerate(names)
            ),
            frozenset(dim for (dim, _), axes in given.items() if not axes),
            tuple(name for dim, name in slots if (dim, name) not in given),
        )


def _as_pairs(pairs: Iterable[Any]) -> list[tuple[tuple[Any, ...], tuple[str, ...]]]:
    """For each pair, the spellings of its name, and its mesh axes."""
    found = []
    for pair in pairs:
        if isinstance(pair, str) or not isinstance(pair, Sequence) or len(pair) != 2:
            raise TypeError(f'axes holds pairs such as ("batch", "data"), found {pair!r}')
        name, axes = pair
        spellings = [name]
        # A logical name need not be a valid dim, and a dim is held in its normal form.
        with contextlib.suppress(MetaError):
            spellings.append(as_dim(name))
        found.append((tuple(spellings), tuple(filter(None, as_strings(axes or ())))))
    return found
