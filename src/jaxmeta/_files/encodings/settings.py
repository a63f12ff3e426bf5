"""`Settings`: an object in a config file, whose values are checked as they are taken."""

import dataclasses
import re
from collections.abc import Container, Mapping
from typing import TypeVar

from ..._meta.errors import ReadError
from ..errors import reading
from ..formats.json.parsing import Json, parse_json
from ..source import Source

T = TypeVar("T")


@dataclasses.dataclass(frozen=True)
class Settings:
    """`where` is what messages call the object, as in `config.json's quantization_config`.

    A value of `null` counts as absent.
    """

    where: str
    values: Mapping[str, Json]

    def get(self, name: str) -> Json:
        return self.values.get(name)

    def section(self, name: str) -> "Settings":
        """An object within this one, which is empty if it is absent."""
        values = self.get(name) or {}
        if not isinstance(values, dict):
            raise self.refusal(name, "expected an object")
        return Settings(f"{name} in {self.where}", values)

    def overridden(self, other: "Settings") -> "Settings":
        return Settings(other.where, {**self.values, **other.values})

    def choice(self, name: str, choices: tuple[T, ...], default: T | None = None) -> T:
        value = default if self.get(name) is None else self.get(name)
        if isinstance(value, str):
            value = value.lower()
        for choice in choices:
            if type(choice) is type(value) and choice == value:
                return choice
        raise self.refusal(name, f"jaxmeta reads only {' or '.join(map(repr, choices))}")

    def size(self, name: str) -> int:
        value = self.get(name)
        if type(value) is not int or value < 1:
            raise self.refusal(name, "expected a positive integer")
        return value

    def group_size(self, columns: int) -> int:
        """The columns that share a scale. A config says -1 for all of them."""
        return max(columns, 1) if self.get("group_size") == -1 else self.size("group_size")

    def block(self, name: str) -> tuple[int, int]:
        match self.get(name):
            case [int(rows), int(columns)] if rows > 0 and columns > 0:
                return rows, columns
        raise self.refusal(name, "expected two positive integers")

    def regex(self, text: str) -> re.Pattern[str]:
        try:
            return re.compile(text)
        except (re.error, RecursionError, OverflowError) as error:
            raise ReadError(f"{self.where} has the bad pattern {text!r:.80}: {error}") from None

    def require_off(self, *names: str) -> None:
        """Refuses options that change the weights in a way that jaxmeta does not follow."""
        for name in names:
            if self.get(name):
                raise self.refusal(name, "that changes the weights, and is not supported")

    def require_known(self, known: Container[str]) -> None:
        """Refuses every option that is on, and is not among `known`."""
        for name in self.values:
            if name not in known and self.get(name):
                raise self.refusal(name, "that may change the weights, and is not supported")

    def refusal(self, name: str, reason: str) -> ReadError:
        if self.get(name) is None:
            return ReadError(f"{self.where} has no {name}; {reason}")
        return ReadError(f"{self.where} has {name} = {self.get(name)!r:.80}; {reason}")


def settings_beside(source: Source, name: str) -> Settings | None:
    """The settings in a JSON file beside a source's weights, if there is such a file."""
    text = source.read_beside(name)
    if text is None:
        return None
    with reading(f"{name} of {source.address}"):
        return settings_in(text, name)


def settings_in(text: bytes, where: str) -> Settings:
    values = parse_json(text)
    if not isinstance(values, dict):
        raise ReadError(f"{where} is no JSON object")
    return Settings(where, values)
