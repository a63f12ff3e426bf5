"""The base classes of jaxmeta's immutable values, and helpers for their dataclass fields."""

import copy
import dataclasses
import functools
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import TYPE_CHECKING, Any, ClassVar, Self, TypeAlias, TypeVar

import jax

if TYPE_CHECKING:
    from _typeshed import DataclassInstance

T = TypeVar("T")
V = TypeVar("V", bound="Value")
KeyedChildren: TypeAlias = Sequence[tuple[Hashable, object]]

# The metadata of a field that may hold scales, and so is a child in the pytree.
CHILD = {"is_child": True}


def _per_class(derive: Callable[[type], T]) -> Callable[[type], T]:
    """`functools.cache`, whose own signature lets mypy pass no class to it."""
    return functools.cache(derive)


class Value:
    """An immutable pytree whose only leaves are scales and zero points."""

    # The cache of `per_value` is in a slot, so that `vars` gives the fields alone.
    __slots__ = ("__dict__", "__weakref__", "_kept")
    # Each subclass that has instances is a dataclass.
    __dataclass_fields__: ClassVar[dict[str, dataclasses.Field[Any]]]

    def __copy__(self) -> Self:
        return self

    def __deepcopy__(self, memo: dict[int, object]) -> Self:
        def copy_leaf(leaf: object) -> object:
            # People take a deep copy to keep their state when `jit` donates its arrays.
            if isinstance(leaf, jax.Array):
                return copy.deepcopy(leaf, memo)
            return leaf

        copied: Self = jax.tree.map(copy_leaf, self)
        return copied


class Record(Value):
    """A value whose `CHILD` fields are its children, and whose other fields are static."""

    def tree_flatten_with_keys(self) -> tuple[KeyedChildren, tuple[object, ...]]:
        children = child_names(type(self))
        keyed = [(jax.tree_util.GetAttrKey(name), getattr(self, name)) for name in children]
        return keyed, static_fields(self)

    @classmethod
    def tree_unflatten(cls, static: Iterable[object], children: Iterable[object]) -> Self:
        fields = dict(zip(child_names(cls), children, strict=True))
        # An older pickle lacks the last static fields, which then have their defaults.
        fields.update(zip(static_names(cls), static, strict=False))
        return assemble(cls, **fields)

    def __reduce__(self) -> tuple[object, ...]:
        keyed, static = self.tree_flatten_with_keys()
        return self.tree_unflatten, (static, [child for _, child in keyed])


def is_value(node: object) -> bool:
    return isinstance(node, Value)


@_per_class
def child_names(cls: type) -> tuple[str, ...]:
    return tuple(field.name for field in dataclasses.fields(cls) if field.metadata == CHILD)


@_per_class
def static_names(cls: type) -> tuple[str, ...]:
    return tuple(field.name for field in dataclasses.fields(cls) if field.metadata != CHILD)


def static_fields(record: Record) -> tuple[object, ...]:
    return tuple([getattr(record, name) for name in static_names(type(record))])


def changed_fields(value: "DataclassInstance") -> dict[str, Any]:
    """The fields that have a default, and are not at it."""
    changed = {}
    for field in dataclasses.fields(value):
        if field.default is dataclasses.MISSING:
            continue
        content = getattr(value, field.name)
        if not _is_default(content, field.default):
            changed[field.name] = content
    return changed


def _is_default(value: object, default: object) -> bool:
    return type(value) is type(default) and value == default


def assemble(cls: type[V], **fields: object) -> V:
    """An instance made of fields that are already valid, or that JAX is mapping over."""
    instance = object.__new__(cls)
    instance.__dict__.update(fields)
    return instance


def altered(value: V, **fields: object) -> V:
    """`value` with other fields, which need no validation."""
    instance = object.__new__(type(value))
    instance.__dict__.update(value.__dict__, **fields)
    return instance


def per_value(derive: Callable[[V], T]) -> Callable[[V], T]:
    """Caches `derive(value)` on the value itself, so nothing is hashed, and it is freed with it."""

    def cached(value: V) -> T:
        # The slot starts empty, since most values are made without `__init__` and cache nothing.
        kept: dict[object, T] | None = getattr(value, "_kept", None)
        if kept is None:
            kept = {}
            object.__setattr__(value, "_kept", kept)
        elif derive in kept:
            return kept[derive]
        result = kept[derive] = derive(value)
        return result

    return cached
