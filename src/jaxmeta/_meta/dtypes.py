"""Element types: their names here and elsewhere, their widths and their ranges."""

import functools
import math
import sys
from typing import Any, Literal, NamedTuple, TypeAlias, overload

import jax
import ml_dtypes
import numpy as np

from .errors import MetaError, suggestions

# JAX's dtype of PRNG keys is one too, as in JAX's own annotations, though its class is another.
DType: TypeAlias = np.dtype[np.generic]
Kind: TypeAlias = Literal["bool", "int", "float", "complex", "key", "float0", "string"]


class Traits(NamedTuple):
    name: str
    kind: Kind
    bits: int
    onnx: int | None = None
    safetensors: str | None = None
    # A table and no trial, because XLA aborts the process on some of the others.
    buildable: bool = True


_TABLE = (
    Traits("bool", "bool", 8, 9, "BOOL"),
    Traits("int1", "int", 1, buildable=False),
    Traits("int2", "int", 2, 26),
    Traits("int4", "int", 4, 22),
    Traits("int8", "int", 8, 3, "I8"),
    Traits("int16", "int", 16, 5, "I16"),
    Traits("int32", "int", 32, 6, "I32"),
    Traits("int64", "int", 64, 7, "I64"),
    Traits("uint1", "int", 1, buildable=False),
    Traits("uint2", "int", 2, 25),
    Traits("uint4", "int", 4, 21),
    Traits("uint8", "int", 8, 2, "U8"),
    Traits("uint16", "int", 16, 4, "U16"),
    Traits("uint32", "int", 32, 12, "U32"),
    Traits("uint64", "int", 64, 13, "U64"),
    Traits("float4_e2m1fn", "float", 4, 23, "F4"),
    Traits("float6_e2m3fn", "float", 6, 27, "F6_E2M3", buildable=False),
    Traits("float6_e3m2fn", "float", 6, 28, "F6_E3M2", buildable=False),
    Traits("float8_e3m4", "float", 8),
    Traits("float8_e4m3", "float", 8),
    Traits("float8_e4m3b11fnuz", "float", 8),
    Traits("float8_e4m3fn", "float", 8, 17, "F8_E4M3"),
    Traits("float8_e4m3fnuz", "float", 8, 18, "F8_E4M3FNUZ"),
    Traits("float8_e5m2", "float", 8, 19, "F8_E5M2"),
    Traits("float8_e5m2fnuz", "float", 8, 20, "F8_E5M2FNUZ"),
    Traits("float8_e5m3fnu", "float", 8, buildable=False),
    Traits("float8_e8m0fnu", "float", 8, 24, "F8_E8M0"),
    Traits("bfloat16", "float", 16, 16, "BF16"),
    Traits("float16", "float", 16, 10, "F16"),
    Traits("float32", "float", 32, 1, "F32"),
    Traits("float64", "float", 64, 11, "F64"),
    Traits("bcomplex32", "complex", 32, buildable=False),
    Traits("complex32", "complex", 32, buildable=False),
    Traits("complex64", "complex", 64, 14, "C64"),
    Traits("complex128", "complex", 128, 15),
    Traits("float0", "float0", 0),
    Traits("string", "string", 0, 8),
)

STRING: DType = np.dtypes.StringDType()
_TYPES = {**vars(np), **vars(ml_dtypes), "float0": jax.dtypes.float0, "string": STRING}
# Older releases of ml_dtypes lack the newest types.
BY_NAME: dict[str, DType] = {
    row.name: np.dtype(_TYPES[row.name]) for row in _TABLE if row.name in _TYPES
}
_TRAITS = {BY_NAME[row.name]: row for row in _TABLE if row.name in BY_NAME}
_INTERNED = {dtype: dtype for dtype in _TRAITS}
_STATES = {dtype.type: dtype.__reduce__()[2] for dtype in _TRAITS if dtype.isbuiltin == 2}
BY_ONNX = {row.onnx: dtype for dtype, row in _TRAITS.items() if row.onnx}
BY_SAFETENSORS = {row.safetensors: dtype for dtype, row in _TRAITS.items() if row.safetensors}

