"""Any JSON, within the limits, and with no key lost to a repeat of it."""

import collections
import json
from pathlib import Path
from typing import Any

from ...._meta.errors import ReadError, format_bytes
from ...opening import require_file
from .schema import MAX_LENGTH, MAX_NESTING


def parse_file(path: Path) -> Any:
    require_file(path, MAX_LENGTH)
    return parse_json(path.read_bytes())


def parse_json(text: str | bytes | bytearray) -> Any:
    if len(text) > MAX_LENGTH:
        raise ReadError(f"the JSON is longer than the limit, {format_bytes(MAX_LENGTH)}")
    try:
        unmarked = text.removeprefix("\ufeff") if isinstance(text, str) else text
        return json.loads(unmarked, object_pairs_hook=without_repeats)
    except RecursionError:
        raise ReadError(f"the JSON nests over {MAX_NESTING} deep") from None
    except ValueError as error:
        raise ReadError(f"bad JSON: {error}") from None


def without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    found = dict(pairs)
    if len(found) < len(pairs):
        ((key, _),) = collections.Counter(key for key, _ in pairs).most_common(1)
        raise ValueError(f"the key {key!r} occurs twice")
    return found
