"""Faults for what has no partner: a rule, a stored tensor, or a part of a stored tensor."""

import itertools
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from ..._check.report import Mismatch
from ..._files.source import StoredTensor
from ..._meta.errors import suggestions
from ..._meta.flat import FlatTree
from ..._meta.tensor import TensorMeta
from ..._meta.value import altered
from ..rules.fitting import Fit
from ..rules.rule import NameIndex, ParsedRule
from ..rules.templates import as_path
from .assignment import Assignment, PendingUse
from .catalog import Catalog
from .faults import Fault
from .hints import glob_for
from .word_index import WordIndex

# Looking for a typo is slow, so it is done for the first rules, among the first names.
_RULES_HINTED = 20
_NAMES_COMPARED = 1000


class LeftOut(NamedTuple):
    """What rules leave out besides the model's tensors, and the orders of the rules that do."""

    stored_paths: set[str]
    rule_orders: set[int]

    def includes(self, tensor: StoredTensor) -> bool:
        return as_path(tensor.key) in self.stored_paths


def left_out_by(
    rules: Sequence[ParsedRule], catalog: Catalog | None, empty_paths: Sequence[str]
) -> LeftOut:
    """`Rule(glob, None)` leaves out stored tensors, and `Rule(None, glob)` may match a `None`."""
    left_out = LeftOut(stored_paths=set(), rule_orders=set())
    empty = WordIndex(empty_paths)
    for order, rule in enumerate(rules):
        if not rule.model and catalog is not None:
            paths = catalog.left_out_by(rule)
            if paths:
                left_out.stored_paths.update(paths)
                left_out.rule_orders.add(order)
        elif not rule.stored:
            for template, regex in zip(rule.model, rule.model_regexes, strict=True):
                if any(map(regex.fullmatch, empty.candidates(template))):
                    left_out.rule_orders.add(order)
    return left_out


def idle_rule_faults(
    rules: Sequence[ParsedRule],
    left_out: LeftOut,
    assignment: Assignment,
    model: FlatTree,
    catalog: Catalog | None,
) -> list[Fault]:
    """A fault for each rule that does nothing."""
    faults = []
    hints_left = _RULES_HINTED
    for order, parsed in enumerate(rules):
        if parsed.rule.optional or order in assignment.used or order in left_out.rule_orders:
            continue
        known: Iterable[str]
        if parsed.model:
            name = parsed.model[0].text
            text = "it matches no path in the model"
            known = model.paths
        elif catalog is not None:
            name = parsed.stored[0].text
            text = "it matches no stored tensor"
            known = catalog.by_path
        else:
            # A `save` without `like` has no stored tensors for the rule to leave out.
            continue
        if order in assignment.shadowed:
            text = f"all that it matches is taken by {assignment.shadowed[order].rule!r}"
        else:
            hint = ""
            if hints_left:
                hints_left -= 1
                hint = suggestions(name, itertools.islice(known, _NAMES_COMPARED))
            text += hint or "; mend it, or pass optional=True"
        faults.append(Fault(Mismatch(name, "rule", parsed.rule, None), text))
    return faults


def extra_tensor_fault(tensor: StoredTensor, advice: str | None) -> Fault:
    """Without other `advice`, it is to leave the tensor out."""
    mismatch = Mismatch(as_path(tensor.key), "extra", None, tensor.meta)
    text = f"found {altered(tensor.meta, name=None)}"
    advice = advice or f"Rule({glob_for(tensor.key)!r}, None) leaves it out"
    return Fault(mismatch, text, after=f"   ({advice})", place=tensor.key)


def out_of_range_faults(
    use: PendingUse, fit: Fit, model: FlatTree, metas: Sequence[TensorMeta]
) -> list[Fault]:
    """A fault for `h/4` if `Rule("w", "h/{l}", "l d -> d")` unstacks a `w` that has 4 rows."""
    faults = []
    keys = [tensor.key for tensor in itertools.islice(use.stored.values(), 1)]
    for index, position in use.model.items():
        for name, number in zip(use.rule.variables.unstacked, index.numbers, strict=True):
            if number >= fit.sizes[name]:
                mismatch = Mismatch(model.paths[position], "missing", metas[position], None)
                text = (
                    f"{{{name}}} is out of range, as it only goes up to {fit.sizes[name] - 1} in "
                )
                faults.append(Fault(mismatch, text, keys))
                break
    return faults


def unused_part_faults(use: PendingUse, fit: Fit, *, advice: str) -> list[Fault]:
    """One fault if a stored tensor is cut up, and the model has no tensor for one of the parts."""
    rule = use.rule
    if not use.stored:
        return []
    counts = [fit.sizes[name] for name in rule.variables.unstacked]
    # The model cannot fill more parts than it has tensors, so this finds a gap in a huge count too.
    ranges = [range(min(count, len(use.model) + 1)) for count in counts]
    for numbers in itertools.product(*ranges):
        for listed, template in enumerate(rule.model):
            if NameIndex(listed, numbers) in use.model:
                continue
            unstacked = dict(zip(rule.variables.unstacked, numbers, strict=True))
            path = template.filled(use.carried | unstacked)
            tensor = next(iter(use.stored.values()))
            mismatch = Mismatch(as_path(tensor.key), "extra", None, tensor.meta)
            text = "a part of it has no tensor in the model, such as "
            return [Fault(mismatch, text, [path], advice, place=tensor.key)]
    return []
