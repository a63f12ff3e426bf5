"""Python's own numbers and bools in a tree, which come back from a file as they were.

A number is a tensor. A bool is a *flag*, which is a note in the header and no tensor, so a model or
a file that lacks it is no mismatch.
"""

import dataclasses
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

import jax
import numpy as np

from .._files.source import Source, StoredTensor
from .._meta.arrays import is_number
from .._meta.errors import MetaError, printable
from .._meta.flat import FlatTree
from .._meta.tensor import TensorMeta
from .matching.assignment import assign_rules
from .matching.match import Match
from .rules.rule import ParsedRule, Rule
from .rules.templates import as_path
from .user_tree import NUMBER_METAS, UserTree

_FLAG = NUMBER_METAS[bool]
# The stored types that hold numbers which `NUMBER_METAS` do not.
_WIDER_METAS = {
    int: TensorMeta((), "uint64", weak_type=True),
    complex: TensorMeta((), "complex128", weak_type=True),
}


class _StoredNames(NamedTuple):
    """The name of each scalar that is not left out, and the rules that took a scalar."""

    by_path: dict[str, str]
    rules: list[Rule]


def with_stored_numbers(tree: UserTree, source: Source, rules: Sequence[ParsedRule]) -> UserTree:
    """Makes a tensor of each number that a `TreeMeta` carries, if the source has it.

    A number also takes the stored dtype, where that holds more.
    """
    numbers = {path: tree.values[path] for path in tree.numbers}
    for path, leaf in zip(tree.flat.leaf_paths, tree.flat.leaves, strict=True):
        if is_number(leaf):
            numbers[path] = leaf
    if not numbers:
        return tree
    stored_paths = {as_path(tensor.key) for tensor in source.tensors}
    stored = _stored_scalars(tree, numbers, source, rules)
    metas = {}
    for path, number in numbers.items():
        wider = _WIDER_METAS.get(type(number))
        if path in stored and wider is not None and stored[path].meta.dtype == wider.dtype:
            metas[path] = wider
        elif path in stored or as_path(path) in stored_paths:
            metas[path] = NUMBER_METAS[type(number)]
    return tree.with_scalar_tensors(metas, numbers)


def with_stored_flags(
    tree: UserTree, source: Source | None, rules: Sequence[ParsedRule]
) -> UserTree:
    """Makes a tensor of each flag that the source has as one. `jit` turns a bool into an array."""
    if source is None or not tree.flags:
        return tree
    metas = {}
    for path, tensor in _stored_scalars(tree, tree.flags, source, rules).items():
        if tensor.meta.dtype == _FLAG.dtype:
            metas[path] = _FLAG
    return tree.with_scalar_tensors(metas, tree.flags)


def with_flag_rules_used(match: Match, tree: UserTree, rules: Sequence[ParsedRule]) -> Match:
    """A rule that only renames a flag or a carried number, or leaves one out, is not idle."""
    if not match.faults:
        return match
    paths = list(tree.flags)
    for path, leaf in zip(tree.flat.leaf_paths, tree.flat.leaves, strict=True):
        if is_number(leaf):
            paths.append(path)
    used = _stored_names(tree, paths, rules).rules
    if not used:
        return match
    faults = []
    for fault in match.faults:
        if fault.mismatch.field != "rule" or fault.mismatch.expected not in used:
            faults.append(fault)
    return dataclasses.replace(match, faults=tuple(faults))


def flags_to_save(
    tree: UserTree, rules: Sequence[ParsedRule], original: Source | None
) -> dict[str, bool]:
    """The tree's flags by their stored names and, in a revision, the rest of the original's."""
    flags = {}
    firsts: dict[str, str] = {}
    for path, name in _stored_names(tree, tree.flags, rules).by_path.items():
        first = firsts.setdefault(as_path(name), path)
        if tree.flags[first] != tree.flags[path]:
            message = f"{first} and {path} differ, and would both be saved as {name}; rename one"
            raise MetaError(printable(message))
        flags[name] = tree.flags[path]
    for name, flag in original.flags.items() if original else ():
        if as_path(name) not in firsts:
            flags[name] = flag
    return flags


def loaded_flags(tree: UserTree, source: Source, rules: Sequence[ParsedRule]) -> dict[str, bool]:
    """The source's value for each of the tree's flags that it has, by the tree's paths."""
    stored = {as_path(name): flag for name, flag in source.flags.items()}
    flags = {}
    for path, name in _stored_names(tree, tree.flags, rules).by_path.items():
        if as_path(name) in stored:
            flags[path] = stored[as_path(name)]
    return flags


def lost_digits(value: object) -> tuple[complex, ...]:
    """The value, if it is a Python complex number that complex64 would round."""
    if type(value) is complex and repr(_rounded(value)) != repr(value):
        return (value,)
    return ()


def with_all_digits(loaded: Mapping[int, complex], match: Match) -> dict[int, complex]:
    """The loaded numbers by position, each as it was before it was rounded, if a note tells that.

    A noted number must round to the loaded one, so a note that outlived its value does no harm.
    """
    numbers = dict(loaded)
    for use in match.uses if loaded else ():
        # They go by their text, since NaN is not equal to itself.
        by_rounded: dict[str, dict[str, complex]] = {}
        for tensor in use.stored.values():
            for exact in tensor.note.exact if tensor.note else ():
                by_rounded.setdefault(repr(_rounded(exact)), {})[repr(exact)] = exact
        for position in filter(loaded.__contains__, use.model.values()):
            candidates = list(by_rounded.get(repr(loaded[position]), {}).values())
            if len(candidates) == 1:
                numbers[position] = candidates[0]
    return numbers


def _rounded(number: complex) -> complex:
    with np.errstate(all="ignore"):
        return complex(np.complex64(number))


def _stored_scalars(
    tree: UserTree, paths: Collection[str], source: Source, rules: Sequence[ParsedRule]
) -> Mapping[str, StoredTensor]:
    """For each of these paths that has one, the stored tensor of no dims that it names."""
    scalars = {as_path(tensor.key): tensor for tensor in source.tensors if tensor.meta.shape == ()}
    stored = {}
    for path, name in _stored_names(tree, paths, rules).by_path.items():
        if as_path(name) in scalars:
            stored[path] = scalars[as_path(name)]
    return stored


def _stored_names(
    tree: UserTree, paths: Collection[str], rules: Sequence[ParsedRule]
) -> _StoredNames:
    """A rule that stacks, joins or splits has no name for one scalar, which then keeps its own."""
    if not paths:
        return _StoredNames({}, [])
    flat = FlatTree(jax.tree.structure([0] * len(paths)), [_FLAG] * len(paths), paths)
    own_names = [tree.dotted_names.get(path, path) for path in paths]
    assignment = assign_rules(flat, own_names, rules, None)
    by_path = {}
    for use in assignment.uses:
        rule = use.rule
        has_axes = rule.variables.stacked or rule.variables.unstacked
        renames = use.own_key is None and len(rule.stored) == len(rule.model) == 1 and not has_axes
        for position in use.model.values():
            name = own_names[position]
            if renames:
                name = rule.stored[0].filled({**use.carried})
            by_path[flat.paths[position]] = name
    return _StoredNames(by_path, [rules[order].rule for order in assignment.used])
