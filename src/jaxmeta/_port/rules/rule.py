"""`Rule`: how tensors in a file relate to tensors in a model."""

import dataclasses
import functools
import math
import numbers
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from ..._meta.errors import MetaError, suggestions
from ..._meta.shapes import as_int
from ..._meta.value import changed_fields
from .fitting import Sizes
from .patterns import ELLIPSIS, axes_in, is_padding, number_of, parse_pattern, spelling_of
from .pieces import axes_of, for_lists, require_sound
from .templates import Template

MAX_LISTED = 256
_UNCHANGED = "... -> ..."


@dataclasses.dataclass(frozen=True, init=False, repr=False)
class Rule:
    """How tensors in a file relate to tensors in a model. It is plain data, and reads both ways.

    In a name, `{x}` matches text within one key, and `{*x}` one or more keys. A variable on both
    sides is carried over. One that is only in `stored` is an axis of the model's tensor, along
    which the stored ones are stacked, and may be an expression such as `{l + 3}`. One that is only
    in `model` is an axis of the stored tensor. docs/porting.md has the whole grammar.

    Args:
        stored: The name in the file, in which `.` and `/` are the same, or a list of names.
            `None` leaves the model's tensors that match the glob `model` out.
        model: The path in the model, or a list of paths. `None` leaves the stored tensors that
            match the glob `stored` out.
        pattern: `stored axes -> model axes` in einops's notation, with `+` to concatenate and `_`
            to pad. Without one, the shapes must be equal.
        sizes: The sizes of axes that the two shapes leave open.
        scale: What the stored values are multiplied by, to give the model's.
        offset: What is then added to them.
        optional: Whether the rule may match nothing, and is passed over if the file lacks its
            tensors.

    Raises:
        MetaError: A name or the pattern is not valid, or the rule would lose data. The message
            marks the place.

    >>> rule = jm.Rule("h.{l}.weight", "kernels", "o i -> l i o")
    >>> stored = {f"h.{layer}.weight": np.ones((3, 2), "float32") for layer in range(4)}
    >>> model = {"kernels": jm.TensorMeta(("layers", 2, 3), "bfloat16")}
    >>> jm.load(model, stored, rules=[rule])["kernels"].shape
    (4, 2, 3)
    """

    stored: str | tuple[str, ...] | None
    model: str | tuple[str, ...] | None
    pattern: str | None = None
    sizes: Sizes | None = None
    scale: float = 1
    offset: float = 0
    optional: bool = False

    def __init__(
        self,
        stored: str | Sequence[str] | None,
        model: str | Sequence[str] | None,
        pattern: str | None = None,
        *,
        sizes: Mapping[str, int] | Iterable[tuple[str, int]] | None = None,
        scale: float = 1,
        offset: float = 0,
        optional: bool = False,
    ) -> None:
        if not isinstance(pattern, str | None):
            raise TypeError(f'a pattern is a str such as "o i -> i o", found {pattern!r}')
        if not isinstance(optional, bool):
            raise TypeError(f"optional is a bool, found {optional!r}")
        vars(self).update(
            stored=_as_names(stored, "stored"),
            model=_as_names(model, "model"),
            pattern=pattern,
            sizes=_as_sizes(sizes),
            scale=_as_finite(scale, "scale"),
            offset=_as_finite(offset, "offset"),
            optional=optional,
        )
        if self.scale == 0:
            raise MetaError("scale cannot be 0, as nothing could be saved back")
        vars(self)["_parsed"] = ParsedRule(self)

    def __repr__(self) -> str:
        sides = (list(x) if isinstance(x, tuple) else x for x in (self.stored, self.model))
        shown = list(map(repr, sides))
        for name, value in changed_fields(self).items():
            text = repr(dict(value) if name == "sizes" else value)
            shown.append(text if name == "pattern" else f"{name}={text}")
        return f"Rule({', '.join(shown)})"

    def __reduce__(self) -> tuple[Any, ...]:
        return functools.partial(Rule, **changed_fields(self)), (self.stored, self.model)


