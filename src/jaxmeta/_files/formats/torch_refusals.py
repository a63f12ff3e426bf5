"""Why PyTorch's `weights_only` loader refused a file, and what would let it through."""

import pickle
import pickletools
import re
from pathlib import Path
from types import ModuleType

import numpy as np

from .torch_archive import as_archive, main_pickle

_MAX_NAMES_SHOWN = 3
_MAX_NAMES_ADVISED = 32
# The advice is code to be pasted, and the names in it come from the file.
_PLAIN_NAME = re.compile(r"(?=.{,200}\Z)[A-Za-z_]\w*(\.[A-Za-z_]\w*)+", re.ASCII)
# PyTorch takes nothing from these, whatever the user allows.
_BLOCKED_MODULES = ("os", "posix", "nt", "sys")
_DTYPE_CODE = re.compile(r"b1|[iu][1248]|f[248]|c8|c16|[SU][0-9]{1,6}|[OmM]8")
_NUMPY_1_CORE = "numpy.core."


def why_refused(
    torch: ModuleType, path: Path, error: pickle.UnpicklingError, *, is_archive: bool
) -> str:
    # The error's own message tells how to turn the safety off, so it is not passed on. The
    # unpickler's error, which it replaced, has only the cause.
    cause = "it holds more than tensors and plain values"
    if isinstance(error.__context__, pickle.UnpicklingError):
        cause = f"{error.__context__!s:.300}"
    try:
        pickled = main_pickle(path, is_archive=is_archive)
        names = sorted(torch.serialization.get_unsafe_globals_in_checkpoint(as_archive(pickled)))
        if "numpy.dtype" in names:
            names += _dtype_classes_in(pickled)
    except Exception:  # As in loading, a damaged pickle may make it raise anything.
        return (
            f"it cannot parse the pickle ({cause}); "
            "the file is damaged, or was saved with a pickle_protocol other than 2"
        )
    if not names:
        return cause
    shown = ", ".join(f"{name:.100}" for name in names[:_MAX_NAMES_SHOWN])
    if len(names) > _MAX_NAMES_SHOWN:
        shown += f" and {len(names) - _MAX_NAMES_SHOWN:,} more"
    reason = f"it calls for {shown}; save only tensors and plain values, as a state_dict"
    if not all(map(_can_be_allowed, names)):
        return reason
    allowed = "..."
    if len(names) <= _MAX_NAMES_ADVISED:
        allowed = ", ".join(map(_as_safe_global, names))
    return (
        f"{reason}, or, if you trust the file, read it inside: "
        f"with torch.serialization.safe_globals([{allowed}])"
    )


def _dtype_classes_in(pickled: bytes) -> list[str]:
    """PyTorch wants each dtype's own class allowed too, and the pickle does not name those.

    It has a call such as `dtype("f8", False, True)`, so they follow from the text before a `False`.
    """
    classes = set()
    text = ""
    for opcode, argument, _ in pickletools.genops(pickled):
        if isinstance(argument, str):
            text = argument
        elif opcode.name == "NEWFALSE" and _DTYPE_CODE.fullmatch(text):
            classes.add(f"numpy.dtypes.{type(np.dtype(text)).__name__}")
    return sorted(classes)


def _can_be_allowed(name: str) -> bool:
    return bool(_PLAIN_NAME.fullmatch(name)) and name.rpartition(".")[0] not in _BLOCKED_MODULES


def _as_safe_global(name: str) -> str:
    """What NumPy 1 saved has moved since, so it is allowed under the name that the file uses."""
    if name.startswith(_NUMPY_1_CORE):
        return f'(numpy._core.{name.removeprefix(_NUMPY_1_CORE)}, "{name}")'
    return name
