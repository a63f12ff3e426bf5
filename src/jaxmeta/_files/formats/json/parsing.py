"""Parsing any JSON. A text that is too long, too deep or repeats a key is an error."""

import collections
import json
from typing import TypeAlias, TypeVar

from ...._meta.errors import ReadError, format_bytes
from .schema import MAX_LENGTH, MAX_NESTING

T = TypeVar("T")

Json: TypeAlias = dict[str, "Json"] | list["Json"] | str | int | float | bool | None


def parse_json(text: str | bytes | bytearray) -> Json:
    if len(text) > MAX_LENGTH:
        raise ReadError(f"the JSON is longer than the limit, {format_bytes(MAX_LENGTH)}")
    if isinstance(text, str):
        text = text.removeprefix("\ufeff")  # `json.loads` skips a byte order mark only in bytes.
    try:
        parsed: Json = json.loads(text, object_pairs_hook=without_repeats)
    except RecursionError:
        raise ReadError(f"the JSON nests over {MAX_NESTING} deep") from None
    except ValueError as error:
        raise ReadError(f"bad JSON: {error}") from None
    return parsed


def without_repeats(pairs: list[tuple[str, T]]) -> dict[str, T]:
    """A dict of the pairs. `dict` alone would silently keep the last value of a repeated key."""
    by_key = dict(pairs)
    if len(by_key) < len(pairs):
        counts = collections.Counter(key for key, _ in pairs)
        repeated, _ = counts.most_common(1)[0]
        raise ValueError(f"the key {repeated!r} occurs twice")
    return by_key
