"""What an encoding declares: how its tensors are named, and how they make a weight."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import NamedTuple

import numpy as np

from ..._meta.errors import ReadError
from ..._meta.host import HostArray
from ..._meta.placement import box_of
from ..._meta.shapes import format_shape, static
from ..raw import RawTensor
from ..source import StoredTensor
from .computed import Formula
from .settings import Settings

# What a weight's own shape or settings may take in a tensor, which is read with the headers.
MAX_SETTING_BYTES = 2**12


def _always(weight: "EncodedWeight") -> bool:
    return True


def _accept(settings: Settings) -> None:
    pass


@dataclasses.dataclass(frozen=True, eq=False)
class Naming:
    """How the tensors of one weight are named. Each name is an ending, after a common prefix.

    Attributes:
        label: What messages call the format.
        values: The tensor of packed values.
        dtypes: The dtypes that it may have. With none, it may have any.
        scale: The tensor without which the values mean nothing.
        corrections: Tensors that may be there, and then change the weight, such as zero points.
        others: Tensors that may be there, and that the decoded weight makes needless.
        weight: The decoded weight.
        plain_prefix: Gives the decoded weight's prefix, if that is not the stored tensors'.
        fits: Whether tensors with these names have the shapes of this format.
        is_quantized: False if the values are floats that pass for the weight even without a cast.
    """

    label: str
    values: str
    dtypes: tuple[str, ...]
    scale: str
    corrections: tuple[str, ...] = ()
    others: tuple[str, ...] = ()
    weight: str = "weight"
    plain_prefix: Callable[[str], str] = str
    fits: Callable[["EncodedWeight"], bool] = _always
    is_quantized: bool = True


@dataclasses.dataclass(frozen=True, eq=False)
class EncodedWeight:
    """The stored tensors of one weight. `parts` has them by their endings in `naming`."""

    naming: Naming
    prefix: str
    parts: Mapping[str, StoredTensor]

    @property
    def key(self) -> str:
        return self.naming.plain_prefix(self.prefix) + self.naming.weight

    @property
    def module(self) -> str:
        """The name by which a config refers to its layer."""
        return self.prefix.replace("/", ".").rstrip(".")

    @property
    def values(self) -> StoredTensor:
        return self.parts[self.naming.values]

    @property
    def factors(self) -> list[StoredTensor]:
        """The tensors that the values are wrong without."""
        endings = (self.naming.scale, *self.naming.corrections)
        return [self.parts[ending] for ending in endings if ending in self.parts]

    def shape(self, ending: str, least_rank: int = 0) -> tuple[int, ...]:
        tensor = self._part(ending)
        shape = static(tensor.meta.shape)
        if len(shape) < least_rank:
            raise ReadError(
                f"{tensor.key!r} has the shape {format_shape(shape)}, and "
                f"{self.naming.label} needs at least {least_rank} dims"
            )
        return shape

    def require(self, ending: str, shape: tuple[int, ...], dtypes: tuple[str, ...] = ()) -> None:
        """Refuses a part that is absent, or is not as the config and the other parts imply."""
        tensor = self._part(ending)
        if tensor.meta.shape != shape:
            raise ReadError(
                f"{tensor.key!r} has the shape {format_shape(tensor.meta.shape)}, and its config "
                f"and {self.values.key!r} call for {format_shape(shape)}"
            )
        self.require_dtype(ending, dtypes)

    def require_dtype(self, ending: str, dtypes: tuple[str, ...]) -> None:
        tensor = self._part(ending)
        if dtypes and str(tensor.meta.dtype) not in dtypes:
            raise ReadError(
                f"{tensor.key!r} is {tensor.meta.dtype}, and {self.naming.label} "
                f"has {' or '.join(dtypes)} there"
            )

    def read_setting(self, ending: str) -> HostArray:
        """All of a part that holds a shape or settings. It downloads no file."""
        tensor = self._part(ending)
        if tensor.meta.nbytes > MAX_SETTING_BYTES:
            raise ReadError(f"{tensor.key!r} is over {MAX_SETTING_BYTES:,} bytes")
        if isinstance(tensor.data, RawTensor):
            return tensor.data.peek()
        values = np.empty(self.shape(ending), tensor.read_dtype)
        with tensor.open() as read:
            read(box_of((), values.shape), values)
        return values

    def _part(self, ending: str) -> StoredTensor:
        if ending not in self.parts:
            raise ReadError(f"{self.prefix + ending!r} is missing, which {self.naming.label} needs")
        return self.parts[ending]


class Decoded(NamedTuple):
    """A weight's shape, and the formula for a box of it, whose inputs are the weight's `parts`.

    With `is_transposed`, both are those of the weight's transpose, which is how it is stored.
    """

    shape: tuple[int, ...]
    formula: Formula
    is_transposed: bool = False


class Encoding(NamedTuple):
    """A way to store weights.

    Attributes:
        method: The `quant_method` by which a config chooses it, or `None` if it needs no config.
        namings: How its weights are found. The first that fits a tensor counts.
        decode: Describes one weight from its metas and the config, or raises a `ReadError`.
        require_supported: Refuses a config with an option that `decode` would not follow.
    """

    method: str | None
    namings: tuple[Naming, ...]
    decode: Callable[[EncodedWeight, Settings], Decoded]
    require_supported: Callable[[Settings], None] = _accept