class ParsedRule:
    """A rule's names and pattern, validated against each other."""

    def __init__(self, rule: Rule) -> None:
        self.rule = rule
        self.leaves_out = rule.stored is None or rule.model is None
        self.stored, self.model = (
            [
                Template(text, is_stored=is_stored, is_glob=self.leaves_out)
                for text in ([names] if isinstance(names, str) else names or ())
            ]
            for names, is_stored in ((rule.stored, True), (rule.model, False))
        )
        self.numbers: frozenset[str] = frozenset()
        if not self.leaves_out:
            self._sort_variables()
            self._take_pattern()
        elif not self.stored and not self.model:
            raise MetaError("a rule needs a stored name or a model's path, and both are None")
        elif changed_fields(rule).keys() - {"optional"}:
            raise MetaError(
                "a rule that leaves tensors out takes no pattern, sizes, scale or offset"
            )

    @functools.cached_property
    def stored_regexes(self) -> list[re.Pattern[str]]:
        return [template.regex(self.numbers) for template in self.stored]

    @functools.cached_property
    def model_regexes(self) -> list[re.Pattern[str]]:
        return [template.regex(self.numbers) for template in self.model]

    def _sort_variables(self) -> None:
        for first, *others in (self.stored, self.model):
            for template in others:
                if template.names != first.names:
                    reason = f"listed names need the same variables, as {first.text!r} has"
                    raise template.error(0, reason)
        in_stored, in_model = self.stored[0].names, self.model[0].names
        self.carried = tuple(sorted(in_stored & in_model))
        self.stacked = tuple(sorted(in_stored - in_model))
        self.unstacked = tuple(sorted(in_model - in_stored))
        slots = [(t, slot) for t in (*self.stored, *self.model) for slot in t.slots]
        computed = (name for _, slot in slots if slot.expression for name in slot.names)
        self.numbers = frozenset([*self.stacked, *self.unstacked, *computed])
        spanning = {name for _, slot in slots if slot.spans_keys for name in slot.names}
        for template, slot in slots:
            for name in slot.names & spanning:
                if name in self.numbers or not slot.spans_keys:
                    raise template.error(slot.place, f"{{*{name}}} must stand so on both sides")

    def _take_pattern(self) -> None:
        text = self.rule.pattern
        if text is None and len(self.stored) + len(self.model) > 2:
            raise MetaError(
                'listed names need a pattern, such as "f d -> (f + f) d"; '
                "to use one stored tensor twice, write two rules"
            )
        if text is None and (self.stacked or self.unstacked):
            example = " ".join([*self.unstacked, ELLIPSIS, "->", *self.stacked, ELLIPSIS])
            raise MetaError(
                f"{{{(self.stacked + self.unstacked)[0]}}} is on one side only, so it is an axis; "
                f'say where it goes with a pattern, such as "{example}"'
            )
        pattern = parse_pattern(_UNCHANGED if text is None else text)
        self.pattern = for_lists(pattern, len(self.stored), len(self.model))
        self.padded = {
            i for i, x in enumerate(self.pattern.model) if any(map(is_padding, axes_in(x)))
        }
        require_sound(self.pattern, self.stacked, self.unstacked, self.carried)
        for name, _ in self.rule.sizes or ():
            named = {spelling_of(a) for a in axes_of(pattern) if not number_of(a)} - {ELLIPSIS}
            if name not in named:
                raise MetaError(f"sizes gives {name!r}, which is no axis{suggestions(name, named)}")


def parsed_rules(rules: Iterable[Rule]) -> list[ParsedRule]:
    if isinstance(rules, str | Mapping) or not isinstance(rules, Iterable):
        raise TypeError(f"rules is a list of Rule, found {rules!r}")
    listed = list(rules)
    for rule in listed:
        if not isinstance(rule, Rule):
            raise TypeError(f"rules is a list of Rule, and holds {rule!r}")
    return [vars(rule)["_parsed"] for rule in listed]


def _as_names(names: Any, label: str) -> str | tuple[str, ...] | None:
    if names is None or isinstance(names, str):
        return names
    if not isinstance(names, Sequence) or not all(isinstance(name, str) for name in names):
        raise TypeError(f"{label} is a str, a list of them or None, found {names!r}")
    if not 0 < len(names) <= MAX_LISTED:
        raise MetaError(f"{label} lists 1 to {MAX_LISTED} names, found {len(names):,}")
    # One stored tensor may fill two parts of the model's, but no tensor has two sources.
    if label == "model" and len(set(names)) < len(names):
        raise MetaError(f"model lists a path twice, which would have two sources: {list(names)}")
    return names[0] if len(names) == 1 else tuple(names)


def _as_sizes(sizes: Any) -> Sizes | None:
    if isinstance(sizes, str) or not isinstance(sizes, Iterable | None):
        raise TypeError(f'sizes is a dict such as {{"k": 64}}, found {sizes!r}')
    given = {str(k): as_int(n, "a size is an int") for k, n in dict(sizes or ()).items()}
    for name, size in given.items():
        if size < 0:
            raise MetaError(f"a size cannot be negative, found {name}={size}")
    return tuple(sorted(given.items())) or None


def _as_finite(value: Any, label: str) -> float:
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise TypeError(f"{label} is a real number, found {value!r}")
    if not math.isfinite(value):
        raise MetaError(f"{label} is a finite number, found {value}")
    number = float(value)
    return int(number) if number in (0, 1) else number
