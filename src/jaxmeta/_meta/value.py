"""What all the value classes share. It follows from their dataclass fields."""

import copy
import dataclasses
import functools
from collections.abc import Callable
from typing import Any, Self, TypeVar

import jax

T = TypeVar("T")
V = TypeVar("V", bound="Value")

# The metadata of a field that may hold scales, and so is a child in the pytree.
CHILD = {"is_child": True}


def _per_class(derive: Callable[[Any], T]) -> Callable[[Any], T]:
    return functools.cache(derive)


class Value:
    """An immutable pytree whose only leaves are scales and zero points."""

    # What `per_value` keeps has a slot, so that `vars` gives the fields alone.
    __slots__ = ("__dict__", "__weakref__", "_kept")
    _kept: dict[Any, Any]

    def __copy__(self) -> Self:
        return self

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        # Device arrays are copied, as a deep copy is how people keep state from donation.
        copied: Self = jax.tree.map(
            lambda leaf: copy.deepcopy(leaf, memo) if isinstance(leaf, jax.Array) else leaf, self
        )
        return copied


class Record(Value):
    """A value whose `CHILD` fields are its children, and whose other fields are static."""

    def tree_flatten_with_keys(self) -> tuple[Any, Any]:
        children = child_names(type(self))
        keyed = [(jax.tree_util.GetAttrKey(name), getattr(self, name)) for name in children]
        return keyed, static_fields(self)

    @classmethod
    def tree_unflatten(cls, static: Any, children: Any) -> Self:
        fields = dict(zip(child_names(cls), children, strict=True))
        # An older pickle lacks the last static fields, which then have their defaults.
        return assemble(cls, **fields, **dict(zip(static_names(cls), static, strict=False)))

    def __reduce__(self) -> tuple[Any, ...]:
        keyed, static = self.tree_flatten_with_keys()
        return self.tree_unflatten, (static, [child for _, child in keyed])


def is_value(node: object) -> bool:
    return isinstance(node, Value)


@_per_class
def child_names(cls: Any) -> tuple[str, ...]:
    return tuple(field.name for field in dataclasses.fields(cls) if field.metadata == CHILD)


@_per_class
def static_names(cls: Any) -> tuple[str, ...]:
    return tuple(field.name for field in dataclasses.fields(cls) if field.metadata != CHILD)


def static_fields(record: Record) -> tuple[Any, ...]:
    return tuple([getattr(record, name) for name in static_names(type(record))])


def changed_fields(value: Any) -> dict[str, Any]:
    """The fields that have a default, and are not at it."""
    return {
        field.name: getattr(value, field.name)
        for field in dataclasses.fields(value)
        if field.default is not dataclasses.MISSING
        and not _is_default(getattr(value, field.name), field.default)
    }


def _is_default(value: Any, default: Any) -> bool:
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
    """A cache of `derive(value)`. It hashes no value, and each entry is freed with its own."""

    def cached(value: V) -> T:
        kept = getattr(value, "_kept", None)
        if kept is None:
            object.__setattr__(value, "_kept", kept := {})
        elif derive in kept:
            return kept[derive]  # type: ignore[no-any-return]
        result = kept[derive] = derive(value)
        return result

    return cached
