"""Translating the logical names of a tensor's dims to mesh axes."""

import contextlib
import itertools
from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import NamedTuple, TypeAlias

from ..errors import MetaError
from ..paths import as_strings
from ..placement import Splits
from ..shapes import as_dim

MeshAxes: TypeAlias = str | Sequence[str] | None
Axes: TypeAlias = Mapping[str, MeshAxes] | Sequence[tuple[str, MeshAxes]]


class Translation(NamedTuple):
    """Each dim's mesh axes, the dims that a rule keeps whole, and the names that had no rule."""

    splits: Splits
    whole: frozenset[int] = frozenset()
    unknown: tuple[str, ...] = ()


class AxisRule(NamedTuple):
    """A logical name, as given and in a dim's normal form, and the mesh axes that it stands for."""

    spellings: tuple[Hashable, ...]
    mesh_axes: tuple[str, ...]


class LogicalAxisRules:
    """The argument `axes`: a dict, or pairs in order of priority like Flax's `logical_axis_rules`.

    Under `[("batch", "x"), ("embed", "x"), ("embed", "y")]`, the dims `("embed", "batch")` get
    `P("y", "x")`: a pair is passed over if an earlier one has taken its mesh axis.
    """

    def __init__(self, axes: Axes | None) -> None:
        self.is_ordered = not isinstance(axes, Mapping | None)
        pairs: object = axes or ()
        if isinstance(axes, Mapping):
            pairs = axes.items()
        if isinstance(pairs, str) or not isinstance(pairs, Iterable):
            raise TypeError(f'axes is a dict such as {{"batch": "data"}}, or pairs; found {axes!r}')
        self.rules = list(map(_as_rule, pairs))
        self.names: set[Hashable] = set()
        for rule in self.rules:
            self.names.update(rule.spellings)

    def translate(
        self, names: Splits, mesh_axes: Sequence[str] = (), fallback: Iterable[object] = ()
    ) -> Translation:
        """The mesh axes for each dim's `names`.

        A name that is among `mesh_axes` stands for itself. The `fallback` pairs are tried last.
        """
        # The keys of both are a dim and one of its names.
        slots: list[tuple[int, str]] = []
        assigned: dict[tuple[int, str], tuple[str, ...]] = {}
        for dim, dim_names in enumerate(names):
            for name in dim_names:
                slots.append((dim, name))
                if name in mesh_axes:
                    assigned[dim, name] = (name,)

        def apply(rule: AxisRule, *, only_if_free: bool) -> None:
            taken = itertools.chain.from_iterable(assigned.values())
            if only_if_free and not set(rule.mesh_axes).isdisjoint(taken):
                return
            for dim, name in slots:
                if name in rule.spellings:
                    assigned.setdefault((dim, name), rule.mesh_axes)

        # A dict has no order to settle a clash by, so its clashes stay, for the caller to refuse.
        for rule in self.rules:
            apply(rule, only_if_free=self.is_ordered)
        for pair in fallback:
            apply(_as_rule(pair), only_if_free=True)

        splits: list[tuple[str, ...]] = [()] * len(names)
        whole = set()
        unknown = []
        for dim, name in slots:
            if (dim, name) not in assigned:
                unknown.append(name)
            elif assigned[dim, name]:
                splits[dim] += assigned[dim, name]
            else:
                whole.add(dim)
        return Translation(tuple(splits), frozenset(whole), tuple(unknown))


def _as_rule(pair: object) -> AxisRule:
    if isinstance(pair, str) or not isinstance(pair, Sequence) or len(pair) != 2:
        raise TypeError(f'axes holds pairs such as ("batch", "data"), found {pair!r}')
    name, mesh_axes = pair
    spellings = [name]
    # A meta holds the dim "1+n" as "n + 1". A name from Flax need not be a valid dim at all.
    with contextlib.suppress(MetaError):
        spellings.append(as_dim(name))
    return AxisRule(tuple(spellings), tuple(filter(None, as_strings(mesh_axes or ()))))
