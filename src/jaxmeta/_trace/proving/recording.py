"""A recording: arrays under keys such as `0007 layers.0.fc:output`, numbered in their order."""

import os
import re
from collections.abc import Mapping
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np

from ..._files.reading import read
from ..._meta.arrays import HostArray, is_tensor
from ..._meta.errors import MetaError
from ..._meta.host import fetch
from ..._meta.paths import flatten_with_paths
from ..._port.loading import load

MAX_BYTES = 2 * 2**30
_KEY = re.compile(r"(\d{1,18}) (.*)", re.DOTALL)


class Recorder:
    """Gathers the steps of one call."""

    def __init__(self) -> None:
        self._steps: list[tuple[str, HostArray]] = []
        self._nbytes = 0

    def reserve(self, name: str, nbytes: int) -> None:
        """Refuses a step that would go over the limit, before it is copied."""
        self._nbytes += nbytes
        if self._nbytes > MAX_BYTES:
            raise MetaError(
                f"the recording would exceed its limit of {MAX_BYTES:,} bytes at step "
                f"{len(self._steps)}, {name!r}; use a smaller input, such as one short example"
            )

    def add(self, name: str, array: HostArray) -> None:
        self._steps.append((name, array))

    def recording(self) -> dict[str, HostArray]:
        digits = max(4, len(str(len(self._steps))))
        recording = {}
        for number, (name, array) in enumerate(self._steps):
            recording[f"{number:0{digits}} {name}"] = array
        return recording


class RecordedStep(NamedTuple):
    key: str
    name: str
    array: HostArray

    @property
    def is_output(self) -> bool:
        """Whether the recorded call returned it."""
        return re.fullmatch(r"output([./][^:]*)?", self.name) is not None

    def layer_and_side(self) -> tuple[str, str]:
        """For a PyTorch layer's tensor, the layer and `input` or `output`. Otherwise both empty."""
        found = re.fullmatch(r"(.*):(input|output)([./].*)?", self.name)
        return (found[1], found[2]) if found else ("", "")


def steps_of(recorded: object) -> list[RecordedStep]:
    """The steps of a recording, or of the path of a saved one, in their order."""
    if isinstance(recorded, str | os.PathLike):
        metas = {meta.name: meta for meta in read(recorded).values()}
        for key in metas:
            _parsed(str(key))
        recorded = load(metas, recorded, xp=np)
    if not isinstance(recorded, Mapping):
        raise TypeError(
            "recorded must be what record returned, or the path of a saved one; "
            f"found {type(recorded).__name__}"
        )
    # A recording that was loaded in the structure that `read` gives is nested at its dots.
    paths, leaves, _ = flatten_with_paths(dict(recorded), is_tensor)
    numbered = []
    for path, leaf in zip(paths, leaves, strict=True):
        key = path if path in recorded else path.replace("/", ".")
        number, name = _parsed(key)
        array = fetch(leaf)
        if not jnp.issubdtype(array.dtype, np.number) and array.dtype != np.bool_:
            raise MetaError(f"the step {key!r} holds {array.dtype}, and not numbers")
        if array.size:
            numbered.append((number, RecordedStep(key, name, array)))
    if not numbered:
        raise MetaError("the recording holds no values")
    numbered.sort(key=lambda item: item[0])
    return [step for _, step in numbered]


def _parsed(key: str) -> tuple[int, str]:
    found = _KEY.fullmatch(key)
    if found is None:
        raise MetaError(
            f"this is no recording: its key {key!r} does not start with a step's number and a "
            "space. Pass what record returned, or the path that it was saved to"
        )
    return int(found[1]), found[2]