_KEY_IMPLS = {
    "key<fry>": "threefry2x32",
    "key<fry4>": "threefry4x32",
    "key<phx2>": "philox2x32",
    "key<phx4>": "philox4x32",
    "key<rbg>": "rbg",
    "key<urbg>": "unsafe_rbg",
}
_LIBRARIES = ("torch", "numpy", "np", "jax.numpy", "jnp", "ml_dtypes", "tf")
_TORCH_NAMES = {"float": "float32", "int": "int32", "cfloat": "complex64", "chalf": "complex32"}
_SHORT_FORMS = {"float": ("f", "fp"), "int": ("i",), "uint": ("u",), "complex": ("c",)}
_ALIASES = {
    **{
        short + name.removeprefix(stem): name
        for stem, shorts in _SHORT_FORMS.items()
        for short in shorts
        for name in BY_NAME
        if name.startswith(stem) and name.removeprefix(stem).isdigit()
    },
    **{name.replace("_", ""): name for name in BY_NAME},
    **{name.replace("float", "f").replace("_", ""): name for name in BY_NAME if "_" in name},
    **{code.lower(): _TRAITS[dtype].name for code, dtype in BY_SAFETENSORS.items()},
    "half": "float16",
    "single": "float32",
    "double": "float64",
    "cdouble": "complex128",
    "short": "int16",
    "long": "int64",
    "bool_": "bool",
    "boolean": "bool",
    "str": "string",
    "fp4": "float4_e2m1fn",
    "float4": "float4_e2m1fn",
    "float4e2m1": "float4_e2m1fn",
    "float8e8m0": "float8_e8m0fnu",
    "f2": "float16",
    "c8": "complex64",
    "c16": "complex128",
}
_AMBIGUOUS = {
    **{f"i{n}": (f"int{n}", f"int{8 * n}") for n in (1, 2, 4, 8)},
    **{f"u{n}": (f"uint{n}", f"uint{8 * n}") for n in (1, 2, 4, 8)},
    **dict.fromkeys(("fp8", "float8"), ("float8_e4m3fn", "float8_e5m2")),
    "f4": ("float4_e2m1fn", "float32"),
    "f8": ("float8_e4m3fn or another float8", "float64"),
    "float": ("float32", "float64"),
    "int": ("int32", "int64"),
    "uint": ("uint32", "uint64"),
    "complex": ("complex64", "complex128"),
}


def as_dtype(x: object) -> DType:
    """The dtype that something stands for.

    Args:
        x: A name in any library's spelling, a type, an ONNX code, an array or a meta.

    Returns:
        A NumPy dtype, or JAX's dtype of PRNG keys.

    Raises:
        MetaError: The name is unknown, or ambiguous as `"i8"` is, or JAX has no such dtype.

    >>> jm.as_dtype("BF16"), jm.as_dtype("torch.float16"), jm.as_dtype("<f4")
    (dtype(bfloat16), dtype('float16'), dtype('float32'))
    """
    if isinstance(x, np.dtype):
        return _INTERNED[x] if x in _INTERNED else _from_numpy(x)
    if isinstance(x, str):
        return _from_name(x)
    if isinstance(x, type):
        # Python's own number types stand for JAX's current defaults.
        is_python = x in (int, float, complex)
        return as_dtype(jax.dtypes.canonicalize_dtype(x) if is_python else np.dtype(x))
    if type(x) is int:
        if x not in BY_ONNX:
            raise MetaError(f"{x} is no ONNX dtype code")
        return BY_ONNX[x]
    if "torch" in sys.modules and isinstance(x, sys.modules["torch"].dtype):
        return _from_name(str(x))
    if hasattr(x, "as_numpy_dtype"):  # TensorFlow's
        return _from_name(x.base_dtype.name)
    if hasattr(x, "dtype"):
        if x.dtype is None:
            raise MetaError(f"the dtype of {x} is unknown")
        return as_dtype(x.dtype)
    if hasattr(x, "itemsize") and jax.numpy.issubdtype(x, jax.dtypes.prng_key):
        return _key_traits(x)[0]
    raise TypeError(f"expected a dtype, its name, an array or a meta, found {type(x).__name__}")


def convert_dtype(x: object, to: str) -> Any:
    """A dtype as another library spells it.

    Args:
        x: Anything that `as_dtype` takes.
        to: `"numpy"`, `"torch"`, `"onnx"` or `"safetensors"`.

    Returns:
        That library's dtype, ONNX's code, or safetensors' name.

    Raises:
        MetaError: That library has no such dtype.

    >>> jm.convert_dtype("bf16", "onnx"), jm.convert_dtype("bf16", "safetensors")
    (16, 'BF16')
    """
    dtype = as_dtype(x)
    row = traits(dtype)
    if to == "numpy":
        converted = None if row.kind == "key" else dtype
    elif to == "torch":
        import torch

        converted = vars(torch).get(row.name)
    elif to in ("onnx", "safetensors"):
        converted = getattr(row, to)
    else:
        raise MetaError(f'expected "numpy", "torch", "onnx" or "safetensors", found {to!r}')
    if converted is None:
        raise MetaError(f"{to} has no dtype for {row.name}")
    return converted


def traits(dtype: DType) -> Traits:
    """What is known of a dtype that `as_dtype` returned."""
    return _TRAITS.get(dtype) or _key_traits(dtype)[1]


def dtype_name(dtype: DType | None) -> str:
    return "unknown" if dtype is None else traits(dtype).name


def key_impl(dtype: DType) -> Any:
    """The generator behind a dtype of PRNG keys."""
    found = []
    jax.eval_shape(
        lambda key: found.append(jax.random.key_impl(key)), jax.ShapeDtypeStruct((), dtype)
    )
    return found[0]


