"""jaxmeta's notes in a safetensors header: one entry of its metadata, whose text is JSON.

The format is permanent, and docs/loading.md describes it. A reader passes over the fields that it
does not know, so one that must not be passed over needs a new version.
"""

import json
from collections.abc import Mapping
from typing import NamedTuple, TypeGuard

from ..._meta.errors import ReadError
from ..._meta.notes import TensorNote

NOTES_KEY = "__jaxmeta__"
_VERSION = 1


class HeaderNotes(NamedTuple):
    """Python's bools by their stored names, and the tensors' notes by their keys."""

    flags: Mapping[str, bool]
    tensors: Mapping[str, TensorNote]


def notes_as_metadata(notes: HeaderNotes) -> dict[str, str]:
    """The entry for a header's metadata, or none if there is nothing to note."""
    document: dict[str, object] = {}
    if notes.flags:
        document["bools"] = dict(notes.flags)
    if notes.tensors:
        document["tensors"] = {key: _fields_of(note) for key, note in notes.tensors.items()}
    if not document:
        return {}
    return {NOTES_KEY: json.dumps({"version": _VERSION, **document}, separators=(",", ":"))}


def parse_notes(text: str | None) -> HeaderNotes:
    if text is None:
        return HeaderNotes({}, {})
    try:
        document = json.loads(text)
    except (ValueError, RecursionError):
        raise _damaged("it is no JSON") from None
    if not isinstance(document, dict) or not _is_count(document.get("version")):
        raise _damaged("it has no version")
    if document["version"] != _VERSION:
        raise ReadError(
            f"its {NOTES_KEY} notes have version {document['version']!s:.20}, and this jaxmeta "
            f"reads version {_VERSION}; upgrade jaxmeta"
        )
    flags, tensors = document.get("bools", {}), document.get("tensors", {})
    if not isinstance(flags, dict) or not all(type(flag) is bool for flag in flags.values()):
        raise _damaged("bools must map names to true or false")
    if not isinstance(tensors, dict):
        raise _damaged("tensors is no JSON object")
    return HeaderNotes(flags, {key: _parse_note(key, fields) for key, fields in tensors.items()})


def _fields_of(note: TensorNote) -> dict[str, object]:
    fields: dict[str, object] = {}
    if note.block is not None:
        fields["block"] = note.block
    if note.bits is not None:
        fields["bits"] = note.bits
    if note.is_number:
        fields["number"] = True
    if note.exact:
        # As text, since JSON has no infinity and no NaN.
        fields["exact"] = [[repr(number.real), repr(number.imag)] for number in note.exact]
    return fields


def _parse_note(key: str, fields: object) -> TensorNote:
    if not isinstance(fields, dict):
        raise _damaged(f"the note on {key!r} is no JSON object")
    block, bits, exact = fields.get("block"), fields.get("bits"), fields.get("exact", [])
    if block is not None:
        if not isinstance(block, list) or not all(n is None or _is_count(n) for n in block):
            raise _damaged(f"the block of {key!r} is no list of sizes")
        block = tuple(block)
    if bits is not None and not _is_count(bits):
        raise _damaged(f"the bits of {key!r} are no positive number")
    is_number = fields.get("number", False)
    if not isinstance(is_number, bool):
        raise _damaged(f"the number of {key!r} is not true or false")
    try:
        numbers = tuple(complex(float(real), float(imaginary)) for real, imaginary in exact)
    except (TypeError, ValueError, OverflowError):
        raise _damaged(f"the exact values of {key!r} are no pairs of numbers") from None
    return TensorNote(block, bits, is_number, numbers)


def _is_count(value: object) -> TypeGuard[int]:
    return type(value) is int and value > 0


def _damaged(cause: str) -> ReadError:
    return ReadError(f"the {NOTES_KEY} entry of its metadata is damaged: {cause:.300}")
