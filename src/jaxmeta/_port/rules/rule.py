"""`Rule`: how tensors in a file relate to tensors in a model."""

import dataclasses
import functools
import math
import numbers
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, NamedTuple

from ..._meta.errors import MetaError, suggestions
from ..._meta.shapes import as_int
from ..._meta.value import changed_fields
from .fitting import GivenSizes
from .growth import grown_axes, with_new_rows_stored
from .parsing import parse_pattern
from .patterns import ELLIPSIS, AxisPattern, axes_in, for_lists
from .soundness import require_sound
from .templates import RuleVariables, Template, variables_of

MAX_LISTED = 256
_UNCHANGED = "... -> ..."


@dataclasses.dataclass(frozen=True, init=False, repr=False)
class Rule:
    """How tensors in a file relate to tensors in a model. It is plain data, and reads both ways.

    In a name, `{x}` matches text within one key, and `{*x}` one or more keys. A variable on both
    sides is carried over. One that is only in `stored` is an axis of the model's tensor, along
    which the stored ones are stacked, and may be an expression such as `{l + 3}`. One that is only
    in `model` is an axis of the stored tensor. docs/rules.md has the whole grammar.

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
        grow: Whether the model's `_` is new rows, and not padding. `load` takes them from its
            `init`, and `save` keeps them.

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
    sizes: GivenSizes | None = None
    scale: float = 1
    offset: float = 0
    optional: bool = False
    grow: bool = False
    if TYPE_CHECKING:
        # At run time this is no field, so `dataclasses.fields` and `asdict` give only plain data.
        _parsed: "ParsedRule" = dataclasses.field(init=False)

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
        grow: bool = False,
    ) -> None:
        if not isinstance(pattern, str | None):
            raise TypeError(f'a pattern is a str such as "o i -> i o", found {pattern!r}')
        for label, flag in (("optional", optional), ("grow", grow)):
            if not isinstance(flag, bool):
                raise TypeError(f"{label} is a bool, found {flag!r}")
        vars(self).update(
            stored=_as_names(stored, "stored"),
            model=_as_names(model, "model"),
            pattern=pattern,
            sizes=_as_sizes(sizes),
            scale=_as_finite(scale, "scale"),
            offset=_as_finite(offset, "offset"),
            optional=optional,
            grow=grow,
        )
        if self.scale == 0:
            raise MetaError("scale cannot be 0, as nothing could be saved back")
        object.__setattr__(self, "_parsed", ParsedRule(self))

    def __repr__(self) -> str:
        arguments = []
        for names in (self.stored, self.model):
            arguments.append(repr(list(names) if isinstance(names, tuple) else names))
        for field, value in changed_fields(self).items():
            if field == "pattern":
                arguments.append(repr(value))
            elif field == "sizes":
                arguments.append(f"sizes={dict(self.sizes or ())!r}")
            else:
                arguments.append(f"{field}={value!r}")
        return f"Rule({', '.join(arguments)})"

    def __reduce__(self) -> tuple[Callable[..., "Rule"], tuple[object, ...]]:
        return functools.partial(Rule, **changed_fields(self)), (self.stored, self.model)


class NameIndex(NamedTuple):
    """One tensor in a use of a rule. By `["q.{l}", "k.{l}"]`, the tensor `k.7` is `(1, (7,))`.

    Attributes:
        listed: Which of its side's listed names it has.
        numbers: The values of the variables that only its side has.
    """

    listed: int
    numbers: tuple[int, ...]


class ParsedRule:
    """A rule's names and pattern, parsed and validated against each other.

    Attributes:
        rule: The rule as the user wrote it.
        leaves_out: Whether a side is `None`. That side then has no templates.
        stored: A template for each listed stored name.
        model: A template for each listed path.
        variables: The variables of those, by the sides that they are on.
        pattern: The pattern, with a tensor for each listed name.
        padded: Which of the model's listed tensors have a `_`.
        grown_axes: With `grow`, each axis that gains rows, and the `_`s that are those rows.
    """

    def __init__(self, rule: Rule) -> None:
        self.rule = rule
        self.leaves_out = rule.stored is None or rule.model is None
        self.stored = _templates(rule.stored, is_stored=True, is_glob=self.leaves_out)
        self.model = _templates(rule.model, is_stored=False, is_glob=self.leaves_out)
        if self.leaves_out:
            _require_only_names(rule)
            self.variables = RuleVariables()
            self.pattern = parse_pattern(_UNCHANGED)
        else:
            self.variables = variables_of(self.stored, self.model)
            self.pattern = _pattern_of(rule, len(self.stored), len(self.model), self.variables)
        self.padded: set[int] = set()
        for listed, tensor in enumerate(self.pattern.model):
            if any(axis.is_padding for axis in axes_in(tensor.dims)):
                self.padded.add(listed)
        self.grown_axes = grown_axes(self.pattern, self.variables) if rule.grow else {}

    @functools.cached_property
    def as_saved(self) -> "ParsedRule":
        """The rule between the model and a checkpoint that has the new rows too."""
        if not self.grown_axes:
            return self
        text = with_new_rows_stored(self.pattern.text)
        kept_axes = set(parse_pattern(text).axes()).difference(self.grown_axes)
        kept_names = {axis.text for axis in kept_axes}
        sizes = tuple((name, size) for name, size in self.rule.sizes or () if name in kept_names)
        return dataclasses.replace(self.rule, pattern=text, sizes=sizes, grow=False)._parsed

    # Compiling is slow, and a name without placeholders is mostly looked up and never matched.
    @functools.cached_property
    def stored_regexes(self) -> list[re.Pattern[str]]:
        return [template.regex(self.variables.numbers) for template in self.stored]

    @functools.cached_property
    def model_regexes(self) -> list[re.Pattern[str]]:
        return [template.regex(self.variables.numbers) for template in self.model]


def has_arithmetic(rule: Rule) -> bool:
    return rule.scale != 1 or rule.offset != 0


def parsed_rules(rules: Iterable[Rule]) -> list[ParsedRule]:
    if isinstance(rules, str | Mapping) or not isinstance(rules, Iterable):
        raise TypeError(f"rules is a list of Rule, found {rules!r}")
    parsed = []
    for rule in rules:
        if not isinstance(rule, Rule):
            raise TypeError(f"rules is a list of Rule, and holds {rule!r}")
        parsed.append(rule._parsed)
    return parsed


def _templates(
    names: str | tuple[str, ...] | None, *, is_stored: bool, is_glob: bool
) -> list[Template]:
    if names is None:
        return []
    if isinstance(names, str):
        names = (names,)
    return [Template(name, is_stored=is_stored, is_glob=is_glob) for name in names]


def _require_only_names(rule: Rule) -> None:
    if rule.stored is None and rule.model is None:
        raise MetaError("a rule needs a stored name or a model's path, and both are None")
    if changed_fields(rule).keys() - {"optional"}:
        raise MetaError(
            "a rule that leaves tensors out takes no pattern, sizes, scale or offset, and no grow"
        )


def _pattern_of(
    rule: Rule, stored_count: int, model_count: int, variables: RuleVariables
) -> AxisPattern:
    text = rule.pattern
    if text is None:
        _require_no_axes(stored_count + model_count, variables)
        text = _UNCHANGED
    pattern = for_lists(parse_pattern(text), stored_count, model_count)
    require_sound(pattern, variables)
    if rule.sizes:
        _require_axes_named(pattern, rule.sizes)
    return pattern


def _require_no_axes(name_count: int, variables: RuleVariables) -> None:
    """Without a pattern, nothing says where listed tensors or a one-sided variable go."""
    if name_count > 2:
        raise MetaError(
            'listed names need a pattern, such as "f d -> (f + f) d"; '
            "to use one stored tensor twice, write two rules"
        )
    axes = variables.stacked + variables.unstacked
    if axes:
        example = " ".join([*variables.unstacked, "...", "->", *variables.stacked, "..."])
        raise MetaError(
            f"{{{axes[0]}}} is on one side only, so it is an axis; "
            f'say where it goes with a pattern, such as "{example}"'
        )


def _require_axes_named(pattern: AxisPattern, sizes: GivenSizes) -> None:
    names = set()
    for axis in pattern.axes():
        if axis.number is None and axis != ELLIPSIS:
            names.add(axis.text)
    for name, _ in sizes:
        if name not in names:
            hint = suggestions(name, names)
            raise MetaError(f"sizes gives {name!r}, which is not an axis of the pattern{hint}")


def _as_names(names: object, label: str) -> str | tuple[str, ...] | None:
    if names is None or isinstance(names, str):
        return names
    if not isinstance(names, Sequence) or not all(isinstance(name, str) for name in names):
        raise TypeError(f"{label} is a str, a list of them or None, found {names!r}")
    if not 0 < len(names) <= MAX_LISTED:
        raise MetaError(f"{label} lists 1 to {MAX_LISTED} names, found {len(names):,}")
    # One stored tensor may fill two parts of the model's, but no tensor has two sources.
    if label == "model" and len(set(names)) < len(names):
        raise MetaError(f"model lists a path twice, which would have two sources: {list(names)}")
    listed: tuple[str, ...] = tuple(names)
    return listed[0] if len(listed) == 1 else listed


def _as_sizes(sizes: object) -> GivenSizes | None:
    if sizes is None:
        return None
    if isinstance(sizes, str) or not isinstance(sizes, Iterable):
        raise TypeError(f'sizes is a dict such as {{"k": 64}}, found {sizes!r}')
    given = {}
    for name, size in dict(sizes).items():
        given[str(name)] = as_int(size, "a size is an int")
    for name, size in given.items():
        if size < 0:
            raise MetaError(f"a size cannot be negative, found {name}={size}")
    return tuple(sorted(given.items())) or None


def _as_finite(value: object, label: str) -> float:
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise TypeError(f"{label} is a real number, found {value!r}")
    if not math.isfinite(value):
        raise MetaError(f"{label} is a finite number, found {value}")
    number = float(value)
    # The defaults are ints, and `scale=1.0` must count as the default too.
    return int(number) if number in (0, 1) else number
