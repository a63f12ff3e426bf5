"""Element types: their names here and elsewhere, their widths and their ranges."""

import functools
import math
from typing import Any, Literal, NamedTuple, TypeAlias, overload

import jax
import ml_dtypes
import numpy as np

from .errors import MetaError, suggestions
from .imported import imported_class

# This also stands for JAX's dtype of PRNG keys, as in JAX's own annotations, though that is not a
# NumPy dtype.
DType: TypeAlias = np.dtype[np.generic]
Kind: TypeAlias = Literal["bool", "int", "float", "complex", "key", "float0", "string"]


class Traits(NamedTuple):
    name: str
    kind: Kind
    bits: int
    onnx: int | None = None
    safetensors: str | None = None
    # Whether XLA can make an array of it. Trying is no way to find out: XLA may abort the process.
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

BY_NAME: dict[str, DType] = {}
BY_ONNX: dict[int, DType] = {}
BY_SAFETENSORS: dict[str, DType] = {}
_TRAITS: dict[DType, Traits] = {}
# Each dtype as its own key. `as_dtype` returns these objects, so its results compare with `is`.
_INTERNED: dict[DType, DType] = {}
# The pickled state of each of ml_dtypes' types, as the installed release has it.
_STATES: dict[type, object] = {}


def _fill_tables() -> None:
    types = {**vars(np), **vars(ml_dtypes)}
    types["float0"] = jax.dtypes.float0
    types["string"] = np.dtypes.StringDType()
    for row in _TABLE:
        if row.name not in types:  # Older releases of ml_dtypes lack the newest types.
            continue
        dtype = np.dtype(types[row.name])
        BY_NAME[row.name] = dtype
        _TRAITS[dtype] = row
        _INTERNED[dtype] = dtype
        if row.onnx is not None:
            BY_ONNX[row.onnx] = dtype
        if row.safetensors is not None:
            BY_SAFETENSORS[row.safetensors] = dtype
        if dtype.isbuiltin == 2:
            _STATES[dtype.type] = dtype.__reduce__()[2]


_fill_tables()
STRING = BY_NAME["string"]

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


def _regular_aliases() -> dict[str, str]:
    """The name behind each spelling that follows a pattern: `fp16`, `f8e5m2` or `f8_e4m3`."""
    aliases = {}
    for name in BY_NAME:
        stem = name.rstrip("0123456789")
        for short in _SHORT_FORMS.get(stem, ()):
            aliases[short + name.removeprefix(stem)] = name
        if "_" in name:
            joined = name.replace("_", "")
            aliases[joined] = name
            aliases[joined.replace("float", "f")] = name
    for code, dtype in BY_SAFETENSORS.items():
        aliases[code.lower()] = _TRAITS[dtype].name
    return aliases


_ALIASES = {
    **_regular_aliases(),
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
# NumPy reads the number in "i8" as bytes, and JAX and safetensors read it as bits.
_AMBIGUOUS = {
    "i1": ("int1", "int8"),
    "i2": ("int2", "int16"),
    "i4": ("int4", "int32"),
    "i8": ("int8", "int64"),
    "u1": ("uint1", "uint8"),
    "u2": ("uint2", "uint16"),
    "u4": ("uint4", "uint32"),
    "u8": ("uint8", "uint64"),
    "fp8": ("float8_e4m3fn", "float8_e5m2"),
    "float8": ("float8_e4m3fn", "float8_e5m2"),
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
        if x in _INTERNED:
            return _INTERNED[x]
        return _from_numpy(x)
    if isinstance(x, str):
        return _from_name(x)
    if isinstance(x, type):
        if x in (int, float, complex):
            # Python's own number types stand for JAX's current defaults.
            return as_dtype(jax.dtypes.canonicalize_dtype(x))
        return as_dtype(np.dtype(x))
    if type(x) is int:
        if x not in BY_ONNX:
            raise MetaError(f"{x} is no ONNX dtype code")
        return BY_ONNX[x]
    return _from_library_object(x)


def _from_library_object(x: Any) -> DType:
    """The dtype for another library's dtype, or for anything that has a `dtype`."""
    if isinstance(x, imported_class("torch", "dtype")):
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
    converted: object
    if to == "numpy":
        converted = None if row.kind == "key" else dtype
    elif to == "torch":
        import torch

        converted = vars(torch).get(row.name)
    elif to == "onnx":
        converted = row.onnx
    elif to == "safetensors":
        converted = row.safetensors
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
    # JAX tells it only for an array, and a traced one takes no memory.
    impls = []
    jax.eval_shape(
        lambda key: impls.append(jax.random.key_impl(key)), jax.ShapeDtypeStruct((), dtype)
    )
    return impls[0]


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
    config: Any = jax.config  # Its settings are attributes that it adds as it runs.
    return bool(config.jax_explicit_x64_dtypes.name == "ALLOW")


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
    """What to pickle: the name if there is one, since a pickled dtype suits only one release."""
    name = dtype_name(dtype)
    if name in BY_NAME or name in _KEY_IMPLS:
        return name
    return dtype


def unpickled_dtype(found: object) -> DType | None:
    """The dtype that a pickle held, by its name or as an object."""
    if isinstance(found, np.dtype) and found.type in _STATES:
        # All users of one of ml_dtypes' types share one dtype object. Unpickling overwrites its
        # flags with those of the release that made the pickle. That changes its hash, so that no
        # dict finds it any more, JAX's included. NumPy's stub lacks the method that undoes this.
        found.__setstate__(_STATES[found.type])  # type: ignore[attr-defined]
    return None if found is None else as_dtype(found)


def packed_bytes(count: int, dtype: DType | None) -> int:
    """The bytes that `count` elements take with no gaps between them."""
    if dtype is None:
        raise MetaError(
            "cannot count the bytes: the dtype is unknown; state it with .replace(dtype=...)"
        )
    if dtype is STRING:
        raise MetaError("the bytes of strings depend on their values")
    return -(-count * traits(dtype).bits // 8)


def integer_range(dtype: DType, bits: int | None = None) -> tuple[int, int]:
    """The least and greatest value of a bool or integer dtype, or of its lowest `bits`."""
    row = traits(dtype)
    if row.kind == "bool":
        return 0, 1
    count = 1 << (bits or row.bits)
    if row.name.startswith("u"):
        return 0, count - 1
    return -count // 2, count // 2 - 1


def holds(dtype: DType, number: complex) -> bool:
    """Whether a Python number is of this dtype's kind, and within its range."""
    kind = traits(dtype).kind
    if kind != type(number).__name__:
        return False
    if kind == "int":
        low, high = integer_range(dtype)
        return low <= number.real <= high
    largest = float(ml_dtypes.finfo(dtype).max)
    real_overflows = largest < abs(number.real) < math.inf
    imag_overflows = largest < abs(number.imag) < math.inf
    return not real_overflows and not imag_overflows


@functools.lru_cache(maxsize=32)
def _key_traits(dtype: DType) -> tuple[DType, Traits]:
    """The first dtype seen that equals this one, so that all dtypes compare with `is`."""
    return dtype, Traits(str(dtype), "key", 8 * dtype.itemsize)


def _from_numpy(dtype: DType) -> DType:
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
