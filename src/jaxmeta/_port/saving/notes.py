"""The notes that a save puts on its tensors."""

from collections.abc import Sequence

from ..._files.source import StoredTensor
from ..._meta.arrays import is_number
from ..._meta.notes import TensorNote
from ..matching.match import Match
from ..scalars import lost_digits
from ..schemes import notes_to_save
from ..user_tree import UserTree


def with_notes(tensors: Sequence[StoredTensor], tree: UserTree, match: Match) -> list[StoredTensor]:
    """A tensor that the model fills loses the note that it had in `like`."""
    notes = notes_to_save(match) | _notes_on_numbers(tree, match)
    filled = {tensor.key for tensor in match.named if tensor.note}.union(notes)
    noted = []
    for tensor in tensors:
        if tensor.key in filled:
            tensor = tensor._replace(note=notes.get(tensor.key))
        noted.append(tensor)
    return noted


def _notes_on_numbers(tree: UserTree, match: Match) -> dict[str, TensorNote]:
    if not tree.numbers:
        return {}
    exact: dict[str, list[complex]] = {}
    for use in match.uses:
        for position in use.model.values():
            number = tree.values[match.model.paths[position]]
            for tensor in use.stored.values() if is_number(number) else ():
                exact.setdefault(tensor.key, []).extend(lost_digits(number))
    return {key: TensorNote(is_number=True, exact=tuple(exact[key])) for key in exact}
