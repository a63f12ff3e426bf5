"""Checks of parsed JSON against the schema, with errors in JSON's own words."""

import json
from collections.abc import Iterable, Sequence
from types import NoneType
from typing import Any

from ...._meta.errors import ReadError, suggestions
from .parsing import Json
from .schema import SCHEMAS

_TYPE_NAMES = {
    dict: "an object",
    list: "a list",
    str: "a string",
    int: "an integer",
    float: "a number",
    bool: "true or false",
    NoneType: "null",
}
_LONGEST_QUOTE = 40


def checked_fields(body: Json, kind: str) -> dict[str, Any]:
    """A copy of an object such as a `"tensor"`, whose fields have the types that `SCHEMAS` lists.

    The caller converts the fields that are not plain JSON, and passes them all to a constructor.
    """
    required, optional = SCHEMAS[kind]
    fields = as_object(body, kind)
    for name, value in fields.items():
        types = required.get(name) or optional.get(name)
        if types is None:
            hint = suggestions(name, [*required, *optional])
            raise ReadError(f"{kind} has no field {name!r}{hint}")
        require_type(value, name, *types)
    for name in required:
        if name not in fields:
            raise ReadError(f"{kind} lacks the field {name!r}")
    return dict(fields)


def tag_and_body(node: Json, tags: Sequence[str]) -> tuple[str, Json]:
    """The one key of a node such as `{"tensor": {...}}`, and its value."""
    entries = as_object(node, "a node")
    if len(entries) == 1:
        [(tag, body)] = entries.items()
        if tag in tags:
            return tag, body
    raise ReadError(f"a node has one key of {', '.join(tags)}; found {list(entries)[:4]}")


def as_object(value: Json, label: str) -> dict[str, Json]:
    if not isinstance(value, dict):
        raise _wrong_type(value, label, dict)
    return value


def as_list(value: Json, label: str) -> list[Json]:
    if not isinstance(value, list):
        raise _wrong_type(value, label, list)
    return value


def as_text(value: Json, label: str) -> str:
    if not isinstance(value, str):
        raise _wrong_type(value, label, str)
    return value


def require_type(value: Json, label: str, *types: type) -> None:
    # `isinstance` would take `true` for an integer.
    if type(value) not in types:
        raise _wrong_type(value, label, *types)


def require_item_types(items: Iterable[Json], label: str, *types: type) -> None:
    for item in items:
        if type(item) not in types:
            raise _wrong_type(item, f"each of {label}", *types)


def _wrong_type(value: Json, label: str, *types: type) -> ReadError:
    expected = " or ".join(_TYPE_NAMES[kind] for kind in types)
    if isinstance(value, dict | list):
        found = _TYPE_NAMES[type(value)]
    else:
        found = json.dumps(value)[:_LONGEST_QUOTE]
    return ReadError(f"{label} must be {expected}, found {found}")