@overload
def canonical_dtype(dtype: DType) -> DType: ...
@overload
def canonical_dtype(dtype: None) -> None: ...
def canonical_dtype(dtype: DType | None) -> DType | None:
    """`dtype` as JAX would now hold it."""
    if dtype is None or traits(dtype).kind not in ("int", "float", "complex"):
        return dtype
    return as_dtype(jax.dtypes.canonicalize_dtype(dtype))


def allows_explicit_x64() -> bool:
    """Whether JAX makes a 64-bit array on request, though it narrows what comes from the host."""
    settings: Any = jax.config
    return bool(settings.jax_explicit_x64_dtypes.name == "ALLOW")


def require_held(dtype: DType) -> None:
    """Refuses a dtype that JAX would silently narrow."""
    held = canonical_dtype(dtype)
    if held is not dtype and not allows_explicit_x64():
        raise MetaError(
            f"JAX would narrow {dtype} to {held}, as jax_enable_x64 is off; "
            "turn it on, or narrow the meta yourself with .canonical()"
        )


def require_buildable(dtype: DType) -> None:
    """Refuses a dtype that JAX cannot make an array of."""
    if not traits(dtype).buildable:
        raise MetaError(f"XLA cannot build {dtype_name(dtype)}; use xp=numpy, or a wider dtype")
    require_held(dtype)


def pickled_dtype(dtype: DType | None) -> str | DType | None:
    """The name, where there is one. Other libraries' own pickles do not outlive their releases."""
    name = dtype_name(dtype)
    return name if name in BY_NAME or name in _KEY_IMPLS else dtype


def unpickled_dtype(found: object) -> DType | None:
    """The dtype that a pickle held, by its name or as an object."""
    if isinstance(found, np.dtype) and found.type in _STATES:
        # Unpickling writes the flags of the ml_dtypes that made the pickle into the one shared
        # dtype, which then no table finds, JAX's included.
        found.__setstate__(_STATES[found.type])  # type: ignore[attr-defined]
    return None if found is None else as_dtype(found)


def packed_bytes(count: int, dtype: DType | None) -> int:
    """The bytes that `count` elements take with no gaps between them."""
    if dtype is None:
        raise MetaError("its bytes are unknown, as its dtype is")
    if dtype is STRING:
        raise MetaError("the bytes of strings depend on their values")
    return -(-count * traits(dtype).bits // 8)


def integer_range(dtype: DType, bits: int | None = None) -> tuple[int, int]:
    """The least and greatest value of a bool or integer dtype, or of its lowest `bits`."""
    row = traits(dtype)
    if row.kind == "bool":
        return 0, 1
    count = 1 << (bits or row.bits)
    return (0, count - 1) if row.name.startswith("u") else (-count // 2, count // 2 - 1)


def holds(dtype: DType, number: complex) -> bool:
    """Whether a Python number is of this dtype's kind, and within its range."""
    kind = traits(dtype).kind
    if kind != type(number).__name__:
        return False
    if kind == "int":
        low, high = integer_range(dtype)
        return low <= number.real <= high
    largest = float(ml_dtypes.finfo(dtype).max)
    return not any(largest < abs(part) < math.inf for part in (number.real, number.imag))


@functools.lru_cache(maxsize=32)
def _key_traits(dtype: DType) -> tuple[DType, Traits]:
    """The first dtype seen that equals this one, so that all dtypes compare with `is`."""
    return dtype, Traits(str(dtype), "key", 8 * dtype.itemsize)


def _from_numpy(dtype: np.dtype[Any]) -> DType:
    if dtype.kind in "UT":
        return STRING
    native = dtype.newbyteorder("=")
    if native not in _INTERNED:
        raise MetaError(
            f"JAX has no dtype like NumPy's {dtype}; use numbers, or .astype('T') for text"
        )
    return _INTERNED[native]


@functools.lru_cache(maxsize=256)
def _from_name(spelling: str) -> DType:
    if spelling.startswith(("<", ">", "=", "|")):
        try:
            return as_dtype(np.dtype(spelling))
        except TypeError:
            raise MetaError(f"NumPy knows no dtype {spelling!r}") from None
    library, _, name = spelling.strip().lower().rpartition(".")
    if library == "torch":
        name = _TORCH_NAMES.get(name, name)
    if name in _AMBIGUOUS:
        first, second = _AMBIGUOUS[name]
        raise MetaError(f"dtype {spelling!r} can mean {first}, or {second}; write the full name")
    if name in _KEY_IMPLS:
        try:
            return as_dtype(jax.eval_shape(lambda: jax.random.key(0, impl=_KEY_IMPLS[name])))
        except ValueError:
            raise MetaError(f"JAX {jax.__version__} has no {name}; upgrade it") from None
    name = _ALIASES.get(name, name)
    if name not in BY_NAME or (library and library not in _LIBRARIES):
        raise MetaError(f"unknown dtype {spelling!r}{suggestions(name, [*BY_NAME, *_KEY_IMPLS])}")
    return BY_NAME[name]
