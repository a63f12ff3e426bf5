"""The notes that a save puts on its tensors."""

from collections.abc import Sequence

from ..._files.source import StoredTensor
from ..._meta.notes import TensorNote
from ..matching.match import Match
from ..scalars import lost_digits
from ..schemes import notes_to_save
from ..user_tree import UserTree


def with_notes(tensors: Sequence[StoredTensor], tree: UserTree, match: Match) -> list[StoredTensor]:
    """A tensor that the model fills loses the note that it had in `like`."""
    notes = notes_to_save(match) | _exact_numbers(tree, match)
    filled = {tensor.key for tensor in match.named if tensor.note}.union(notes)
    noted = []
    for tensor in tensors:
        if tensor.key in filled:
            tensor = tensor._replace(note=notes.get(tensor.key))
        noted.append(tensor)
    return noted


def _exact_numbers(tree: UserTree, match: Match) -> dict[str, TensorNote]:
    rounded = {path for path in tree.numbers if lost_digits(tree.values[path])}
    if not rounded:
        return {}
    notes: dict[str, TensorNote] = {}
    for use in match.uses:
        for position in use.model.values():
            path = match.model.paths[position]
            for tensor in use.stored.values() if path in rounded else ():
                earlier = notes.get(tensor.key, TensorNote())
                notes[tensor.key] = TensorNote(exact=earlier.exact + lost_digits(tree.values[path]))
    return notes
