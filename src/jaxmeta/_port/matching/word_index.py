"""`WordIndex`: the few paths that a rule's name can match, so that its regex need not try all."""

import functools
import re
from collections.abc import Collection, Iterable

from ..rules.templates import Template

# To index a path takes about as long as to try this many regexes on it.
SCANS_BEFORE_INDEXING = 24

_WORD = re.compile("[A-Za-z]+|[0-9]+")
# Stands for whatever a variable or a wildcard matches, which may lengthen a word beside it.
_ANY = "\0"
_WHOLE_WORD = re.compile("(?<![A-Za-z\0])[A-Za-z]+(?![A-Za-z\0])|(?<![0-9\0])[0-9]+(?![0-9\0])")
_WILDCARD = re.compile(r"[*?]|\[.*", re.DOTALL)


class WordIndex:
    """Paths by their words, which are their runs of letters and their runs of digits."""

    def __init__(self, paths: Collection[str]) -> None:
        self._paths = paths
        self._scans_left = SCANS_BEFORE_INDEXING

    def candidates(self, name: Template) -> Iterable[str]:
        """Some of the paths, in their order, among which are all that the name matches."""
        if self._scans_left:
            self._scans_left -= 1
            return self._paths
        groups = [self._by_word.get(word, {}) for word in _whole_words(name)]
        groups.sort(key=len)
        paths: Iterable[str] = groups[0] if groups else self._paths
        for group in groups[1:]:
            paths = filter(group.__contains__, paths)
        return paths

    @functools.cached_property
    def _by_word(self) -> dict[str, dict[str, None]]:
        by_word: dict[str, dict[str, None]] = {}
        for path in self._paths:
            for word in _WORD.findall(path):
                by_word.setdefault(word, {})[path] = None
        return by_word


def _whole_words(name: Template) -> set[str]:
    """The words that every path has if the name matches it."""
    literals = name.literals
    if name.is_glob:
        literals = [_WILDCARD.sub(_ANY, literal) for literal in literals]
    return set(_WHOLE_WORD.findall(_ANY.join(literals)))
