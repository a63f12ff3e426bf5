"""What all the value classes share."""

import copy
import dataclasses
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any, Self, TypeVar

import jax

T = TypeVar("T")


class Value:
    """An immutable pytree whose only leaves are scales and zero points."""

    def __copy__(self) -> Self:
        return self

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        # Device arrays are copied, as a deep copy is how people keep state from donation.
        copied: Self = jax.tree.map(
            lambda leaf: copy.deepcopy(leaf, memo) if isinstance(leaf, jax.Array) else leaf, self
        )
        return copied

    def _derived(self, derive: Callable[[Any], T]) -> T:
        """`derive(self)`, worked out once, and freed with this value."""
        try:
            result: T = self.__dict__[derive.__name__]
        except KeyError:
            result = self.__dict__[derive.__name__] = derive(self)
        return result

    def _changed_fields(self, names: Iterable[str]) -> list[str]:
        """`name=value` for each of these fields that is not at its default."""
        defaults = {field.name: field.default for field in dataclasses.fields(self)}  # type: ignore[arg-type]
        values = {name: getattr(self, name) for name in names}
        return [f"{name}={value!r}" for name, value in values.items() if value != defaults[name]]


class Described(Value):
    """`TensorMeta`, as seen by `QuantParams`, which it both holds and is held by."""

    if TYPE_CHECKING:

        def __getattr__(self, name: str) -> Any: ...


def assemble(cls: type[T], **fields: Any) -> T:
    """An instance made of fields that are already valid, or that JAX is mapping over."""
    instance = object.__new__(cls)
    vars(instance).update(fields)
    return instance
